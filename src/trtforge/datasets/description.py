"""The records that describe a model's samples."""

from typing import ClassVar

from trtforge.batching import Input, Pixels
from trtforge.config.data import Task
from trtforge.stored import Document

CALIBRATION = "calibration"
EVALUATION = "evaluation"
PREPROCESSING = "preprocessing"


class CalibrationInfo(Document):
    """Kept with the calibration samples, so that lowering need not depend on the others."""

    FILE: ClassVar[str] = "calibration.json"

    inputs: dict[str, Input]
    unasked_random: bool = False
    """The samples are random, and the user did not choose them for calibration."""
    task: Task | None = None
    classes: list[str] = []
    pixels: Pixels | None = None


class DatasetInfo(Document):
    FILE: ClassVar[str] = "dataset.json"

    data: str
    inputs: dict[str, Input]
    sets: list[str]
    """The sets to validate on: `evaluation`, then `min` and `max` where an axis has a range."""
    evaluation_samples: int
    calibration_samples: int
    labelled: bool
    task: Task | None
    classes: list[str]
    notes: list[str]
    samples_sha256: str = ""
    """Of the evaluation samples' arrays and labels."""
