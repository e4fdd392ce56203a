"""ONNX Runtime's outputs for every evaluation sample."""

from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

import numpy as np
from onnx import ModelProto

from trtforge.compiler.graph import files
from trtforge.compiler.graph.session import Session
from trtforge.core.batching import Interface
from trtforge.core.errors import GraphError, TrtforgeError
from trtforge.core.records.dataset import EVALUATION, PREPROCESSING, DatasetInfo
from trtforge.core.records.graph import GraphSettings, PreparedInfo
from trtforge.core.samples import Sample, SampleSet, batches, infer_each
from trtforge.core.stored import digest, sha256
from trtforge.core.tensors import relative_error
from trtforge.core.threads import map_on_cores
from trtforge.evaluate.validate.chance import near_chance
from trtforge.evaluate.validate.records import ReferenceInfo
from trtforge.evaluate.validate.reference import Reference, checked
from trtforge.ingest.sources.exported import ExportInfo
from trtforge.runtime.drivers import make_driver

MOST_COMPARED = 64


def run(settings: GraphSettings, *, export: Path, dataset: Path, prepared: Path, out: Path) -> None:
    """Write the outputs that every cell of this model is compared with."""
    data, exported, fitted = (
        DatasetInfo.load(dataset),
        ExportInfo.load(export),
        PreparedInfo.load(prepared),
    )
    source = files.load(export / files.MODEL)
    first = SampleSet(dataset / EVALUATION).first(8)
    reference = Reference(source, data.inputs, fitted.interface, first, settings.onnxruntime_ops)
    info = ReferenceInfo(
        dataset=data,
        outputs=list(fitted.interface.outputs),
        origins=reference.origins,
        rounding=reference.rounding,
        framework_error=exported.framework_error,
        source_sha256=digest([sha256(export / name) for name in (files.MODEL, files.WEIGHTS)]),
        notes=[*exported.notes, *fitted.notes, *data.notes],
    )
    # A driver with a loop keeps state between runs, and a custom operator may.
    is_plain = make_driver(fitted.interface.driver).is_in_the_graph and not settings.onnxruntime_ops
    for name in data.sets:
        samples = _sharing(SampleSet(dataset / name), data, fitted.interface)
        outputs = _run_on_cores(reference, samples) if is_plain else reference.run(samples)
        SampleSet(out / name).write(checked(outputs, info))
    _refuse_one_answer(SampleSet(out / data.sets[0]))
    info.near_chance = near_chance(info, SampleSet(out / data.sets[0]), dataset / PREPROCESSING)
    if fitted.interface.was_quantized:
        info.notes.append(
            _distance(source, reference, dataset, SampleSet(out / EVALUATION), settings)
        )
    info.save(out)


def _run_on_cores(reference: Reference, samples: Iterable[Sample]) -> Iterator[Sample]:
    """One sample is too little work for many cores."""
    chunks = batches(samples, reference.batch)
    return chain.from_iterable(map_on_cores(lambda chunk: list(reference.run(chunk)), chunks))


def _sharing(
    samples: Iterable[Sample], data: DatasetInfo, interface: Interface
) -> Iterator[Sample]:
    """An input that was one value for all of the calibration samples must be so here too."""
    shared = {name: np.asarray(value) for name, value in interface.frozen.items()}
    for sample in samples:
        for name, port in data.inputs.items():
            if port.batch_axis is None and (interface.only_batch != 1 or name in shared):
                array = sample.arrays[name]
                if not np.array_equal(shared.setdefault(name, array), array):
                    raise TrtforgeError(
                        f'input "{name}" has no batch axis, yet {sample} gives it another value.',
                        "Give it one value for all samples, or export it with a batch axis.",
                    )
        yield sample


def _distance(
    source: ModelProto,
    reference: Reference,
    dataset: Path,
    floats: SampleSet,
    settings: GraphSettings,
) -> str:
    """How far the float graph is from the quantised one that it was made of."""
    try:
        original = Session(source, settings.onnxruntime_ops)
        ports = reference.inputs, reference.outputs, reference.batch
        pairs = list(
            zip(
                floats,
                infer_each(
                    original, islice(SampleSet(dataset / EVALUATION), MOST_COMPARED), *ports
                ),
                strict=False,
            )
        )
    except GraphError:
        return "ONNX Runtime does not run the quantised graph, so its distance is not known."
    errors = (
        relative_error(
            *(
                np.concatenate([s.arrays[name].ravel() for s in side])
                for side in zip(*pairs, strict=True)
            )
        )
        for name in original.outputs
    )
    return (
        f"The float graph is a relative error of {max(errors):.2g} from the quantised one, as ONNX "
        f"Runtime ran that on this CPU, over {len(pairs)} samples."
    )


def _refuse_one_answer(outputs: SampleSet) -> None:
    (first,) = outputs.first(1)
    if all(
        np.array_equal(each.arrays[n], first[n], equal_nan=True) for each in outputs for n in first
    ):
        raise TrtforgeError(
            "the model gives the same outputs for every sample, so an engine that ignored its "
            "input would pass.",
            "Check the data and its preprocessing. A detector needs samples with objects in them.",
        )
