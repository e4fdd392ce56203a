"""A folder of images, labelled by its subfolders or by a CSV file."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from PIL import Image

from trtforge.config.data import ImagePreprocess
from trtforge.datasets.axes import size_of
from trtforge.datasets.labels import LABEL_HEADINGS, read_labels
from trtforge.datasets.preprocessing import Encoder, Preprocessing, Sizes, open_image
from trtforge.datasets.reader import Context, Reader, check_count
from trtforge.datasets.tables import read_rows
from trtforge.errors import TrtforgeError, listed
from trtforge.inputs import existing_file, files_under
from trtforge.samples import Sample
from trtforge.sources.exported import PROCESSOR
from trtforge.tensors import is_float

SUFFIXES = {
    ".avif",
    ".bmp",
    ".gif",
    ".jfif",
    ".jpeg",
    ".jpg",
    ".pgm",
    ".png",
    ".ppm",
    ".tif",
    ".tiff",
    ".webp",
}
COLUMNS = {
    "file": (
        "file",
        "filename",
        "file_name",
        "image",
        "path",
        "image_path",
        "image_id",
        "name",
        "id",
    ),
    "label": LABEL_HEADINGS,
}
SPLIT = re.compile(
    r"(train(ing)?|test(ing)?|val|valid|validation|dev|eval|evaluation|calibration|holdout)"
    r"([_-]?(set|data|\d+))?",
    re.IGNORECASE,
)
IMAGENET = ImagePreprocess(mean=[0.485, 0.456, 0.406], std=[0.229, 0.224, 0.225])

Picture = tuple[Image.Image, str, Any]


def read_folder(folder: Path, context: Context, labelled: bool) -> Reader:
    """Every image under a folder, but for those that lack a label which the others have."""
    names, skipped = [], Counter[str]()
    for file in files_under(folder):
        if file.suffix.lower() in SUFFIXES:
            names.append(file.relative_to(folder).as_posix())
            check_count(len(names), folder)
        elif file.name.lower() != "labels.csv":
            skipped[_printable(file.suffix.lower() or file.name)] += 1
    if not names:
        raise TrtforgeError(
            f"{folder} holds no images.", f"They end in {' '.join(sorted(SUFFIXES))}."
        )
    if count := skipped.total():
        what = "1 file that is no image" if count == 1 else f"{count} files that are not images"
        context.note(f"Skipped {what}: {listed(skipped)}.")
    labels = _labels(folder, names, context) if labelled else {}
    if labels and len(labels) < len(names):
        context.note(f"Skipped {len(names) - len(labels)} images that have no label.")
        names = [name for name in names if name in labels]
    labelling = read_labels(labels.values(), context)

    def picture(index: int) -> Picture:
        file, label = folder / names[index], labelling.values.get(labels.get(names[index], ""))
        return (
            open_image(file, lambda text: context.tally(text, file)),
            _printable(names[index]),
            label,
        )

    reader = image_reader(len(names), picture, context)
    reader.classes = labelling.classes
    reader.notes += labelling.notes
    return reader


def _printable(name: str) -> str:
    """A file's name need not be UTF-8, and a report must."""
    return os.fsencode(name).decode(errors="backslashreplace")


def image_reader(count: int, picture: Callable[[int], Picture], context: Context) -> Reader:
    """Pictures through the model's own preprocessing."""
    name, port = next(iter(context.inputs.items()))
    dims = port.dims or ()
    first, last = (len(dims) == 4 and dims[axis] in (1, 3) for axis in (1, 3))
    if len(context.inputs) > 1 or not (first or last):
        takes = ", ".join(f'"{name}" {port}' for name, port in context.inputs.items())
        raise TrtforgeError(
            f"the data is images, but the model takes {takes}.",
            "Images need one NCHW or NHWC input with 1 or 3 channels. Give arrays in an .npz "
            "file, or a `module:function` loader.",
        )
    how = Preprocessing(kind="image", inputs=[name], channels_last=not first)
    how.channels = size_of(name, 1 if first else 3, port, {})
    how.image, notes = context.settings.preprocess or context.info.preprocess, []
    if how.image is None and context.info.processor != "image":
        if not is_float(port.dtype):
            how.image = ImagePreprocess(scale=1)
        else:
            how.image = IMAGENET if how.channels == 3 else ImagePreprocess()
            notes = [
                "No `preprocess` is given, so pixels were scaled to 0..1"
                + (" and normalised as for ImageNet." if how.channels == 3 else ".")
            ]
    encoder = Encoder(how, context.export / PROCESSOR)

    def read(index: int, sizes: Sizes) -> Sample:
        height, width = (size_of(name, axis, port, sizes) for axis in ((2, 3) if first else (1, 2)))
        image, title, label = picture(index)
        return Sample(encoder.image(image, height, width), title, label)

    return Reader(count, read, {name: 0}, how, notes=notes)


def _labels(folder: Path, names: list[str], context: Context) -> dict[str, str]:
    inside = [file for file in folder.iterdir() if file.name.lower() == "labels.csv"]
    if table := context.settings.labels or next(iter(inside), None):
        return _from_table(existing_file(table, "the labels"), folder, names, context)
    paths = {name: _printable(name).split("/")[:-1] for name in names}
    known = {name.casefold() for each in context.classes for name in each}
    levels = []
    for depth in range(max(map(len, paths.values()))):
        level = {name: path[depth] for name, path in paths.items() if len(path) > depth}
        found = sorted({*level.values()})
        if all(name.casefold() in known for name in found) and len(found) > 1:
            return level
        if len(found) > 1 and all(map(SPLIT.fullmatch, found)):
            context.note(f"The folders {listed(found)} are splits, not classes. All were used.")
        elif len(found) > 1:  # One subfolder is a wrapper, not a class.
            levels.append(level)
    outer, inner = [*levels, {}, {}][:2]
    below: dict[str, set[str]] = {label: set() for label in outer.values()}
    for name in inner.keys() & outer.keys():
        below[outer[name]].add(inner[name])
    if inner and len(shared := set.intersection(*below.values())) > 1:
        raise TrtforgeError(
            f"in {folder}, the classes could be the folders {listed(sorted(below))} or the "
            f"{listed(sorted(shared))} inside each of them.",
            "List the right ones under `classes`, give a `labels` file, or set `labels: none`.",
        )
    return outer


def _from_table(file: Path, folder: Path, names: list[str], context: Context) -> dict[str, str]:
    exact = {unicodedata.normalize("NFC", name): name for name in names}
    loose: dict[str, list[str]] = {}
    for key, name in exact.items():
        for short in {key.casefold(), Path(key).name.casefold(), Path(key).stem.casefold()}:
            loose.setdefault(short, []).append(name)
    labels: dict[str, str] = {}
    for line, row in read_rows(
        file, COLUMNS, lambda what, parts: context.unused(what, parts, file)
    ):
        if not row.get("label"):
            raise TrtforgeError(
                f'{file}, line {line}: "{row["file"]}" has no label.',
                f"Give one, in a column named {' or '.join(LABEL_HEADINGS[:4])}.",
            )
        key = os.path.normpath(unicodedata.normalize("NFC", row["file"]).replace("\\", "/"))
        key = key if key in exact else key.split(f"{folder.name}/", 1)[-1]
        found = [exact[key]] if key in exact else loose.get(key.casefold(), [])
        if len(found) != 1:
            raise TrtforgeError(
                f"{file}, line {line}: {folder} has {len(found) or 'no'} images named "
                f'"{row["file"]}".',
                "Give the path from that folder, or remove the line.",
            )
        if labels.setdefault(found[0], row["label"]) != row["label"]:
            raise TrtforgeError(
                f'{file}, line {line}: "{row["file"]}" has two labels.', "Keep one."
            )
    if not labels:
        raise TrtforgeError(f"{file} has no rows.", "Fill it in, or set `labels: none`.")
    return labels
