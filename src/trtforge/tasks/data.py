"""What a task is given to read its data from."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from trtforge.core.errors import TrtforgeError
from trtforge.core.tensors import Arrays
from trtforge.tasks.item import Item


@dataclass
class TaskData:
    """The user's data and labels, and the model that they are for."""

    path: Path
    labels: Path | None
    """What the key `labels` names."""
    labelled: bool
    """False where labels are not to be read."""
    note: Callable[[str], None]
    """Puts a sentence in the report."""
    unused: Callable[[str, Iterable[str]], None]
    """Is told a kind of part of the data, such as columns, and those that are not read."""
    images: Callable[[], list[Item]]
    """The images in the data, with no labels."""
    run: Callable[[Any], Arrays]
    """The model's outputs for an item's first window."""
    guess_preprocess: Callable[..., None]
    """Takes keys of `preprocess`, for where neither the user nor the model's source gave them."""
    most: int | None = None
    """How many items the user wants used, if not all."""

    def surveyed(self, items: Sequence[Item]) -> list[Item]:
        """The items to decide a setting from, shuffled so that the first are a fair mix."""
        order = np.random.default_rng(0).permutation(len(items))[: self.most]
        return [items[at] for at in order]

    def file(self, *suffixes: str) -> Path:
        """The data, which must be a file. With suffixes, it must end in one."""
        if not self.path.is_file() or (suffixes and self.path.suffix.lower() not in suffixes):
            kinds = f" that ends in {' '.join(suffixes)}" if suffixes else ""
            raise TrtforgeError(f"this task cannot read {self.path}.", f"Give a file{kinds}.")
        return self.path
