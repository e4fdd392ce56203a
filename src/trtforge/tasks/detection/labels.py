"""True objects, from a COCO file or from YOLO's text files."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from trtforge.core.errors import TrtforgeError, explained, listed
from trtforge.core.inputs import files_under, is_yolo_dataset, open_text
from trtforge.tasks.data import TaskData
from trtforge.tasks.detection.settings import BoxTask
from trtforge.tasks.item import Item
from trtforge.tasks.modalities.image_files import SUFFIXES, image_size
from trtforge.tasks.readers.folders import Finder, companions
from trtforge.tasks.readers.name_lists import names_of, plain_name, read_lines
from trtforge.tasks.readers.tables import read_json
from trtforge.tasks.readers.yolo_dataset import (
    YoloDataset,
    class_names,
    label_file,
    read_yaml,
)

NAME_FILES = ("classes.txt", "labels.txt", "obj.names", "data.yaml", "dataset.yaml", "data.yml")
COCO_FORM = "Give a COCO file with `images`, `categories`, and `annotations` that have a `bbox`."


def find_labels(data: TaskData) -> "Coco | Yolo | None":
    """Those that `labels` names, or else a data set's own, or those among the images."""
    if data.labels and is_yolo_dataset(data.labels):
        raise TrtforgeError(
            f"`labels` is {data.labels}, which names a data set's images as well as its labels.",
            "Give it as `data`, and remove `labels`.",
        )
    if data.labels:
        return (Yolo if data.labels.is_dir() else Coco)(data.labels, data)
    if is_yolo_dataset(data.path):
        dataset = YoloDataset(data.path)
        if any(label_file(image).exists() for image in dataset.evaluation):
            return Yolo(dataset, data)
        example = label_file(dataset.evaluation[0])
        data.note(f"The `val` images of {data.path} have no label files, such as {example}.")
        return None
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
    _note_data_set(data, inside, bool(tables or has_yolo))
    return Coco(tables[0], data) if tables else Yolo(data.path, data) if has_yolo else None


def _note_data_set(data: TaskData, inside: Sequence[Path], has_labels: bool) -> None:
    """Say so where a folder is more than a YOLO data set's `val`, or is only its images."""
    for file in (file for file in inside if file.parent == data.path and is_yolo_dataset(file)):
        if file.name.lower() in NAME_FILES and "val" in read_yaml(file):
            data.note(
                f"Every image under {data.path} is evaluated, even those that the model was "
                f"trained on. For only its `val`, set `data: {file}`."
            )
    beside = (label_file(file) for file in inside if file.suffix.lower() in SUFFIXES)
    if not has_labels and any(file.exists() for file in beside):
        data.note(
            f"The labels in {label_file(data.path / 'any').parent} were not used. Name that "
            "folder as `labels`, or give the data set's data.yaml as `data`."
        )


class Coco:
    """The true objects in a COCO file."""

    def __init__(self, file: Path, data: TaskData) -> None:
        self.file, self.data, document = file, data, read_json(file)
        self.boxes: dict[Any, list[Any]] = defaultdict(list)
        with explained(f"{file} is not a COCO file.", COCO_FORM):
            self.names = {int(each["id"]): str(each["name"]) for each in document["categories"]}
            self.images = {each["id"]: each for each in document["images"]}
            annotations = [dict(each) for each in document["annotations"]]
        self.count = len(self.names)
        lengths = (len(each.get("keypoints") or ()) // 3 for each in annotations)
        self.keys = {"kpt_shape": [most, 3]} if (most := max(lengths, default=0)) else {}
        """What a `data.yaml` would say of these labels."""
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
            box = [left, top, left + width, top + height]
            self.boxes[image].append(({"box": box, "crowd": is_crowd}, category, (each, where)))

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
            with explained(f"cannot read the size of image {key} in {self.file}.", COCO_FORM):
                sides = zip(("width", "height"), size, strict=True)
                said = tuple(round(float(image.get(side) or own)) for side, own in sides)
            if said != size:
                raise TrtforgeError(
                    f"{item.name} is {size[0]} x {size[1]} when upright, and {self.file} says "
                    f"{said[0]} x {said[1]}, so its boxes would not fit it.",
                    "Give the image that was labelled, or correct its size and boxes.",
                )
            label = []
            for fields, n, (annotation, where) in self.boxes[key]:
                try:
                    fields = fields | task.coco_fields(annotation, size)
                except TrtforgeError as error:
                    raise error.about(where) from None
                label.append({"label": self.names[n], "class": numbers[n]} | fields)
            yield replace(item, label=label, id=key)


class Yolo:
    """The true objects in YOLO's text files, which are in a folder or those of a data set."""

    def __init__(self, place: Path | YoloDataset, data: TaskData) -> None:
        self.place, self.data = place, data
        self.keys: dict[str, Any] = {}
        """Those of its `data.yaml`, if it has one."""
        self.names: dict[int, str] = {}
        if isinstance(place, YoloDataset):
            self.keys, self.names = place.keys, class_names(place.keys, place.file)
        else:
            files = list(files_under(place))
            lists = [file for file in files if file.name.lower() in NAME_FILES]
            self._texts = [f for f in files if f.suffix.lower() == ".txt" and f not in lists]
            if lists and is_yolo_dataset(lists[0]):
                self.keys = read_yaml(lists[0])
                self.names = class_names(self.keys, lists[0])
            elif lists:
                names = names_of(read_lines(lists[0]), lists[0], self._names_every_box)
                self.names = dict(enumerate(names))
        self.count = len(self.names) or None

    def label(self, items: Sequence[Item], task: BoxTask) -> Iterator[Item]:
        """Every image. One with no file holds no object."""
        data, files = self.data, self._files(items)
        if len(files) < len(items):
            data.note(f"{len(items) - len(files)} images have no .txt file, and so no object.")
        rows = {name: self._rows(file) for name, file in files.items()}
        used = {number for own in rows.values() for _, number, _ in own}
        count = task.metadata.count or len(task.preprocessing.classes)
        numbers = {n: n for n in used if n < (count or math.inf)}
        if self.names:
            numbers = _numbering(self.names, used & {*self.names}, task, data)
        elif "N/A" in task.preprocessing.classes:
            data.note(
                "The labels' class numbers were taken for the model's own, which have gaps. If "
                f"they are not, list their names in a {NAME_FILES[0]} beside them."
            )
        for item in items:
            size, label = image_size(item.value), []
            for where, number, values in rows.get(item.name, ()):
                if number not in numbers:
                    raise TrtforgeError(
                        f"{where}: there is no class {number}.",
                        f"They are 0 to {(len(self.names) or count) - 1}.",
                    )
                if "kpt_shape" in self.keys and not task.part:
                    values = values[:4]
                try:
                    fields = task.yolo_fields(values, size)
                except TrtforgeError as error:
                    raise error.about(where) from None
                own = numbers[number]
                name = task.class_name(own) if task.preprocessing.classes else own
                label.append({"label": name, "class": own, "crowd": False} | fields)
            yield replace(item, label=label)

    def _files(self, items: Sequence[Item]) -> dict[str, Path]:
        """The file of each image that has one, by the image's name."""
        if isinstance(self.place, YoloDataset):
            files = {item.name: label_file(item.value) for item in items}
            return {name: file for name, file in files.items() if file.exists()}
        names = [item.name for item in items]
        texts = [file.relative_to(self.place).as_posix() for file in self._texts]
        return companions(names, texts, self.place, ".txt file", self.data.note, exact=True)

    def _rows(self, file: Path) -> list[tuple[str, int, tuple[float, ...]]]:
        """Each line's place, its class and its other values."""
        rows, way_out = dict[tuple[float, ...], str](), "Write a class number, and then numbers."
        with open_text(file) as stream:
            for line, text in ((n, text) for n, text in enumerate(stream, 1) if text.strip()):
                where = f"{file}, line {line}"
                with explained(f"cannot read {where}.", way_out):
                    row = tuple(float(cell.replace(",", ".")) for cell in text.split())
                if not (row[0] >= 0 and row[0].is_integer() and math.isfinite(sum(row))):
                    raise TrtforgeError(f'{where}: "{text.strip()[:80]}" is no box.', way_out)
                if rows.setdefault(row, where) != where:
                    self.data.note("Lines that a label file repeats were counted once.")
        return [(where, int(row[0]), row[1:]) for row, where in rows.items()]

    def _names_every_box(self, names: list[str]) -> bool:
        """Whether each class number in the label files is that of a name."""
        rows = (row for file in self._texts for row in self._rows(file))
        return all(number < len(names) and names[number] for _, number, _ in rows)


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
