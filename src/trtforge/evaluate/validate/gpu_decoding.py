"""Whether JPEG files that the GPU decodes give answers as good as those that Pillow decodes.

Two decoders may differ by a few levels in a pixel. That moves outputs about as much as 8 bits do,
so a model whose answers are judged gets the error limits of int8. Any other keeps its own.
"""

import tempfile
from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from pathlib import Path
from typing import Any

from trtforge.core.batching import chunks
from trtforge.core.config.budgets import limits_for
from trtforge.core.config.data import LEAST_EVALUATED
from trtforge.core.config.limits import ERRORS, Limits
from trtforge.core.errors import ExhaustedError, TrtforgeError
from trtforge.core.isolation import isolated
from trtforge.core.records.dataset import ITEMS, PREPROCESSING
from trtforge.core.records.preprocessing import Preprocessing
from trtforge.core.samples import Sample, SampleSet
from trtforge.evaluate.validate.compare import compare
from trtforge.evaluate.validate.findings import GpuDecoding
from trtforge.evaluate.validate.gpu_kernels import check_kernels
from trtforge.evaluate.validate.judge import Judge
from trtforge.evaluate.validate.validator import Validator
from trtforge.ingest.datasets.raw import read_raw
from trtforge.runtime.backends.tensorrt import open_model
from trtforge.runtime.contexts import ContextPool
from trtforge.runtime.gpu import cuda
from trtforge.runtime.gpu.lock import HANG_S, Use, gpu_lock
from trtforge.runtime.manifest import Manifest
from trtforge.serve.bundle import open_task
from trtforge.serve.jpeg_files import plain_jpeg
from trtforge.serve.model import Model

TOO_FEW = f"It needs {LEAST_EVALUATED} plain JPEG files among the evaluation images."


def check_gpu_decoding(validator: Validator, engine: Path) -> GpuDecoding | None:
    """Judge our kernels, then the decoder. The engine's own verdict never rests on either.

    It is None where the items are no images.
    """
    raw, folder = read_raw(validator.dataset / ITEMS), validator.dataset / PREPROCESSING
    if not raw or Preprocessing.load(folder).kind != "image":
        return None
    kernels_passed: bool | None = False
    with tempfile.TemporaryDirectory() as scratch:
        actual = SampleSet(Path(scratch) / "actual")
        try:
            found = isolated("The GPU's kernels", _record, validator, engine, raw, actual)
            kernels_passed, reason = found
            verdict = GpuDecoding(passed=False, reason=reason)
            verdict = verdict if reason else judge(validator, actual, Path(scratch))
        except ExhaustedError:
            raise
        except TrtforgeError as error:
            verdict = GpuDecoding(passed=False, reason=str(error))
    verdict.kernels_passed = kernels_passed
    return verdict


def judge(validator: Validator, actual: SampleSet, scratch: Path) -> GpuDecoding:
    """The outputs of some samples of the main set, against the reference's."""
    info, tolerance, task = validator.info, validator.tolerance, validator.task
    numbers, main = {sample.number for sample in actual}, info.dataset.sets[0]
    inputs, expected = (
        SampleSet(scratch / name).write(each for each in samples if each.number in numbers)
        for name, samples in (
            ("inputs", validator.inputs(main)),
            ("expected", validator.inputs(main, validator.reference)),
        )
    )
    if task or info.scores:
        tolerance = tolerance.with_limits(_as_for_int8)
    accuracy = compare(actual, expected, info, tolerance, task=task)
    Judge(info, tolerance, task, inputs, actual, expected).add_scores(accuracy, validator.metric)
    return GpuDecoding(
        passed=not accuracy.problems,
        reason=" ".join(accuracy.problems) or None,
        samples=len(numbers),
        agreement=accuracy.agreement,
        scores=accuracy.scores,
    )


def _as_for_int8(limits: Limits) -> Limits:
    wide = limits_for("int8")
    errors = {key: max(getattr(limits, key), getattr(wide, key)) for key in ERRORS}
    return limits.model_copy(update=errors)


def _record(
    validator: Validator, engine: Path, raw: Mapping[int, Path], out: SampleSet
) -> tuple[bool | None, str | None]:
    """The verdict of `check_kernels`, and any reason why the decoder's outputs are not in `out`."""
    manifest, folder = Manifest.load(engine), validator.dataset / PREPROCESSING
    samples = validator.inputs(validator.info.dataset.sets[0], validator.reference)
    files = {number: file for number, file in raw.items() if plain_jpeg(file)}
    if validator.by_batch:
        return None, "It is only for a model whose outputs can be split by sample."
    with gpu_lock(cuda.bus_id(), Use.RUN, seconds=HANG_S + len(raw)):
        contexts = ContextPool(open_model(engine, manifest), manifest.batch_range)
        model = Model(contexts, open_task(Preprocessing.load(folder), folder))
        model.batch = min(model.batch, validator.batch)
        model.use_gpu(decode=False)
        kernels_passed = check_kernels(model, raw.values())
        if len(files) < LEAST_EVALUATED:
            return kernels_passed, TOO_FEW
        try:
            model.decode_on_gpu()
        except ExhaustedError:
            raise
        except TrtforgeError as error:
            return kernels_passed, str(error)
        out.write(_outputs(model, (each for each in samples if each.number in files), files))
    return kernels_passed, TOO_FEW if len(out) < LEAST_EVALUATED else None


def _outputs(model: Model, samples: Iterable[Sample], files: Mapping[int, Any]) -> Iterator[Sample]:
    """Of those that the GPU decodes, by the very calls that serve them."""
    encoded = ((each, model.encode(files[each.number], lambda _: None)[0]) for each in samples)
    on_gpu = (pair for pair in encoded if not pair[1].arrays)
    for _, alike in groupby(on_gpu, lambda pair: model.kind(pair[1])):
        for batch in chunks(alike, model.batch):
            rows = zip(batch, model.run([window for _, window in batch]), strict=True)
            yield from (sample.holding(row) for (sample, _), row in rows if row is not None)
