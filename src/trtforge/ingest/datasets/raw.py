"""The first evaluation items as a caller would give them, for timing and checking what serves."""

import json
import shutil
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from typing import Any

from trtforge.tasks.item import Captioned

INDEX = "items.jsonl"
MOST_ITEMS, MOST_BYTES = 1000, 2**28
MOST_ENCODED = 64  # An image that has no file is slow to save.


def write_raw(folder: Path, numbers: Iterable[int], item_at: Callable[[int], Any] | None) -> None:
    """Neither names nor labels are kept, so a change to those changes nothing here."""
    folder.mkdir(parents=True, exist_ok=True)
    stored, encodings = 0, list[Future[None]]()
    with (folder / INDEX).open("w") as index, ThreadPoolExecutor() as pool:
        for number in islice(numbers, MOST_ITEMS):
            if item_at is None or stored >= MOST_BYTES or len(encodings) >= MOST_ENCODED:
                break
            item, file, caption = item_at(number), None, {}
            if isinstance(item, Captioned):
                caption, item = {"text": item.text}, item.image
            if isinstance(item, Path):
                file = shutil.copyfile(item, folder / f"{number}{item.suffix.lower()}")
                stored += file.stat().st_size
            elif hasattr(item, "save"):
                file = folder / f"{number}.png"
                encodings.append(pool.submit(item.copy().save, file, compress_level=1))
                stored += item.width * item.height * len(item.getbands())
            line = json.dumps(
                {"number": number} | ({"file": file.name} | caption if file else {"item": item})
            )
            index.write(f"{line}\n")
            stored += len(line)
    for encoding in encodings:
        encoding.result()


def read_raw(folder: Path) -> dict[int, Any]:
    """By each sample's number: a file, a text, both, or a list of texts. Arrays have no items."""
    if not (folder / INDEX).exists():
        return {}
    with (folder / INDEX).open() as index:
        return {line["number"]: _item(line, folder) for line in map(json.loads, index)}


def _item(line: dict[str, Any], folder: Path) -> Any:
    if "file" not in line:
        return line["item"]
    file = folder / line["file"]
    return Captioned(file, line["text"]) if "text" in line else file
