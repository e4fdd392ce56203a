"""Exporting ViTPose, whose processor needs a person's box beside each image."""

from collections.abc import Callable, Sequence
from typing import Any

from trtforge.core.config.data import ImagePreprocess
from trtforge.core.errors import TrtforgeError
from trtforge.ingest.sources.exported import Exported, ExportInfo
from trtforge.ingest.sources.hf_heads import OWN_CODE
from trtforge.ingest.sources.images import export_image_model
from trtforge.ingest.sources.settings import ExportSettings


def export(
    module: Any,
    load: Callable[[str], Any],
    outputs: Sequence[str],
    settings: ExportSettings,
    info: ExportInfo,
) -> Exported:
    """The box is always the whole image, so an item is a picture of one person."""
    if getattr(module.wrapped.config.backbone_config, "num_experts", 1) > 1:
        raise TrtforgeError(
            "this ViTPose has an expert for each data set, and takes a `dataset_index` beside the "
            "image.",
            f"Use one that has no experts, or else fix the index. {OWN_CODE} Its task is `other`.",
        )
    processor = load("AutoImageProcessor")
    info.preprocess = ImagePreprocess(resize="stretch")
    info.preprocess.scale = processor.rescale_factor if processor.do_rescale else 1
    if processor.do_normalize:
        info.preprocess.mean, info.preprocess.std = [*processor.image_mean], [*processor.image_std]
    info.classes = [["person"]]
    info.notes.append("The model finds no people. Each image must show one, cut to their box.")
    shape = (3, processor.size["height"], processor.size["width"])
    return export_image_model(module, ["pixel_values", *outputs], shape, settings, info)
