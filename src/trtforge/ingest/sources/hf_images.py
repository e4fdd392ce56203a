"""Exporting a model of transformers that takes an image, and imitating its processor.

An imitation lets a bundle do without transformers. It is kept only if it gives what the processor
gives on some trial images.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from trtforge.compiler.graph.walk import declared_inputs
from trtforge.core.config.data import ImagePreprocess, Range
from trtforge.core.errors import TrtforgeError, explained
from trtforge.core.records.preprocessing import Edges, Preprocessing
from trtforge.core.tensors import Array
from trtforge.ingest.sources.exported import Exported, ExportInfo
from trtforge.ingest.sources.images import SIDES, export_image_model
from trtforge.ingest.sources.settings import ExportSettings
from trtforge.ingest.trial_images import MEAN_GAP, grainy_images, unmasked_pixels
from trtforge.tasks import task_class
from trtforge.tasks.modalities.images import ImageEncoder

USUAL = (640, 480)
TRIALS = (USUAL, (333, 501), (700, 301))
METHODS: list[dict[str, Any]] = [
    *({"interpolation": name} for name in ("bilinear", "bicubic", "lanczos", "nearest")),
    {"antialias": False},
]
SMALLEST_SHARE = 4


def export(
    module: Any,
    load: Callable[[str], Any],
    outputs: Sequence[str],
    settings: ExportSettings,
    info: ExportInfo,
) -> Exported:
    """With dynamic sides where the processor keeps an image's proportions, and the task can."""
    processor, info.processor = load("AutoImageProcessor"), "image"
    has_positions = task_class(info.task).takes == "image"
    imitate(processor, has_positions, info)
    if getattr(processor, "do_reduce_labels", False):
        info.metadata["reduce_labels"] = True
    shape = pixels_of(processor, Image.new("RGB", USUAL), has_positions).shape
    if hasattr(processor, "post_process_object_detection") and "pred_boxes" in outputs:
        info.metadata["most_boxes"] = _boxes_kept(module.wrapped, processor, shape)
    names, exported = ["pixel_values", *outputs], None
    if info.edges and not settings.shapes:
        info.default_ranges = _ranges(info.edges, shape[1:])
        exported = with_dynamic_sides(module, names, shape, settings, info)
    exported = exported or export_image_model(module, names, shape, settings, info)
    exported.processor = processor
    return exported


def imitate(processor: Any, has_positions: bool, info: ExportInfo) -> None:
    """Record how a bundle does without the processor. An answer may have positions in its image."""
    preprocessing = imitation(processor, has_positions)
    if preprocessing is None:
        info.notes.append("trtforge cannot imitate this image processor, so it needs transformers.")
    elif (
        preprocessing.image
        and has_positions
        and (preprocessing.image.resize == "crop" or preprocessing.image.crop_fraction < 1)
    ):
        preprocessing.image.resize, preprocessing.image.crop_fraction = "stretch", 1
        info.notes.append("The processor crops. Answers must cover an image, so it is stretched.")
    if preprocessing and (has_positions or not preprocessing.edges):
        info.preprocess, info.crop_rounds_down, info.edges = (
            preprocessing.image,
            True,
            preprocessing.edges,
        )


def _boxes_kept(model: Any, processor: Any, shape: Sequence[int]) -> int:
    """Processors differ in how many pairs of a query and a class they keep."""
    way_out = "Save the model's own processor beside it."
    with torch.no_grad(), explained("the model does not work with its processor.", way_out):
        result = model(pixel_values=torch.zeros(1, *shape))
        return len(processor.post_process_object_detection(result, threshold=-1)[0]["scores"])


def with_dynamic_sides(
    module: Any, names: list[str], shape: Sequence[int], settings: ExportSettings, info: ExportInfo
) -> Exported | None:
    """The export, or None with a note if the model's code fixes its size."""
    try:
        exported = export_image_model(module, names, shape, settings, info)
        dims = declared_inputs(exported.model)[names[0]].dims or ()
        if not any(isinstance(dims[axis], int) for axis in SIDES):
            return exported
    except TrtforgeError:
        pass
    info.default_ranges = {}
    info.notes.append(f"The model exports only at one size, which is {shape[2]} x {shape[1]}.")
    return None


def _ranges(edges: Edges, usual: Sequence[int]) -> dict[str, Range]:
    least = max(1, min(usual) // SMALLEST_SHARE // edges.multiple) * edges.multiple
    limits = edges.height or 2 * min(usual), edges.width or 2 * min(usual)
    return {
        side: Range(min=least, opt=opt, max=most // edges.multiple * edges.multiple)
        for side, opt, most in zip(SIDES.values(), usual, limits, strict=True)
    }


def pixels_of(processor: Any, image: Image.Image, unpadded: bool) -> Array:
    """What the model sees of an image, without any padding that a mask hides from it."""
    found = processor(image, return_tensors="np")
    return (unmasked_pixels(found) if unpadded else np.asarray(found["pixel_values"]))[0]


def colours_of(processor: Any, unpadded: bool, mode: str = "RGB") -> dict[str, Any] | None:
    """The `mean`, `std` and `channels` that the processor applies, if it applies such."""
    black, white, red = (
        pixels_of(processor, Image.new(mode, USUAL, colour), unpadded)
        for colour in ("black", "white", "red")
    )
    if black.ndim != 3 or len(black) != len(mode):
        return None
    row, column = (side // 3 for side in black.shape[1:])
    low, high, tint = (each[:, row, column] for each in (black, white, red))
    if not (high > low).all():
        return None
    is_bgr = mode == "RGB" and tint[0] <= (low[0] + high[0]) / 2
    colours = {"mean": (low / (low - high)).tolist(), "std": (1 / (high - low)).tolist()}
    return colours | {"channels": "bgr" if is_bgr else "rgb"}


def imitation(processor: Any, unpadded: bool) -> Preprocessing | None:
    """Return trtforge's own way to the processor's pixels, if it has one."""
    if (colours := colours_of(processor, unpadded)) is None:
        return None
    sides = pixels_of(processor, Image.new("RGB", USUAL), unpadded).shape[1:]
    level = np.mean(1 / np.array(colours["std"])) / 255
    trials = [(image, pixels_of(processor, image, unpadded)) for image in grainy_images(TRIALS)]

    def distance(preprocessing: Preprocessing) -> float:
        ours, worst = ImageEncoder(preprocessing, Path()), 0.0
        for image, theirs in trials:
            if tuple(ours.own_sides(image.size) or sides) != theirs.shape[1:]:
                return np.inf
            (pixels,) = ours.arrays(image, *theirs.shape[1:]).values()
            worst = max(worst, float(np.abs(pixels[0] - theirs).mean() / level))
        return worst

    options = (
        Preprocessing(
            kind="image",
            inputs=["pixel_values"],
            image=ImagePreprocess(**method, **fit, **colours),
            crop_rounds_down=True,
            edges=edges,
        )
        for (fit, edges), method in product(_fits(processor, sides), METHODS)
    )
    return next(
        (preprocessing for preprocessing in options if distance(preprocessing) <= MEAN_GAP), None
    )


def _fits(processor: Any, sides: Sequence[int]) -> Iterator[tuple[dict[str, Any], Edges | None]]:
    """The ways of resizing that the processor's numbers could stand for."""
    size = {
        key: value for key, value in dict(getattr(processor, "size", None) or {}).items() if value
    }
    before_crop = size.get("shortest_edge") or size.get("height") or sides[0]
    fractions = [1.0, sides[0] / (before_crop + 0.01), getattr(processor, "crop_pct", None) or 1.0]
    for resize, fraction in product(("stretch", "crop"), dict.fromkeys(fractions)):
        if fraction <= 1:
            yield {"resize": resize, "crop_fraction": fraction}, None
    height, width = (size.get(f"max_{side}") or size.get("longest_edge") for side in SIDES.values())
    for multiple in (1, 16, 32) if height or "shortest_edge" in size else ():
        edges = Edges(
            shortest=size.get("shortest_edge"), height=height, width=width, multiple=multiple
        )
        yield {"resize": "stretch"}, edges
