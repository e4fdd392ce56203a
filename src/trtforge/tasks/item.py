"""An item, which is what a caller gives, and a window, which is what the model gets of one."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trtforge.core.tensors import Arrays

Note = Callable[[str], None]
"""Is told what was cut or lost, in a sentence with `{}` for the items concerned."""
NO_ANSWER = {"answer": None}
"""The `about` of a window that is too short to hold an answer, whose outputs all count."""


@dataclass
class Item:
    """One image, text or audio clip of the user's data, with its label."""

    value: Any
    """As `Predictor` takes it."""
    name: str
    place: str = ""
    """Where the user finds it, if its name does not say."""
    label: Any = None
    id: Any = None
    group: str = ""
    """The items of a group are scored together, so no split parts them."""


@dataclass(frozen=True)
class Captioned:
    """An image file with its text. It can be opened as that file."""

    image: Path
    text: str

    def __fspath__(self) -> str:
        return str(self.image)


@dataclass
class Window:
    """The inputs that a model gets for an item, or for one piece of a long item."""

    arrays: Arrays
    about: Any = None
    """What decoding must know of the item, in a form that JSON can hold."""
    paired: Arrays = field(default_factory=dict, kw_only=True)
    """For an image that comes with a text: the inputs that `Preprocessing.paired` makes of that."""

    @property
    def feed(self) -> Arrays:
        """All of its inputs."""
        return self.arrays | self.paired if self.paired else self.arrays
