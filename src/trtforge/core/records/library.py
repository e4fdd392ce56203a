"""What a model's own library answered, and how fast, beside trtforge's program."""

from typing import ClassVar

from pydantic import BaseModel

from trtforge.core.stored import Document


class Parity(Document):
    """Whether trtforge's fp32 program gives the answers of the model's own library."""

    FILE: ClassVar[str] = "parity.json"

    library: str | None = None
    """Its name and version, such as `timm 1.0.20`. None where the model has no library."""
    items: int = 0
    """How many raw items had their inputs compared."""
    answers: int = 0
    """How many of those also had their answers compared."""
    unchecked: str | None = None
    """Why nothing was compared."""
    fault: str | None = None
    """Where and how the two differ. It closes the gate, and holds nothing of the user's data."""
    shown: list[str] = []
    """The item and both results, for the page and the terminal. `results.json` leaves it out."""
    notes: list[str] = []
    """The differences that the user's own settings ask for."""


class LibrarySpeed(BaseModel):
    """The model's own library on the GPU, at one batch size."""

    batch: int
    precision: str
    """The type in which PyTorch ran the model."""
    items_per_second: float
    """From raw items to answers."""
    eager_ms: float | None
    """The median time of one batch through the model alone, in eager PyTorch. A loop has none."""


class LibraryTiming(Document):
    """The speed that a bundle has to beat."""

    FILE: ClassVar[str] = "library.json"

    library: str | None = None
    gpu: str | None = None
    speeds: list[LibrarySpeed] = []
    reason: str | None = None
    """Why the library was not timed."""
