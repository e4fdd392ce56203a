"""A folder of images, labelled by its subfolders or by a CSV file."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from PIL import Image

from trtforge.core.config.data import IMAGENET, ImagePreprocess
from trtforge.core.errors import TrtforgeError
from trtforge.core.records.preprocessing import Preprocessing
from trtforge.core.samples import Sample
from trtforge.core.tensors import is_float
from trtforge.ingest.datasets.axes import range_of, size_of
from trtforge.ingest.datasets.folder_labels import TABLES, folder_labels
from trtforge.ingest.datasets.labels import as_written, read_labels
from trtforge.ingest.datasets.reader import Context, Reader, Sizes
from trtforge.ingest.sources.exported import PROCESSOR
from trtforge.tasks.modalities.image_files import SUFFIXES, open_image
from trtforge.tasks.modalities.images import ImageEncoder
from trtforge.tasks.readers.folders import files_in, printable

LabelledImage = tuple[Image.Image, str, Any, Any]
"""With its name, its class, and its label as written."""
NORMALISATION = {"scale", "mean", "std"}


def read_folder(folder: Path, context: Context, labelled: bool) -> Reader:
    """Every image under a folder, but for those that lack a label which the others have."""
    names = files_in(folder, SUFFIXES, "images", context.note, TABLES)
    labels = folder_labels(folder, names, context) if labelled else {}
    if labels and len(labels) < len(names):
        context.note(f"Skipped {len(names) - len(labels)} images that have no label.")
        names = [name for name in names if name in labels]
    labelling = read_labels(labels.values(), context)

    def read_image(index: int) -> LabelledImage:
        file, label = folder / names[index], labels.get(names[index], "")
        image = open_image(file, lambda text: context.tally(text, file))
        return image, printable(names[index]), labelling.values.get(label), as_written(label)

    reader = image_reader(len(names), read_image, context)
    reader.classes, reader.raw = labelling.classes, lambda index: folder / names[index]
    reader.notes += labelling.notes
    return reader


def image_reader(
    count: int, read_image: Callable[[int], LabelledImage], context: Context
) -> Reader:
    """Images through the model's own preprocessing."""
    preprocessing = image_preprocessing(context)
    guess_preprocess(preprocessing, context, resize="crop")
    encoder, name = ImageEncoder(preprocessing, context.export / PROCESSOR), preprocessing.inputs[0]

    def read(index: int, sizes: Sizes) -> Sample:
        height, width = (
            size_of(name, a, context.inputs[name], sizes) for a in side_axes(preprocessing)
        )
        image, title, label, written = read_image(index)
        return Sample(encoder.arrays(image, height, width), title, label, id=title, written=written)

    def raw(index: int) -> Image.Image:
        return read_image(index)[0]

    return Reader(count, read, {name: 0}, preprocessing, raw=raw, uses_threads=True)


def image_preprocessing(context: Context) -> Preprocessing:
    """What the model's input, its source and the user say of its images."""
    name, port = next(iter(context.inputs.items()))
    dims, info = port.dims or (), context.info
    first, last = (len(dims) == 4 and dims[axis] in (1, 3) for axis in (1, 3))
    if len(context.inputs) > 1 or not (first or last):
        takes = ", ".join(f'"{name}" {port}' for name, port in context.inputs.items())
        raise TrtforgeError(
            f"the data is images, but the model takes {takes}.",
            "Images need one NCHW or NHWC input with 1 or 3 channels. Give arrays in an .npz "
            "file, or a `module:function` loader.",
        )
    preprocessing = Preprocessing(kind="image", inputs=[name], channels_last=not first)
    preprocessing.channels = size_of(name, 1 if first else 3, port, {})
    preprocessing.sizes = [range_of(name, axis, context) for axis in side_axes(preprocessing)]
    preprocessing.image = _with_the_sources_keys(context)
    if not context.settings.preprocess:
        preprocessing.crop_rounds_down, preprocessing.edges = info.crop_rounds_down, info.edges
        preprocessing.stride = info.stride
    preprocessing.text = info.text  # A model that writes about an image has a tokenizer too.
    if preprocessing.image is None and info.processor != "image":
        is_raw = not is_float(context.inputs[name].dtype)
        preprocessing.image = ImagePreprocess(scale=1) if is_raw else ImagePreprocess()
    return preprocessing


def _with_the_sources_keys(context: Context) -> ImagePreprocess | None:
    """The user's `preprocess`, with the source's own colours and filter unless it sets those."""
    given, own = context.settings.preprocess, context.info.preprocess
    written = set(context.settings.preprocess_keys)
    if given and not own and context.info.processor == "image" and not written & NORMALISATION:
        raise TrtforgeError(
            "`preprocess` replaces the model's image processor, and has no `mean` or `std`.",
            "Copy them from the model's preprocessor_config.json, or remove `preprocess`.",
        )
    if not (given and own):
        return given or own
    groups = (NORMALISATION, {"channels"}, {"interpolation", "antialias"})
    kept = {key: getattr(own, key) for keys in groups if not written & keys for key in keys}
    return given.model_copy(update=kept)


def guess_preprocess(preprocessing: Preprocessing, context: Context, **guess: Any) -> None:
    """Fill in what is left open. Unless `guess` has a mean, colours are scaled as for ImageNet."""
    info, is_raw = context.info, not is_float(context.inputs[preprocessing.inputs[0]].dtype)
    if preprocessing.image is None:
        return
    if context.settings.preprocess or info.preprocess or is_raw:
        preprocessing.image = preprocessing.image.model_copy(
            update={"resize": preprocessing.image.resize or guess["resize"]}
        )
        return
    context.guessed_normalisation = True
    usual = IMAGENET if preprocessing.channels == 3 else ImagePreprocess()
    suits_channels = len(guess.get("mean", [0])) in (1, preprocessing.channels)
    preprocessing.image = image = usual.model_copy(
        update=guess if suits_channels else {"resize": guess["resize"]}
    )
    fitted = (
        ""
        if preprocessing.image.resize in ("crop", None)
        else f" Images were fitted by `{preprocessing.image.resize}`."
    )
    context.note(
        "No `preprocess` is given, so pixels were scaled to "
        + ("-1..1" if image.mean == image.std == [0.5] else "0..1")
        + (" and normalised as for ImageNet." if preprocessing.image.mean == IMAGENET.mean else ".")
        + fitted
    )


def side_axes(preprocessing: Preprocessing) -> tuple[int, int]:
    """The axes of the input's height and width."""
    return (1, 2) if preprocessing.channels_last else (2, 3)
