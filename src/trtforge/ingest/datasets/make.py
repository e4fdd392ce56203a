"""Any data to a calibration set and an evaluation set that fit the model."""

import shutil
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

import numpy as np

from trtforge.core.batching import Input
from trtforge.core.errors import TrtforgeError
from trtforge.core.records.dataset import (
    CALIBRATION,
    EVALUATION,
    ITEMS,
    OWN_SIZES,
    PREPROCESSING,
    CalibrationInfo,
    DatasetInfo,
)
from trtforge.core.samples import Sample, SampleSet, Spool, by_item
from trtforge.core.stored import sha256
from trtforge.ingest.datasets.answers import parse_labels, settle_answers
from trtforge.ingest.datasets.axes import check_shapes_are_met, resolve_shapes
from trtforge.ingest.datasets.buckets import add_buckets
from trtforge.ingest.datasets.captions import check_tower_settings
from trtforge.ingest.datasets.fitting import Fitter
from trtforge.ingest.datasets.guesses import check_guess
from trtforge.ingest.datasets.image_sides import refuse_cropped_images
from trtforge.ingest.datasets.items import ItemReader, holds_items, shape_of
from trtforge.ingest.datasets.labels import settle_classes
from trtforge.ingest.datasets.parts import Parts, count_items, part_data, reader_kind
from trtforge.ingest.datasets.raw import write_raw
from trtforge.ingest.datasets.reader import Context, Reader
from trtforge.ingest.datasets.splits import use_split_folders
from trtforge.ingest.datasets.text import has_own_lengths
from trtforge.ingest.datasets.valid_sizes import check_sizes
from trtforge.ingest.sources.exported import PROCESSOR
from trtforge.tasks import TASK_OF_CLASS_LABELS, task_class
from trtforge.tasks.detection.settings import BoxTask
from trtforge.tasks.modalities import audio
from trtforge.tasks.modalities.images import ImageEncoder

FEW = 4  # So few may be alike by chance.
SAMPLES_AT_EACH_END = 50
ITEMS_AT_OPT, ITEMS_AT_EACH_END = 8, 3  # Beside all the items at their own sizes.
CAVEATS = {
    "sample:photos": "sample:photos has no labels, so it measures agreement with the reference, "
    "not accuracy. Many of its crops show no ImageNet class, so their top class flips easily: "
    "judge 8 bits on your own data.",
    "sample:random": "The data is RANDOM. It shows that an engine runs, and says little about its "
    "accuracy on real inputs.",
}


def make_dataset(context: Context, out: Path) -> DatasetInfo:
    """Write the sample sets into `out`, and describe them."""
    if context.has_two_towers:
        check_tower_settings(context)
    _refuse_task_with_no_objects(context)
    use_split_folders(context)
    settings, task = context.settings, task_class(context.task)
    settle_classes(context)
    if holds_items(settings.data, task):
        lengths, info = task.lengths, context.info
        info.default_ranges = task.default_sides(info.metadata) | info.default_ranges
    else:
        lengths = audio.LENGTHS if reader_kind(settings.data, context) == "audio" else None
    context.ranges = ranges = resolve_shapes(context, lengths)
    parts = part_data(context)
    reader = parts.reader
    for name, axis in ranges:
        if reader.batch_axes[name] == axis:
            raise TrtforgeError(
                f'shapes: axis {axis} of "{name}" is the batch.', "Use batch_sizes for it."
            )
    if settings.buckets:
        add_buckets(context, parts, settings.buckets)
    writer = _Writer(context, parts, out)
    if context.written_labels:
        fitter = writer.fitters[None if writer.has_own_sizes else "opt"]
        parse_labels(context, reader, fitter.read(reader, parts.unseen))
    unseen_windows = writer.write_main()
    writer.write(CALIBRATION, writer.fitters["opt"].read(parts.calibrator, parts.calibration))
    said = _notes(context)  # The sets at the ends of a range are cut on purpose.
    main, borrowed = SampleSet(out / writer.sets[0]), not settings.sampling.calibration_samples
    held = () if borrowed else SampleSet(out / CALIBRATION)
    said += _count_distinct(SampleSet(main.folder, unseen_windows), held, context)
    writer.write_ends()
    inputs, labelled = writer.inputs(), next(iter(main)).label is not None
    implied = TASK_OF_CLASS_LABELS if labelled and not settings.has_metric else None
    if not isinstance(reader, ItemReader):
        if reader.preprocessing and task_class(context.task or implied).is_raw:
            refuse_cropped_images(context, reader.preprocessing, next(iter(main)))
        settle_answers(context, reader, context.task or implied, main)
    if labelled:
        check_guess(context, reader, main)
    preprocessing = reader.preprocessing
    scoring = preprocessing if isinstance(reader, ItemReader) or task.parses_labels else None
    calibration = CalibrationInfo(
        inputs=inputs,
        unasked_random=settings.data == "sample:random" and not settings.calibration_data,
        borrowed=borrowed,
        task=context.task or implied,
        scoring=scoring if isinstance(parts.calibrator, ItemReader) or task.parses_labels else None,
    )
    # Only a classifier's labels are sure to be class names, which may leave in a bundle.
    found = reader.classes if scoring or task_class(calibration.task).has_class_labels else []
    calibration.classes = [names[0] for names in found or context.classes]
    numbers = [windows[0].number for windows in by_item(main)]
    if writer.has_own_sizes:  # These are sorted by size, and timing must meet a fair mix of them.
        np.random.default_rng(settings.sampling.seed).shuffle(numbers)
    write_raw(out / ITEMS, numbers, reader.raw)
    if preprocessing:
        for folder in (context.export / PROCESSOR, context.scratch / PROCESSOR):
            if folder.exists():
                shutil.copytree(
                    folder, out / PREPROCESSING, dirs_exist_ok=True, copy_function=shutil.copyfile
                )
        preprocessing.task, preprocessing.classes = calibration.task, calibration.classes
        preprocessing.save(out / PREPROCESSING)
        for part in (ITEMS, CALIBRATION):  # A stage may get one of these and nothing beside it.
            shutil.copytree(out / PREPROCESSING, out / part / PREPROCESSING)
        if preprocessing.kind == "image":
            shape = inputs[preprocessing.inputs[0]].shape
            calibration.pixels = ImageEncoder(preprocessing, out / PREPROCESSING).pixels(shape)
    calibration.save(out / CALIBRATION)
    caveats = [*filter(None, [CAVEATS.get(settings.data)])]
    if settings.calibration_data == "sample:random":
        caveats.append("Calibration used RANDOM data.")
    return DatasetInfo(
        data=settings.data,
        inputs=inputs,
        sets=writer.sets,
        evaluation_samples=count_items(reader, parts.unseen + parts.held_out),
        calibration_samples=0 if borrowed else count_items(parts.calibrator, parts.calibration),
        held_out=count_items(reader, parts.held_out),
        unseen_windows=unseen_windows,
        labelled=labelled,
        task=calibration.task,
        scoring=scoring,
        classes=calibration.classes,
        notes=[*caveats, *reader.notes, *said, *writer.fitters["opt"].notes],
        caveats=caveats,
        license=context.info.license,
        samples_sha256=main.checksum(),
    )


def _refuse_task_with_no_objects(context: Context) -> None:
    """A YOLO head's prototypes have the shape of class scores or of an image, and are neither."""
    asked = task_class(context.task)
    if "beside_boxes" in context.info.metadata and asked.takes and not issubclass(asked, BoxTask):
        raise TrtforgeError(
            f"the model finds objects, which the task {context.task} cannot serve.",
            f"Remove `task`, or set `task: {context.info.task}`.",
        )


class _Writer:
    def __init__(self, context: Context, parts: Parts, out: Path) -> None:
        self.context, self.parts, self.out = context, parts, out
        reader, ranges = parts.reader, context.ranges
        self.ends = ["min", "max"] if any(s.min < s.max for s in ranges.values()) else []
        can_vary = reader.has_own_sizes or has_own_lengths(context, reader.preprocessing)
        self.has_own_sizes = bool(self.ends) and can_vary
        self.sets = [*[OWN_SIZES] * self.has_own_sizes, EVALUATION, *self.ends]
        self.fitters = {
            at: Fitter(context.inputs, reader.batch_axes, ranges, at, context.run)
            for at in (None, "opt", *self.ends)
        }

    def write(self, name: str, samples: Iterable[Sample]) -> SampleSet:
        noise, seed = self.context.noise, self.context.settings.sampling.seed
        random = np.random.default_rng([seed, name == CALIBRATION])
        return SampleSet(self.out / name).write(
            each.holding(each.arrays | {n: port.drawn(random, 1) for n, port in noise.items()})
            for each in samples
        )

    def write_main(self) -> int:
        """Returns how many of its entries come before those that are held out."""
        parts, unseen = self.parts, 0

        def counted() -> Iterator[Sample]:
            nonlocal unseen
            for sample in self._in_order(parts.reader, parts.unseen):
                unseen += 1
                yield sample

        self.write(self.sets[0], chain(counted(), self._in_order(parts.reader, parts.held_out)))
        return unseen

    def write_ends(self) -> None:
        reader, unseen = self.parts.reader, self.parts.unseen
        names = {"opt": EVALUATION} | {end: end for end in self.ends}
        for at, name in names.items():
            if self.has_own_sizes:
                firsts = (windows[0] for windows in by_item(self.fitters[at].read(reader, unseen)))
                self.write(name, islice(firsts, ITEMS_AT_OPT if at == "opt" else ITEMS_AT_EACH_END))
            elif at != "opt":
                self.write(name, self.fitters[at].read(reader, unseen[:SAMPLES_AT_EACH_END]))
        check_shapes_are_met(self.context, self.inputs())
        if self.context.settings.shapes or self.context.settings.buckets:
            for at, name in names.items():
                first = SampleSet(self.out / name).first(1)[0]
                check_sizes(self.context, first, reader.batch_axes, at)

    def inputs(self) -> dict[str, Input]:
        fitters = self.fitters
        low, usual, high = (fitters.get(at, fitters["opt"]).shapes for at in ("min", "opt", "max"))
        inputs = {
            name: Input(
                dtype=port.dtype.name,
                batch_axis=self.parts.reader.batch_axes[name],
                min_shape=low[name],
                shape=usual[name],
                max_shape=high[name],
                takes_missing=any(name in each.with_missing for each in fitters.values()),
                takes_infinity=any(name in each.with_infinity for each in fitters.values()),
            )
            for name, port in self.context.inputs.items()
        }
        is_batched = any(port.batch_axis is not None for port in inputs.values())
        for name, port in self.context.noise.items():
            inputs[name] = port if is_batched else port.model_copy(update={"batch_axis": None})
        return inputs

    def _in_order(self, reader: Reader, places: list[int]) -> Iterator[Sample]:
        """Only samples of one shape share a batch, so those of their own sizes go by shape."""
        if not self.has_own_sizes:
            yield from self.fitters["opt"].read(reader, places)
            return
        groups = Spool(list(self.fitters[None].read(reader, [place])) for place in places)
        for at in sorted(range(len(groups)), key=lambda at: shape_of(groups[at][-1])):
            yield from groups[at]


def _notes(context: Context) -> list[str]:
    counted = (
        text.replace("{}", f"{len(samples):,} sample{'s' * (len(samples) > 1)}")
        for text, samples in sorted(context.tallies.items())  # Threads may have counted them.
    )
    return [*context.notes, *counted]


def _count_distinct(
    evaluation: SampleSet, calibration: Iterable[Sample], context: Context
) -> list[str]:
    """Copies of a sample prove no more than the sample does."""
    judged, calibrated = (  # Adding 0 makes -0.0 the same as 0.0.
        [
            sha256(b"".join((each.arrays[n] + 0).tobytes() for n in context.inputs))
            for each in samples
        ]
        for samples in (evaluation, calibration)
    )
    for what, found in (
        (f"the samples from {context.settings.data}", judged),
        ("the calibration samples", calibrated),
    ):
        if len(set(found)) == 1 and len(found) > FEW:
            raise TrtforgeError(
                f"{what} are all alike as the model sees them, so they would prove nothing.",
                "Check for empty or all-zero data, and check `preprocess` and `shapes`.",
            )
    notes = []
    if len(set(judged)) < len(judged):
        notes.append(f"Only {len(set(judged)):,} of the {len(judged):,} evaluation samples differ.")
    if both := len(set(judged) & set(calibrated)):
        notes.append(f"The calibration samples hold copies of {both:,} of the evaluation samples.")
    return notes
