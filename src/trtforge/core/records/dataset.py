"""The records that describe a model's samples."""

from typing import ClassVar

from trtforge.core.batching import Input, Pixels
from trtforge.core.records.preprocessing import Preprocessing
from trtforge.core.stored import Document

CALIBRATION = "calibration"
EVALUATION = "evaluation"
ITEMS = "items"
OWN_SIZES = "own_sizes"
PREPROCESSING = "preprocessing"


class CalibrationInfo(Document):
    """Kept with the calibration samples, so that lowering need not depend on the others."""

    FILE: ClassVar[str] = "calibration.json"

    inputs: dict[str, Input]
    unasked_random: bool = False
    """The samples are random, and the user did not choose them for calibration."""
    borrowed: bool = False
    """Nothing is held out, so these are evaluation samples, and must set no scale."""
    task: str | None = None
    scoring: Preprocessing | None = None
    classes: list[str] = []
    pixels: Pixels | None = None


class DatasetInfo(Document):
    """What is known of a model's sample sets."""

    FILE: ClassVar[str] = "dataset.json"

    data: str
    inputs: dict[str, Input]
    sets: list[str]
    """The sets to validate on: `evaluation`, then `min` and `max` where an axis has a range.

    Where items have sizes of their own, `own_sizes` comes first, and `evaluation` has only a few.
    """
    evaluation_samples: int
    calibration_samples: int
    held_out: int = 0
    """So many of the evaluation samples, the last, are calibration samples too."""
    unseen_windows: int | None = None
    """How many of the first set's entries come before those."""
    labelled: bool
    task: str | None
    scoring: Preprocessing | None = None
    """Set where the task's own scores judge the model."""
    classes: list[str]
    notes: list[str]
    caveats: list[str] = []
    """Those of the notes that warn of generated data. They name no file, so a bundle has them."""
    license: str | None = None
    """The model's, where its source states one."""
    samples_sha256: str = ""
    """Of the evaluation samples' arrays and labels."""
