"""Data that comes in splits: its `val` evaluates, and its `train` calibrates."""

from pathlib import Path

from trtforge.core.errors import listed
from trtforge.core.inputs import is_yolo_dataset
from trtforge.core.records.dataset import EVALUATION
from trtforge.ingest.datasets.reader import Context
from trtforge.tasks.item import Item
from trtforge.tasks.readers.folders import check_count, printable
from trtforge.tasks.readers.yolo_dataset import YoloDataset

EVALUATED = ("val", "validation", "valid", "test")
"""The folders that may hold a classifier's images to evaluate on, the preferred first."""
LEAST_CALIBRATION = 8


def use_split_folders(context: Context) -> None:
    """Narrow a folder of splits to those two, for a model whose library does that."""
    settings, folder = context.settings, Path(context.settings.data).expanduser()
    found = [folder / name for name in EVALUATED if (folder / name).is_dir()]
    if not (context.info.validates_on_split and found and (folder / "train").is_dir()):
        return
    if settings.labels not in (None, "none"):  # Its paths start from the folder that was given.
        return
    calibration = settings.calibration_data or str(folder / "train")
    update = {"data": str(found[0]), "calibration_data": calibration}
    context.settings = settings.model_copy(update=update)
    context.note(f"The images of {found[0]} evaluate, and those of {calibration} calibrate.")


def has_train_split(data: str, context: Context) -> bool:
    """Whether the data is a `data.yaml` with images to calibrate on, beside those of its `val`."""
    if not is_yolo_dataset(data):
        return False
    wanted = min(LEAST_CALIBRATION, context.settings.sampling.calibration_samples)
    if len(_calibration(YoloDataset(data), context)) >= max(2, wanted):
        return True
    context.note(f"{data} has too few `train` images of its own here, so part of `val` calibrates.")
    return False


def split_items(data: str, part: str, context: Context) -> list[Item]:
    """The images of a `data.yaml` that evaluate, or those that calibrate."""
    dataset = YoloDataset(data)
    files = [] if part == EVALUATION else _calibration(dataset, context)
    check_count(len(files := files or dataset.evaluation), data)
    if part == EVALUATION and dataset.skipped:
        kinds = listed(sorted({printable(file.suffix.lower()) for file in dataset.skipped}))
        context.note(f"Skipped {len(dataset.skipped)} files of `val` that are no images: {kinds}.")
    if part == EVALUATION and "path" in dataset.keys:
        context.note(f"The splits of {data} were found under {dataset.root}.")
    return [Item(file, dataset.name_of(file)) for file in files]


def _calibration(dataset: YoloDataset, context: Context) -> list[Path]:
    sampling = context.settings.sampling
    return dataset.calibration(sampling.calibration_samples, sampling.seed)
