"""A folder of images, labelled by its subfolders or by a CSV file."""

import os
import unicodedata
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from PIL import Image

from trtforge.config.data import ImagePreprocess
from trtforge.datasets.axes import size_of
from trtforge.datasets.labels import LABEL_HEADINGS, number_labels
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
IMAGENET = ImagePreprocess(mean=[0.485, 0.456, 0.406], std=[0.229, 0.224, 0.225])

Picture = tuple[Image.Image, str, int | None]


def read_folder(folder: Path, context: Context, labelled: bool) -> Reader:
    names, skipped = [], Counter[str]()
    for file in files_under(folder):
        if file.suffix.lower() in SUFFIXES:
            names.append(file.relative_to(folder).as_posix())
            check_count(len(names), folder)
        elif file.name.lower() != "labels.csv":
            skipped[file.suffix.lower() or file.name] += 1
    if not names:
        raise TrtforgeError(
            f"{folder} holds no images.", f"They end in {' '.join(sorted(SUFFIXES))}."
        )
    notes = (
        [f"Skipped {skipped.total()} files that are not images: {listed(skipped)}."]
        if skipped
        else []
    )
    labels = _labels(folder, names, context.settings.labels) if labelled else {}
    if labels and len(labels) < len(names):
        notes.append(f"Skipped {len(names) - len(labels)} images that have no label.")
        names = [name for name in names if name in labels]
    labelling = number_labels(labels.values(), context.classes)

    def picture(index: int) -> Picture:
        name = names[index]
        return open_image(folder / name), name, labelling.numbers[labels[name]] if labels else None

    reader = image_reader(len(names), picture, context)
    reader.classes = labelling.classes
    reader.notes += notes + labelling.notes
    return reader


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


def _labels(folder: Path, names: list[str], table: str | None) -> dict[str, str]:
    beside = [file for file in folder.iterdir() if file.name.lower() == "labels.csv"]
    if table or beside:
        return _from_table(existing_file(table or beside[0], "the labels"), folder, names)
    labels = {name: name.split("/")[0] for name in names if "/" in name}
    # One subfolder is a wrapper, not a class.
    return labels if len(set(labels.values())) > 1 else {}


def _from_table(file: Path, folder: Path, names: list[str]) -> dict[str, str]:
    exact = {unicodedata.normalize("NFC", name): name for name in names}
    loose: dict[str, list[str]] = {}
    for key, name in exact.items():
        for short in {key.casefold(), Path(key).name.casefold(), Path(key).stem.casefold()}:
            loose.setdefault(short, []).append(name)
    labels: dict[str, str] = {}
    for line, row in read_rows(file, COLUMNS):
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
