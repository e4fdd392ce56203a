"""True boxes, from a COCO file or from a folder of YOLO files."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from trtforge.core.errors import TrtforgeError, explained, listed
from trtforge.core.inputs import files_under
from trtforge.tasks.data import TaskData
from trtforge.tasks.detection.settings import BoxTask
from trtforge.tasks.item import Item
from trtforge.tasks.modalities.image_files import image_size
from trtforge.tasks.readers.folders import Finder, companions
from trtforge.tasks.readers.name_lists import names_of, plain_name, read_lines
from trtforge.tasks.readers.tables import open_text, read_json

NAME_FILES = ("classes.txt", "labels.txt", "obj.names", "data.yaml", "dataset.yaml")
COCO_FORM = "Give a COCO file with `images`, `categories`, and `annotations` that have a `bbox`."


def find_labels(data: TaskData) -> "Coco | Yolo | None":
    """Those that `labels` names, or else those that lie among the images."""
    if data.labels:
        return (Yolo if data.labels.is_dir() else Coco)(data.labels, data)
    inside = list(files_under(data.path)) if data.path.is_dir() else []
    tables = [file for file in inside if file.suffix.lower() == ".json"]
    if tables[1:]:
        raise TrtforgeError(
            f"{data.path} holds several files that could be its labels: {listed(tables)}.",
            "Name one as `labels`, or set `labels: none`.",
        )
    stems = {file.stem for file in inside if file.suffix.lower() != ".txt"}
    has_yolo = any(file.suffix.lower() == ".txt" and file.stem in stems for file in inside)
    if tables or has_yolo:
        data.note(f"The labels are from {tables[0] if tables else 'the .txt files there'}.")
    return Coco(tables[0], data) if tables else Yolo(data.path, data) if has_yolo else None


class Coco:
    """The true boxes in a COCO file."""

    def __init__(self, file: Path, data: TaskData) -> None:
        self.file, self.data, document = file, data, read_json(file)
        self.boxes: dict[Any, list[Any]] = defaultdict(list)
        with explained(f"{file} is not a COCO file.", COCO_FORM):
            self.names = {int(each["id"]): str(each["name"]) for each in document["categories"]}
            self.images = {each["id"]: each for each in document["images"]}
            annotations = [dict(each) for each in document["annotations"]]
        self.count = len(self.names)
        for number, each in enumerate(annotations, 1):
            where = f"annotation {each.get('id', number)} of {file}"
            with explained(f"cannot read {where}.", COCO_FORM):
                left, top, width, height = map(float, each["bbox"])
                category, image = int(each["category_id"]), each["image_id"]
                is_crowd = bool(int(each.get("iscrowd") or 0))
            if category not in self.names or image not in self.images:
                lost = f"category {category}" if image in self.images else f"image {image}"
                raise TrtforgeError(f"{where} names {lost}, which is not listed.", "Correct it.")
            if not (width >= 0 and height >= 0 and math.isfinite(left + top + width + height)):
                raise TrtforgeError(f"{where} has the box {each['bbox']}.", "Give x, y, w and h.")
            self.boxes[image].append(([left, top, left + width, top + height], category, is_crowd))

    def label(self, items: Sequence[Item], task: BoxTask) -> Iterator[Item]:
        """The images that the file lists. One with no annotation holds no object."""
        data, finder = self.data, Finder(self.data.path, [item.name for item in items])
        used = {category for boxes in self.boxes.values() for _, category, _ in boxes}
        numbers, found, absent = _numbering(self.names, used, task, data), {}, []
        for key, image in self.images.items():
            written = str(image.get("file_name", key))
            if name := finder.find(written, f"{self.file}, image {key}"):
                found[name] = key
            else:
                absent.append(written)
        if not found:
            raise TrtforgeError(
                f"{data.path} has no image that {self.file} lists: {listed(absent, 3)}.",
                "Set `data` to their folder.",
            )
        if absent:
            data.note(f"{len(absent)} images of {self.file} are missing: {listed(absent, 4)}.")
        if len(found) < len(items):
            data.note(f"Skipped {len(items) - len(found)} images that {self.file} leaves out.")
        for item in (item for item in items if item.name in found):
            image, size = self.images[key := found[item.name]], image_size(item.value)
            if (said := (image.get("width") or size[0], image.get("height") or size[1])) != size:
                raise TrtforgeError(
                    f"{item.name} is {size[0]} x {size[1]} when upright, and {self.file} says "
                    f"{said[0]} x {said[1]}, so its boxes would not fit it.",
                    "Give the image that was labelled, or correct its size and boxes.",
                )
            label = [
                {"label": self.names[n], "class": numbers[n], "box": box, "crowd": is_crowd}
                for box, n, is_crowd in self.boxes[key]
            ]
            yield replace(item, label=label, id=key)


class Yolo:
    """The true boxes in a folder of YOLO files."""

    def __init__(self, folder: Path, data: TaskData) -> None:
        self.folder, self.data = folder, data
        files = list(files_under(folder))
        lists = [file for file in files if file.name.lower() in NAME_FILES]
        texts = (file for file in files if file.suffix.lower() == ".txt" and file not in lists)
        self.files = [file.relative_to(folder).as_posix() for file in texts]
        self.names = self._class_names(lists[0]) if lists else {}
        self.count = len(self.names) or None

    def label(self, items: Sequence[Item], task: BoxTask) -> Iterator[Item]:
        """Every image. One with no file holds no object."""
        data, names = self.data, [item.name for item in items]
        files = companions(names, self.files, self.folder, ".txt file", data.note, exact=True)
        if len(files) < len(items):
            data.note(f"{len(items) - len(files)} images have no .txt file, and so no object.")
        rows = {name: list(_yolo_rows(file)) for name, file in files.items()}
        used = {number for own in rows.values() for _, number, _ in own}
        count = task.metadata.count or len(task.preprocessing.classes)
        numbers = {n: n for n in used if n < (count or math.inf)}
        if self.names:
            numbers = _numbering(self.names, used & {*self.names}, task, data)
        elif "N/A" in task.preprocessing.classes:
            data.note(
                "The labels' class numbers were taken for the model's own, which have gaps. If "
                f"they are not, list their names in {self.folder / NAME_FILES[0]}."
            )
        for item in items:
            size, label = image_size(item.value) * 2, []
            for where, number, box in rows.get(item.name, ()):
                if number not in numbers:
                    raise TrtforgeError(
                        f"{where}: there is no class {number}.",
                        f"They are 0 to {(len(self.names) or count) - 1}.",
                    )
                corners, own = [a * b for a, b in zip(box, size, strict=True)], numbers[number]
                name = task.preprocessing.classes[own] if task.preprocessing.classes else own
                label.append({"label": name, "class": own, "box": corners, "crowd": False})
            yield replace(item, label=label)

    def _class_names(self, file: Path) -> dict[int, str]:
        if file.suffix.lower() != ".yaml":
            return dict(enumerate(names_of(read_lines(file), file, self._names_every_box)))
        with open_text(file) as stream, explained(f"cannot read {file}.", "List the class names."):
            names = YAML(typ="safe").load(stream)["names"]
            pairs = names.items() if isinstance(names, Mapping) else enumerate(names)
            return {int(number): str(name).strip() for number, name in pairs}

    def _names_every_box(self, names: list[str]) -> bool:
        """Whether each class number in the label files is that of a name."""
        rows = (row for file in self.files for row in _yolo_rows(self.folder / file))
        return all(number < len(names) and names[number] for _, number, _ in rows)


def _yolo_rows(file: Path) -> Iterator[tuple[str, int, list[float]]]:
    """A class and a box in shares of the image, from a box or from a polygon."""
    with open_text(file) as stream:
        for line, text in ((n, text) for n, text in enumerate(stream, 1) if text.strip()):
            where, way_out = f"{file}, line {line}", "Write: class, x, y, width, height."
            with explained(f"cannot read {where}.", way_out):
                number, *values = (float(cell.replace(",", ".")) for cell in text.split())
            is_polygon = len(values) >= 6 and len(values) % 2 == 0
            if not (number >= 0 and number.is_integer() and (len(values) == 4 or is_polygon)):
                raise TrtforgeError(f'{where}: "{text.strip()[:80]}" is no box.', way_out)
            if not all(-0.01 <= value <= 1.01 for value in values):
                raise TrtforgeError(
                    f"{where}: the box has values outside 0 to 1.",
                    "Give them as shares of the image's width and height, not in pixels.",
                )
            if is_polygon:
                box = [end(values[axis::2]) for end in (min, max) for axis in (0, 1)]
            else:
                box = [values[a] + side * values[a + 2] / 2 for side in (-1, 1) for a in (0, 1)]
            yield where, int(number), box


def _numbering(
    names: Mapping[int, str], used: set[int], task: BoxTask, data: TaskData
) -> dict[int, int]:
    """The model's class for each category: by name, or else by order or by number."""
    own = {
        plain_name(name): number
        for number, name in reversed(list(enumerate(task.preprocessing.classes)))
    }
    named = {key: own[plain_name(name)] for key, name in names.items() if plain_name(name) in own}
    if used <= {*named}:
        return named
    count = task.metadata.count or len(task.preprocessing.classes)
    ways = {
        "in the order of their numbers": {key: at for at, key in enumerate(sorted(names))},
        "by their own numbers": {key: key for key in names},
        "in order, without those that have no box": {
            key: at for at, key in enumerate(sorted(used))
        },
    }
    fits = [count == len(names), max(used) < (count or math.inf), count == len(used)]
    for (words, numbers), is_fit in zip(ways.items(), fits, strict=True):
        if is_fit and all(numbers.get(key) == number for key, number in named.items()):
            data.note(f"The labels' categories were matched to the model's classes {words}.")
            if not task.preprocessing.classes and max(numbers.values()) < 10_000:
                by_class = {number: names[key] for key, number in numbers.items()}
                size = count or max(by_class) + 1
                task.preprocessing.classes = [
                    by_class.get(number, str(number)) for number in range(size)
                ]
            return numbers
    unknown = [names[key] for key in sorted(used - {*named})]
    raise TrtforgeError(
        f"the labels have {len(names)} categories, and the model's {count} classes lack "
        f"{listed(unknown)}.",
        "List the model's classes under `classes`, in its order and by the labels' names.",
    )
