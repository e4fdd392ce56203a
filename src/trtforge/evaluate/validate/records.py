"""What the reference stage leaves for validation."""

from typing import ClassVar

from trtforge.core.records.dataset import DatasetInfo
from trtforge.core.records.origin import Origin
from trtforge.core.stored import Document


class ReferenceInfo(Document):
    """What validation must know of the reference's outputs."""

    FILE: ClassVar[str] = "reference.json"

    dataset: DatasetInfo
    outputs: list[str]
    origins: dict[str, Origin] = {}
    rounding: dict[str, float] = {}
    """For each 16-bit output, the error that its type alone adds."""
    scores: str | None = None
    """The output that holds class scores, where the task is classification."""
    near_chance: str | None = None
    """The model's fault, if its answers are no better than guesses by the user's labels."""
    framework_error: float | None = None
    source_sha256: str = ""
    notes: list[str] = []
