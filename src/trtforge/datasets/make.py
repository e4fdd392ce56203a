"""Any data to a calibration set and an evaluation set that fit the model."""

import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from trtforge.batching import Input
from trtforge.config.data import Dataset, Range, Task
from trtforge.datasets import arrays, feeds, generated, images, text
from trtforge.datasets.axes import Axis, resolve_shapes
from trtforge.datasets.description import (
    CALIBRATION,
    EVALUATION,
    PREPROCESSING,
    CalibrationInfo,
    DatasetInfo,
)
from trtforge.datasets.kinds import GENERATED, Kind, kind_of
from trtforge.datasets.preprocessing import Encoder
from trtforge.datasets.reader import Context, Reader
from trtforge.datasets.valid_sizes import check_sizes
from trtforge.errors import TrtforgeError
from trtforge.graph.walk import Declared
from trtforge.samples import Sample, SampleSet
from trtforge.sources.exported import PROCESSOR
from trtforge.stored import sha256
from trtforge.tensors import Array, Shape, cast_exactly, is_float, portable

MIN_SAMPLES = 8
FEW = 4  # So few may be alike by chance.
CALIBRATION_SHARE = 4  # At most a quarter of the data.
SAMPLES_AT_EACH_END = 50
CAVEATS = {
    "sample:photos": "sample:photos has no labels, so it measures agreement with the reference, "
    "not accuracy. Many of its crops show no ImageNet class, so their top class flips easily: "
    "judge 8 bits on your own data.",
    "sample:random": "The data is RANDOM. It shows that an engine runs, and says little about its "
    "accuracy on real inputs.",
}

Part = tuple[Reader, Sequence[int]]


def make_dataset(context: Context, out: Path) -> DatasetInfo:
    """Write the sample sets into `out`, and describe them."""
    settings, ranges = context.settings, resolve_shapes(context)
    (reader, picks), (calibrator, calibration_picks) = _parts(context)
    for name, axis in ranges:
        if reader.batch_axes[name] == axis:
            raise TrtforgeError(
                f'shapes: axis {axis} of "{name}" is the batch.', "Use batch_sizes for it."
            )
    ends = ("min", "max") if any(span.min < span.max for span in ranges.values()) else ()
    fitters = {at: _Fitter(context.inputs, reader.batch_axes, ranges, at) for at in ("opt", *ends)}

    def write(name: str, at: str, source: Reader, chosen: Sequence[int]) -> None:
        random = np.random.default_rng([settings.sampling.seed, name == CALIBRATION])
        SampleSet(out / name).write(
            each.holding(each.arrays | {n: p.drawn(random, 1) for n, p in context.noise.items()})
            for each in fitters[at].read(source, chosen)
        )

    write(EVALUATION, "opt", reader, picks)
    write(CALIBRATION, "opt", calibrator, calibration_picks)
    said = _notes(context)  # The sets at the ends of a range are cut on purpose.
    said += _count_distinct(SampleSet(out / EVALUATION), SampleSet(out / CALIBRATION), context)
    for at in ends:
        write(at, at, reader, picks[:SAMPLES_AT_EACH_END])
    if settings.shapes:
        for at, name in (("opt", EVALUATION), *zip(ends, ends, strict=True)):
            check_sizes(context, SampleSet(out / name).first(1)[0], reader.batch_axes, at)
    low, usual, high = (fitters.get(at, fitters["opt"]).shapes for at in ("min", "opt", "max"))
    inputs = {
        name: Input(
            dtype=port.dtype.name,
            batch_axis=reader.batch_axes[name],
            min_shape=low[name],
            shape=usual[name],
            max_shape=high[name],
        )
        for name, port in context.inputs.items()
    }
    is_batched = any(port.batch_axis is not None for port in inputs.values())
    for name, port in context.noise.items():
        inputs[name] = port if is_batched else port.model_copy(update={"batch_axis": None})
    unasked = settings.data == "sample:random" and not settings.calibration_data
    calibration = CalibrationInfo(inputs=inputs, unasked_random=unasked)
    if reader.preprocessing:
        for folder in (context.export / PROCESSOR, context.scratch / PROCESSOR):
            if folder.exists():
                shutil.copytree(
                    folder, out / PREPROCESSING, dirs_exist_ok=True, copy_function=shutil.copyfile
                )
        reader.preprocessing.save(out / PREPROCESSING)
        if reader.preprocessing.kind == "image":
            encoder = Encoder(reader.preprocessing, out / PREPROCESSING)
            calibration.pixels = encoder.pixels(inputs[reader.preprocessing.inputs[0]].shape)
    notes = [
        *filter(None, [CAVEATS.get(settings.data)]),
        *reader.notes,
        *said,
        *fitters["opt"].notes,
    ]
    if settings.calibration_data == "sample:random":
        notes.append("Calibration used RANDOM data.")
    labelled = next(iter(SampleSet(out / EVALUATION))).label is not None
    implied: Task | None = "classification" if labelled and not settings.has_metric else None
    calibration.task = settings.task or context.info.task or implied
    # Only a classifier's labels are sure to be class names, which may leave in a bundle.
    found = reader.classes if calibration.task == "classification" else []
    calibration.classes = [names[0] for names in found or context.classes]
    calibration.save(out / CALIBRATION)
    return DatasetInfo(
        data=settings.data,
        inputs=inputs,
        sets=[EVALUATION, *ends],
        evaluation_samples=len(picks),
        calibration_samples=len(calibration_picks),
        labelled=labelled,
        task=calibration.task,
        classes=calibration.classes,
        notes=notes,
        samples_sha256=SampleSet(out / EVALUATION).checksum(),
    )


def _parts(context: Context) -> tuple[Part, Part]:
    """The samples to evaluate on and to calibrate on. No sample is in both."""
    settings, sampling = context.settings, context.settings.sampling
    reader = _open(settings.data, EVALUATION, context)
    order = np.random.default_rng(sampling.seed).permutation(reader.count)
    own = settings.calibration_data or settings.data
    if own in GENERATED or Path(own).resolve() != Path(settings.data).resolve():
        calibrator = _open(own, CALIBRATION, context)
        calibration = np.random.default_rng(sampling.seed).permutation(calibrator.count)
        calibration = calibration[: sampling.calibration_samples]
    else:
        calibrator, share = reader, reader.count // CALIBRATION_SHARE
        calibration, order = np.split(order, [min(sampling.calibration_samples, share)])
    for key, got in (("calibration_samples", calibration), ("evaluation_samples", order)):
        asked = getattr(sampling, key)
        if asked != getattr(Dataset(), key) and asked > len(got):
            context.note(
                f"dataset.{key} is {asked:,}, and the data has only {len(got):,} for that."
            )
    picks = order[: sampling.evaluation_samples]
    return (reader, picks.tolist()), (calibrator, calibration.tolist())


def _notes(context: Context) -> list[str]:
    counted = (
        text.replace("{}", f"{len(samples):,} sample{'s' * (len(samples) > 1)}")
        for text, samples in context.tallies.items()
    )
    return [*context.notes, *counted]


def _count_distinct(evaluation: SampleSet, calibration: SampleSet, context: Context) -> list[str]:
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
                "Check for empty or all-zero data, and check `preprocess`.",
            )
    notes = []
    if len(set(judged)) < len(judged):
        notes.append(f"Only {len(set(judged)):,} of the {len(judged):,} evaluation samples differ.")
    if both := len(set(judged) & set(calibrated)):
        notes.append(f"The calibration samples hold copies of {both:,} of the evaluation samples.")
    return notes


def _open(data: str, part: str, context: Context) -> Reader:
    settings, kind, path = context.settings, kind_of(data), Path(data).expanduser()
    labelled = part == EVALUATION and settings.labels != "none"
    labelled &= context.task in (None, "classification") or settings.has_metric
    if part == EVALUATION:
        _refuse_idle_keys(kind, context)
        if settings.labels not in (None, "none") and not labelled:
            context.note(f"`labels` was not used: the task is {context.task}, with no `metric`.")
    # A stream is read only as far as is needed, for the split to be that of a longer one.
    wanted, most = settings.sampling, None
    if part == CALIBRATION:
        most = max(wanted.calibration_samples, MIN_SAMPLES)
    elif wanted.evaluation_samples:
        both = wanted.evaluation_samples + wanted.calibration_samples
        most = max(both, CALIBRATION_SHARE * wanted.calibration_samples, MIN_SAMPLES)
    count = settings.sampling.evaluation_samples or generated.DEFAULT_COUNT
    count = count if part == EVALUATION else settings.sampling.calibration_samples
    match kind:
        case "photos":
            return generated.read_photos(part, count, context)
        case "random":
            return generated.read_random(part, count, context)
        case "images":
            reader = images.read_folder(path, context, labelled)
        case "arrays":
            reader = arrays.read_arrays(path, context, labelled)
        case "text":
            reader = text.read_text(path, context, labelled)
        case "polygraphy":
            reader = feeds.read_polygraphy_json(path, context, labelled, most)
        case "loader":
            reader = feeds.read_loader(data, context, labelled, most)
    if reader.count < MIN_SAMPLES:
        raise TrtforgeError(
            f"{data} has too few samples: {reader.count}.",
            f"Give at least {MIN_SAMPLES}; a few hundred make the result trustworthy.",
        )
    return reader


def _refuse_idle_keys(kind: Kind, context: Context) -> None:
    """Data that these keys were meant to change would be misread without them."""
    settings = context.settings
    kinds = {kind, kind_of(settings.calibration_data or settings.data)}
    if settings.labels not in (None, "none") and kind != "images":
        raise TrtforgeError(
            "`labels` goes with a folder of images.", "Put the labels in the data itself."
        )
    if settings.preprocess and kinds.isdisjoint(("images", "photos")):
        raise TrtforgeError(
            f"`preprocess` is for images, and would not be applied to {settings.data}.",
            "Give that data as the model takes it, and remove `preprocess`.",
        )
    if kind in ("images", "photos", "text") and set(settings.batch_axis.values()) - {0}:
        raise TrtforgeError(
            "`batch_axis` names another axis, and images and texts are batched along the first.",
            "Remove it, or give the data as arrays.",
        )
    if settings.tokenizer and "text" not in kinds:
        context.note(f"`tokenizer` was not used, because {settings.data} is no text.")


class _Fitter:
    """Checks that samples suit the inputs and each other, at one point of the shape ranges."""

    def __init__(
        self,
        inputs: Mapping[str, Declared],
        batch_axes: Mapping[str, int | None],
        ranges: Mapping[Axis, Range],
        at: str,
    ) -> None:
        self.inputs, self.batch_axes = inputs, batch_axes
        self.sizes = {axis: getattr(span, at) for axis, span in ranges.items()}
        self.shapes: dict[str, Shape] = {}
        self.notes: dict[str, None] = {}

    def read(self, reader: Reader, picks: Iterable[int]) -> Iterator[Sample]:
        for index in picks:
            sample = reader.read(index, self.sizes)
            fitted = {
                name: self._fit(name, sample.arrays[name], str(sample)) for name in self.inputs
            }
            yield replace(sample, arrays=fitted, number=index)

    def _fit(self, name: str, array: Array, sample: str) -> Array:
        port = self.inputs[name]
        if port.dims is not None and (
            array.ndim != len(port.dims)
            or any(
                isinstance(dim, int) and dim != size and axis != self.batch_axes[name]
                for axis, (dim, size) in enumerate(zip(port.dims, array.shape, strict=True))
            )
        ):
            raise TrtforgeError(
                f'input "{name}" is {port}, and {sample} has shape {list(array.shape)}.',
                "Give data of the input's shape.",
            )
        if array.shape != self.shapes.setdefault(name, array.shape):
            raise TrtforgeError(
                f'"{name}" has shape {list(self.shapes[name])} in one sample and '
                f"{list(array.shape)} in {sample}.",
                "Pad the samples to one shape, or give the axis that varies under `shapes`.",
            )
        if not (is_float(port.dtype) and is_float(array.dtype)):
            return portable(cast_exactly(array, port.dtype, name, sample))
        with np.errstate(all="ignore"):
            rounded = portable(array.astype(port.dtype))
        if np.isnan(array).any() or (np.isinf(rounded) != np.isinf(array)).any():
            raise TrtforgeError(
                f'"{name}" in {sample} holds NaN, or values too large for {port.dtype}.',
                "Correct or remove that sample.",
            )
        if array.dtype.itemsize > port.dtype.itemsize and not np.array_equal(rounded, array):
            self.notes[f'The {array.dtype} data for "{name}" was rounded to {port.dtype}.'] = None
        return rounded
