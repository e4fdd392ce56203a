"""Opening the data, and parting it into samples to evaluate on and to calibrate on."""

from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

import numpy as np

from trtforge.core.config.data import Dataset
from trtforge.core.errors import TrtforgeError
from trtforge.core.records.dataset import CALIBRATION, EVALUATION
from trtforge.ingest.datasets import arrays, audio, feeds, generated, images, numbers, text
from trtforge.ingest.datasets.captions import CaptionReader
from trtforge.ingest.datasets.items import ItemReader, holds_items
from trtforge.ingest.datasets.kinds import GENERATED, Kind, kind_of
from trtforge.ingest.datasets.reader import Context, Reader
from trtforge.ingest.datasets.splits import has_train_split
from trtforge.tasks import TASK_OF_CLASS_LABELS, task_class

MIN_SAMPLES = 8
MIN_GROUPS = 2  # An item of a task holds many words, boxes or pixels.
CALIBRATION_SHARE = 4  # At most a quarter of the data.


@dataclass
class Parts:
    """Places in the data. No place is both in `unseen` and among those that calibrate."""

    reader: Reader
    unseen: list[int]
    held_out: list[int]
    """These calibrate, and so evaluate only the precisions that have no use for calibration."""
    calibrator: Reader
    calibration: list[int]


def part_data(context: Context) -> Parts:
    """By a seeded shuffle, of whole groups."""
    settings, sampling = context.settings, context.settings.sampling
    reader, own = (
        _open(settings.data, EVALUATION, context),
        settings.calibration_data or settings.data,
    )

    def shuffled(data: Reader) -> list[int]:
        return np.random.default_rng(sampling.seed).permutation(data.count).tolist()

    order, held_out, calibrator = shuffled(reader), list[int](), reader
    if not sampling.calibration_samples:  # The graph is still proved and measured on some samples.
        calibration = _first(reader, order, MIN_SAMPLES)
    elif (
        own in GENERATED
        or Path(own).resolve() != Path(settings.data).resolve()
        or has_train_split(own, context)
    ):
        calibrator = _open(own, CALIBRATION, context, reader)
        calibration = _first(calibrator, shuffled(calibrator), sampling.calibration_samples)
    else:
        share = count_items(reader, order) // CALIBRATION_SHARE
        calibration = held_out = _first(
            reader, order[:-1], min(sampling.calibration_samples, share)
        )
        order = order[len(calibration) :]
    for key, got in (
        ("calibration_samples", count_items(calibrator, calibration)),
        ("evaluation_samples", count_items(reader, order + held_out)),
    ):
        asked = getattr(sampling, key)
        if asked != getattr(Dataset(), key) and asked > got:
            context.note(f"dataset.{key} is {asked:,}, and the data has only {got:,} for that.")
    picks = _first(reader, order + held_out, sampling.evaluation_samples)
    return Parts(reader, picks[: len(order)], picks[len(order) :], calibrator, calibration)


def reader_kind(data: str, context: Context) -> Kind:
    """The kind of the data, as this model takes it."""
    kind, path = kind_of(data), Path(data).expanduser()
    if kind == "images" and audio.holds_audio(path, context):
        return "audio"
    return "numbers" if kind == "text" and numbers.holds_numbers(path, context) else kind


def count_items(reader: Reader, places: list[int]) -> int:
    """How many of the user's items lie there."""
    return sum(map(reader.items, places))


def _first(reader: Reader, order: list[int], wanted: int | None) -> list[int]:
    """As few groups as hold so many items, and at least one."""
    before = accumulate(map(reader.items, order), initial=0)
    pairs = zip(order, before, strict=False)
    return [place for place, count in pairs if wanted is None or count < max(1, wanted)]


def _open(data: str, part: str, context: Context, like: Reader | None = None) -> Reader:
    settings, task = context.settings, task_class(context.task)
    count = settings.sampling.evaluation_samples or generated.DEFAULT_COUNT
    count = count if part == EVALUATION else settings.sampling.calibration_samples
    if part == EVALUATION:
        _refuse_other_tasks_keys(context)
    if not (holds_items(data, task) and holds_items(settings.data, task)):
        if task.takes and part == EVALUATION:
            context.note(
                f"{data} holds no {task.takes} files, so only the outputs were compared, and "
                f"there is no score for {context.task}."
            )
        return _open_samples(data, part, count, context)
    reader = ItemReader(data, part, count, context, like)
    if reader.count < MIN_GROUPS:
        raise TrtforgeError(
            f"{data} has too few items or groups: {reader.count}.",
            f"Give at least {MIN_GROUPS}; a few hundred make the result trustworthy.",
        )
    return reader


def _refuse_other_tasks_keys(context: Context) -> None:
    settings, task = context.settings, task_class(context.task)
    reads = holds_items(settings.data, task)
    # With no task named, the labels may yet imply one.
    known = task_class(context.task or TASK_OF_CLASS_LABELS).Options.model_fields
    has_answers = reads or not task.takes
    idle = [
        f"postprocess.{key}" for key in settings.postprocess if key not in known or not has_answers
    ]
    if reads:
        idle += ["audio"] * bool(settings.audio and task.takes != "audio")
        idle += ["labels"] * (settings.labels not in (None, "none") and not task.has_label_files)
        idle += ["preprocess"] * bool(settings.preprocess and task.takes != "image")
        idle += ["tokenizer"] * bool(settings.tokenizer and task.takes != "text")
        idle += ["batch_axis"] * bool(set(settings.batch_axis.values()) - {0})
    if idle:
        raise TrtforgeError(
            f"`{idle[0]}` would have no effect on the task {context.task or 'other'} with the data "
            f"{settings.data}.",
            "Remove it, or set `task`.",
        )


def _open_samples(data: str, part: str, count: int, context: Context) -> Reader:
    settings, kind, path = context.settings, reader_kind(data, context), Path(data).expanduser()
    labelled = part == EVALUATION and settings.labels != "none"
    has_scores = context.task is None or context.has_class_labels or context.parses_labels
    labelled &= has_scores or settings.has_metric
    if part == EVALUATION:
        _refuse_idle_keys(kind, context)
        if settings.labels not in (None, "none") and not (labelled or context.has_two_towers):
            context.note(f"`labels` was not used: the task is {context.task}, with no `metric`.")
    # A stream is read only as far as is needed, for the split to be that of a longer one.
    wanted, most = settings.sampling, None
    if part == CALIBRATION:
        most = max(wanted.calibration_samples, MIN_SAMPLES)
    elif wanted.evaluation_samples:
        both = wanted.evaluation_samples + wanted.calibration_samples
        most = max(both, CALIBRATION_SHARE * wanted.calibration_samples, MIN_SAMPLES)
    match kind:
        case _ if context.has_two_towers:
            is_named = part == EVALUATION and settings.labels != "none"
            reader: Reader = CaptionReader(data, context, settings.labels if is_named else None)
        case "photos":
            return generated.read_photos(part, count, context)
        case "random":
            return generated.read_random(part, count, context)
        case "images":
            reader = images.read_folder(path, context, labelled)
        case "audio":
            reader = audio.read_folder(path, context, labelled)
        case "numbers":
            reader = numbers.read_table(path, context, labelled)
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
    kinds = {kind, reader_kind(settings.calibration_data or settings.data, context)}
    if settings.audio and "audio" not in kinds:
        raise TrtforgeError(
            f"`audio` would have no effect, as {settings.data} is no folder of audio.", "Remove it."
        )
    if settings.labels not in (None, "none") and kind not in ("images", "audio"):
        raise TrtforgeError(
            "`labels` goes with a folder of images or audio.", "Put the labels in the data itself."
        )
    if settings.preprocess and kinds.isdisjoint(("images", "photos")):
        raise TrtforgeError(
            f"`preprocess` is for images, and would not be applied to {settings.data}.",
            "Give that data as the model takes it, and remove `preprocess`.",
        )
    if kind in ("images", "photos", "audio", "text", "numbers") and set(
        settings.batch_axis.values()
    ) - {0}:
        raise TrtforgeError(
            "`batch_axis` names another axis, and this data is batched along the first.",
            "Remove it, or give the data as arrays.",
        )
    if settings.tokenizer and "text" not in kinds and not context.has_two_towers:
        context.note(f"`tokenizer` was not used, because {settings.data} is no text.")
