"""The items of a two-tower model, each of which is an image, a text or both."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trtforge.core.errors import TrtforgeError, listed
from trtforge.core.records.preprocessing import Preprocessing
from trtforge.core.tensors import Arrays
from trtforge.runtime.drivers.towers import output_of
from trtforge.tasks.item import Captioned, Note, Window
from trtforge.tasks.other import Other

TOWERS = ("image", "text")
FORMS = 'Give {"image": "cat.jpg"} or {"text": "a cat"}.'


class Towers:
    """Encodes an item for the towers that it is meant for, and reads their vectors."""

    def __init__(self, images: Preprocessing, texts: Preprocessing, folder: Path) -> None:
        self._images, self._texts = Other(images, folder), Other(texts, folder)

    def window(self, item: Any, note: Note) -> Window:
        """It holds no input of a tower that the item does not need."""
        given = dict(_by_tower(item))
        if hasattr(given.get("image"), "__array__"):  # Such as a video's frame on the GPU.
            given["image"] = np.asarray(given["image"])
        tasks = zip(TOWERS, (self._images, self._texts), strict=True)
        first, *second = (task.encode(given[n], note)[0].arrays for n, task in tasks if n in given)
        return Window(first, paired=second[0] if second else {})

    def look_ahead(self, items: Sequence[Any]) -> None:
        """Tokenize the texts among these together."""
        self._texts.look_ahead([item.get("text") for item in items if isinstance(item, Mapping)])

    @staticmethod
    def vectors(outputs: Arrays) -> list[float] | dict[str, list[float]]:
        """The vector of an image or of a text. An item that has both gets both, by those names."""
        found = {
            tower: outputs[output_of(tower)].astype(np.float32, copy=False).ravel().tolist()
            for tower in TOWERS
            if output_of(tower) in outputs
        }
        return found if len(found) > 1 else next(iter(found.values()))


def _by_tower(item: Any) -> Mapping[str, Any]:
    if isinstance(item, Captioned):
        return {"image": item.image, "text": item.text}
    if isinstance(item, str):
        raise TrtforgeError("a string could be a text, or the path of an image.", FORMS)
    if not isinstance(item, Mapping):  # Nothing else could be a text.
        return {"image": item}
    if not item or item.keys() - {*TOWERS}:
        keys = f"the keys {listed(map(str, item))}" if item else "no key"
        raise TrtforgeError(f"the item has {keys}.", FORMS)
    if not isinstance(item.get("text", ""), str):
        kind = type(item["text"]).__name__
        raise TrtforgeError(f'"text" is of type {kind}.', "Give one string in each item.")
    return item
