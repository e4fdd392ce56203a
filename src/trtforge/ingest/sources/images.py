"""Exporting a module that takes one NCHW image."""

from collections.abc import Sequence
from typing import Any

import torch

from trtforge.ingest.sources.exported import Exported, ExportInfo
from trtforge.ingest.sources.settings import ExportSettings
from trtforge.ingest.sources.torch_onnx import EXPORT_BATCH, Tensors, export_checked
from trtforge.ingest.sources.torch_sizes import naming_sizes_that_run

SIDES = {2: "height", 3: "width"}


def export_image_model(
    module: Any,
    names: Sequence[str],
    shape: Sequence[int],
    settings: ExportSettings,
    info: ExportInfo,
) -> Exported:
    """`names` are the input's and then the outputs'. `shape` is channels, height and width.

    A side is dynamic if `shapes` or the model's processor gives it a range.
    """
    shapes = info.default_ranges | settings.shapes
    ranges = {axis: shapes[side] for axis, side in SIDES.items() if side in shapes}

    def make_feed(batch: int, at: str) -> Tensors:
        sizes = [
            getattr(ranges[a], at) if a in ranges else n for a, n in enumerate([batch, *shape])
        ]
        return {names[0]: torch.randn(sizes)}

    axes = {names[0]: {0: "batch", **{axis: SIDES[axis] for axis in ranges}}}
    own = dict(zip(SIDES.values(), shape[1:], strict=True))
    with naming_sizes_that_run(module, make_feed(EXPORT_BATCH, "opt"), axes, settings, own):
        model, info.framework_error = export_checked(
            module, make_feed, axes, settings.opset, names[1:], bool(settings.shapes)
        )
    return Exported(model, info)
