"""The sides at which a model takes an image and gives an output for all of it."""

import functools
from collections.abc import Sequence
from contextlib import suppress
from fractions import Fraction

import numpy as np

from trtforge.compiler.graph.blockers import axis_keys
from trtforge.core.config.data import Range
from trtforge.core.errors import GraphError, RunError, TrtforgeError
from trtforge.core.records.preprocessing import Preprocessing
from trtforge.core.samples import Sample
from trtforge.core.tensors import Arrays, Shape
from trtforge.ingest.datasets.images import side_axes
from trtforge.ingest.datasets.reader import Context
from trtforge.tasks.modalities.tiles import in_multiples

MULTIPLES = (1, 2, 3, 4, 7, 8, 14, 16, 28, 32, 56, 64, 128, 256)
TRIED_SIDE = 128
IMAGE_CHANNELS = (1, 3, 4)
Factors = dict[str, tuple[Fraction, Fraction]]
"""For each output that is an image, its height and width over the input's."""


def fit_sides(preprocessing: Preprocessing, context: Context) -> None:
    """Find the multiple that an image must be padded to, and make the default ranges fit it."""
    _refuse_fixed_sides_that_misalign(preprocessing, context)
    if not preprocessing.varies:
        return
    name, spans = preprocessing.inputs[0], preprocessing.sizes
    factors = functools.cache(functools.partial(_factors, preprocessing, context))

    def tried(*sides: int) -> Factors:
        pairs = zip(sides, spans, strict=True)
        return factors(*(side if span.min < span.max else span.opt for side, span in pairs))

    def suits(multiple: int) -> bool:
        side = max(2, TRIED_SIDE // multiple) * multiple
        first = tried(side, side + multiple)
        return bool(first) and bool(first.items() & tried(side + multiple, side).items())

    is_stated = "multiple" in preprocessing.metadata
    multiple = preprocessing.metadata.get("multiple") or next(filter(suits, MULTIPLES), None)
    if multiple is None:
        raise TrtforgeError(
            "at no multiple of sides does the model give an image whose size follows the input's.",
            "Check `task`, or give the one size that the model takes, such as "
            "`shapes: {height: 256, width: 256}`.",
        )
    preprocessing.metadata["multiple"] = multiple
    keys = axis_keys(context.inputs)
    asked = {axis: key for key in context.settings.shapes for _, axis in keys.get(key, ())}
    is_resized = bool(preprocessing.image and preprocessing.image.resize)
    for at, axis in enumerate(side_axes(preprocessing)):
        if (span := spans[at]).min == span.max:
            continue
        fitted = in_multiples(span, multiple)
        if axis in asked and fitted != span:
            raise TrtforgeError(
                f"shapes: the model needs sides that are multiples of {multiple}, and "
                f'"{asked[axis]}" has {span.min}, {span.opt} and {span.max}.',
                f"Use {fitted.min}, {fitted.opt} and {fitted.max}.",
            )
        while not (axis in asked or is_stated or fitted.min == fitted.opt):
            sides = [in_multiples(each, multiple).opt for each in spans]
            if tried(*sides[:at], fitted.min, *sides[at + 1 :]):
                break
            fitted = fitted.model_copy(update={"min": min(2 * fitted.min, fitted.opt)})
        is_pinned = is_resized and axis not in asked
        spans[at] = context.ranges[name, axis] = Range.only(fitted.opt) if is_pinned else fitted


def _refuse_fixed_sides_that_misalign(preprocessing: Preprocessing, context: Context) -> None:
    """Past its last whole patch a model may drop pixels, and its output then covers less."""
    multiple, spans = preprocessing.metadata.get("multiple", 1), preprocessing.sizes
    fixed = [span.min for span in spans if span.min == span.max and span.min % multiple]
    if not fixed or (preprocessing.image and preprocessing.image.resize):
        return
    fitted = [in_multiples(span, multiple).opt for span in spans]
    given = [span.min if span.min == span.max else n for span, n in zip(spans, fitted, strict=True)]
    factors = (each for pair in _factors(preprocessing, context, *given).values() for each in pair)
    if any(1 not in (each.numerator, each.denominator) for each in factors):
        raise TrtforgeError(
            f"shapes: the model needs sides that are multiples of {multiple}, and {fixed[0]} is "
            "not one.",
            f"Use a height of {fitted[0]} and a width of {fitted[1]}.",
        )


def refuse_cropped_images(context: Context, preprocessing: Preprocessing, sample: Sample) -> None:
    """Stop a model with no task that makes images, unless its user or source asks for a crop."""
    given = context.settings.preprocess or context.info.preprocess
    if not preprocessing.image or (given and given.resize):
        return
    shape, outputs = sample.arrays[preprocessing.inputs[0]].shape, {}
    with suppress(GraphError):  # A later stage says why the model does not run.
        outputs = context.run(sample.arrays)
    sides = [shape[axis] for axis in side_axes(preprocessing)]
    for name, (down, across) in _factors_of(outputs, sides).items():
        if down == across >= 1:
            raise TrtforgeError(
                f'output "{name}" is an image, and with no task for that, every input would be '
                f"cropped to {sides[1]} x {sides[0]}.",
                "Set `task` to image-to-image, depth or segmentation. To get the model's own "
                "outputs for a cropped image, set `preprocess: {resize: crop}`.",
            )


def _factors(preprocessing: Preprocessing, context: Context, height: int, width: int) -> Factors:
    """None are found if the model does not run at this size."""
    shape = [1, preprocessing.channels, height, width]
    pixels = np.full(shape, 0.5, np.float32)
    feed = pixels.transpose(0, 2, 3, 1) if preprocessing.channels_last else pixels
    with suppress(RunError):
        return _factors_of(context.run({preprocessing.inputs[0]: feed}), (height, width))
    return {}


def _factors_of(outputs: Arrays, sides: Sequence[int]) -> Factors:
    images = {name: own for name, array in outputs.items() if (own := _image_sides(array.shape))}
    return {
        name: (Fraction(height, sides[0]), Fraction(width, sides[1]))
        for name, (height, width) in images.items()
    }


def _image_sides(shape: Shape) -> Shape:
    if len(shape) == 3 or (len(shape) == 4 and shape[1] in IMAGE_CHANNELS):
        return shape[-2:]
    return shape[1:3] if len(shape) == 4 and shape[3] in IMAGE_CHANNELS else ()
