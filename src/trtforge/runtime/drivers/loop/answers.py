"""The reference's answers, which validation feeds to every engine as forced tokens."""

import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from trtforge.core.batching import Input, join
from trtforge.core.errors import TrtforgeError
from trtforge.core.records.dataset import CALIBRATION, CalibrationInfo, DatasetInfo
from trtforge.core.samples import Sample, SampleSet, batches
from trtforge.core.stored import sha256
from trtforge.core.tensors import Array
from trtforge.runtime.drivers.loop.generator import Generator
from trtforge.runtime.drivers.loop.record import CHOICES, FORCED, NO_TOKEN, TOKENS, answer_length

BATCH = 8


def add_answers(generator: Generator, data: DatasetInfo, folder: Path) -> None:
    """An answer is repeated until it fills the cache, so that every place there is tried."""
    loop, answers = generator.loop, dict[str, Array]()
    if data.scoring is None:
        raise TrtforgeError(
            f"{data.data} holds no texts, audio or images, and a model that generates needs those.",
            "Give a table with a `text` column, or a folder of audio or images. Leave `task` out.",
        )

    def key(sample: Sample) -> str:
        return sha256(b"".join(sample.arrays[name].tobytes() for name in data.inputs))

    def answered(samples: SampleSet) -> Iterator[Sample]:
        for chunk in batches((each for each in samples if key(each) not in answers), BATCH):
            tokens = generator.run(join(data.inputs, [each.arrays for each in chunk]))[TOKENS]
            for sample, row in zip(chunk, tokens, strict=True):
                answers[key(sample)] = row[: answer_length(row, loop.end_tokens)].astype(np.int32)
        for sample in samples:
            forced = np.resize(answers[key(sample)], (1, loop.output)).astype(np.int64)
            yield sample.holding(sample.arrays | {FORCED: forced})

    for name in (*data.sets, CALIBRATION):
        written = SampleSet(folder / "answered").write(answered(SampleSet(folder / name)))
        shutil.copytree(written.folder, folder / name, dirs_exist_ok=True)
        shutil.rmtree(written.folder)
    main = SampleSet(folder / data.sets[0])
    if cut := sum(not np.isin(each.arrays[FORCED], loop.end_tokens).any() for each in main):
        data.notes.append(
            f"{cut:,} of the reference's {len(main):,} answers had not ended after {loop.output} "
            "tokens, and stop there. `shapes.output` sets that limit."
        )
    sizes = dict.fromkeys(("min_shape", "shape", "max_shape"), (1, loop.output))
    calibration = CalibrationInfo.load(folder / CALIBRATION)
    for record in (data, calibration):
        record.inputs = record.inputs | {FORCED: Input(dtype="int64", batch_axis=0, **sizes)}
    calibration.save(folder / CALIBRATION)


def check_free_runs(inputs: Iterable[Sample], outputs: Iterable[Sample]) -> list[str]:
    """While a loop has read the same tokens free as when fed, it must choose alike, ties or not."""
    for given, found in zip(inputs, outputs, strict=True):
        rows = found.arrays[TOKENS][0], found.arrays[CHOICES][0], given.arrays[FORCED][0]
        for step, (free, fed, forced) in enumerate(zip(*rows, strict=True), 1):
            if free not in (fed, NO_TOKEN):
                return [
                    f"At step {step} of {given}, two runs that had read the same tokens chose "
                    "different ones. Something is left over from an earlier run."
                ]
            if free != forced:
                break
    return []
