"""Exporting a model of transformers that gives a depth map or an image.

Its processor's steps before and after the model are imitated, and checked on trial images.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import product
from types import SimpleNamespace
from typing import Any, get_args
from unittest.mock import patch

import numpy as np
import torch
from PIL import Image

from trtforge.core.config.data import ImagePreprocess, Range
from trtforge.core.errors import TrtforgeError
from trtforge.core.records.preprocessing import Preprocessing
from trtforge.ingest.sources import hf_images
from trtforge.ingest.sources.exported import Exported, ExportInfo
from trtforge.ingest.sources.hf_heads import OWN_CODE
from trtforge.ingest.sources.images import SIDES, export_image_model
from trtforge.ingest.sources.settings import ExportSettings
from trtforge.ingest.trial_images import MEAN_GAP, grainy_images
from trtforge.tasks import task_class
from trtforge.tasks.modalities.images import Frame
from trtforge.tasks.modalities.sampling import Interpolation, positions, resampled
from trtforge.tasks.modalities.tiles import in_multiples

ANY_SIDE = Range(min=1, opt=1, max=2**16)


def export(
    module: Any,
    load: Callable[[str], Any],
    outputs: Sequence[str],
    settings: ExportSettings,
    info: ExportInfo,
) -> Exported:
    """With dynamic sides, unless the processor gives every image one size."""
    processor, config = load("AutoImageProcessor"), module.wrapped.config
    mode = "L" if getattr(config, "num_channels", 3) == 1 else "RGB"
    shape = hf_images.pixels_of(processor, Image.new(mode, hf_images.USUAL), False).shape
    info.preprocess, sizing = _imitation(processor, info, mode, shape[1:])
    info.metadata |= sizing
    if hasattr(processor, "post_process_depth_estimation"):
        info.metadata["interpolation"] = _interpolation(processor)
    if kind := getattr(config, "depth_estimation_type", None):
        info.metadata["is_metric"] = kind == "metric"
    names, exported = ["pixel_values", *outputs], None
    if not sizing.get("stretches"):
        info.default_ranges = _ranges(info, shape[1:])
        shape = (shape[0], *(info.default_ranges[side].opt for side in SIDES.values()))
    with patch.dict(vars(sys.modules[type(module.wrapped).__module__]), int=_SymbolicInt()):
        if info.default_ranges and not settings.shapes:
            exported = hf_images.with_dynamic_sides(module, names, shape, settings, info)
        return exported or export_image_model(module, names, shape, settings, info)


class _SymbolicInt:
    """Stands for `int` in a model's code. Depth Anything calls that on a size, and so fixes it."""

    def __call__(self, value: Any) -> Any:
        return value if isinstance(value, torch.SymInt) else int(value)

    def __instancecheck__(self, value: Any) -> bool:
        return isinstance(value, int)


def _ranges(info: ExportInfo, usual: Sequence[int]) -> dict[str, Range]:
    """The task's own. Where the processor has a size, they hold a third of that and twice that."""
    spans, multiple = task_class(info.task).default_sides(info.metadata), info.metadata["multiple"]
    if near := info.metadata.get("resizing", {}).get("near"):
        third = max(1, min(near) // 3 // multiple) * multiple
        spans = {
            side: Range(min=min(spans[side].min, third), opt=opt, max=max(opt, 2 * wanted))
            for side, opt, wanted in zip(SIDES.values(), usual, near[::-1], strict=True)
        }
    return {side: in_multiples(span, multiple) for side, span in spans.items()}


def _imitation(
    processor: Any, info: ExportInfo, mode: str, usual: Sequence[int]
) -> tuple[ImagePreprocess, dict[str, Any]]:
    """The preprocessing and the task's metadata under which its inputs are the processor's."""
    if (colours := hf_images.colours_of(processor, False, mode)) is None:
        raise _not_imitated(processor, "prepares an image")
    images = [image.convert(mode) for image in grainy_images(hf_images.TRIALS)]
    wanted = [hf_images.pixels_of(processor, image, False) for image in images]
    level = float(np.mean(1 / np.array(colours["std"]))) / 255

    def gives(task: Any, image: Image.Image, theirs: Any) -> bool:
        (ours,) = task.encode(image, lambda _: None)[0].arrays.values()
        return ours.shape[1:] == theirs.shape and abs(ours[0] - theirs).mean() <= MEAN_GAP * level

    for sizing, method in product(_sizings(processor), hf_images.METHODS):
        stretches = bool(sizing.get("stretches"))
        record = Preprocessing(
            kind="image",
            inputs=["pixel_values"],
            sizes=list(map(Range.only, usual)) if stretches else [ANY_SIDE] * 2,
            channels=len(mode),
            image=ImagePreprocess(resize="stretch" if stretches else None, **method, **colours),
            metadata=sizing,
        )
        task = task_class(info.task)(record)
        if record.image and all(map(gives, [task] * len(images), images, wanted)):
            return record.image, sizing
    raise _not_imitated(processor, "prepares an image")


def _sizings(processor: Any) -> Iterator[dict[str, Any]]:
    """The fields of `DenseMetadata` that the processor's numbers could stand for."""
    yield {"stretches": True}
    size = dict(getattr(processor, "size", None) or {})
    stated = (getattr(processor, key, None) or 0 for key in ("ensure_multiple_of", "size_divisor"))
    for multiple in dict.fromkeys([*(int(each) for each in stated if each >= 1), 1]):
        if size.get("width") and size.get("height"):
            yield {"multiple": multiple, "resizing": {"near": (size["width"], size["height"])}}
        yield {"multiple": multiple, "resizing": {}}
        yield from ({"multiple": multiple, "always_pads": always} for always in (False, True))


def _interpolation(processor: Any) -> Interpolation:
    """How the processor resizes a depth map to its image, if that is all that it does."""
    depths = np.random.default_rng(0).uniform(1, 2, (9, 12)).astype(np.float32)
    result = SimpleNamespace(predicted_depth=torch.tensor(depths)[None], field_of_view=None)
    frame = Frame((29, 20), (12, 9), (12, 9), (0, 0))
    places = positions(frame, 0, 12), positions(frame, 1, 9)
    with suppress(AttributeError, TypeError, ValueError):  # It wants more than a depth map.
        (found,) = processor.post_process_depth_estimation(result, [frame.image[::-1]])
        for method in get_args(Interpolation):
            if np.allclose(resampled(depths, *places, method), found["predicted_depth"], 1e-4):
                return method
    raise _not_imitated(processor, "makes depths of the model's output")


def _not_imitated(processor: Any, what: str) -> TrtforgeError:
    return TrtforgeError(
        f"trtforge cannot imitate how {type(processor).__name__} {what}.",
        f"{OWN_CODE} Do those steps inside the module, and set `task`.",
    )
