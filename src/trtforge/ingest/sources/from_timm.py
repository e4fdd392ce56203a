"""`timm:NAME`, with its pretrained weights or a checkpoint."""

from typing import Any

import timm
from timm.data import ImageNetInfo, infer_imagenet_subset, resolve_model_data_config

from trtforge.core.config.data import ImagePreprocess
from trtforge.core.errors import explained
from trtforge.ingest.sources.exported import Exported, ExportInfo
from trtforge.ingest.sources.images import export_image_model
from trtforge.ingest.sources.settings import ExportSettings
from trtforge.ingest.sources.timm_weights import IN_A_FOLDER, ON_THE_HUB, weights_file
from trtforge.ingest.sources.torch_onnx import load_checkpoint, load_weights

RESIZES = {"center": "crop", "squash": "stretch", "border": "letterbox"}


def load_timm(settings: ExportSettings) -> Any:
    """Return the module with its weights, on the CPU and in evaluation mode."""
    name = settings.source.removeprefix("timm:")
    with explained(f'timm cannot make "{name}".', "See timm.list_pretrained() for the names."):
        if settings.checkpoint:
            return _fine_tuned(name, settings.checkpoint).eval()
        file = None if name.startswith(IN_A_FOLDER) else weights_file(name, settings.revision)
        if file and name.startswith(ON_THE_HUB):
            name, file = f"{IN_A_FOLDER}{file.parent}", None
        # A model's `custom_load` is for its first weights, and not for those on the hub.
        weights = {"file": str(file), "custom_load": False} if file else None
        return timm.create_model(name, True, pretrained_cfg_overlay=weights, exportable=True).eval()


def export_timm(settings: ExportSettings) -> Exported:
    """A timm model as ONNX, with its preprocessing and class names."""
    module = load_timm(settings)
    config = resolve_model_data_config(module)
    info = ExportInfo(
        task="classification" if module.num_classes else "embedding",
        classes=[] if settings.checkpoint else _classes(module),
        metadata={"logits": True},
        preprocess=preprocess_of(config),
    )
    names = ("image", "logits" if module.num_classes else "embedding")
    return export_image_model(module, names, config["input_size"], settings, info)


def preprocess_of(config: dict[str, Any]) -> ImagePreprocess:
    """Return what timm's transform does under a data config."""
    has_border = config["crop_mode"] == "border"
    return ImagePreprocess(
        resize=RESIZES[config["crop_mode"]],
        crop_fraction=config["crop_pct"],
        fill=[round(255 * each) for each in config["mean"]] if has_border else [0],
        interpolation=config["interpolation"],
        mean=list(config["mean"]),
        std=list(config["std"]),
    )


def _fine_tuned(name: str, checkpoint: str) -> Any:
    module, state = timm.create_model(name, exportable=True), load_checkpoint(checkpoint)
    heads = module.pretrained_cfg["classifier"]
    head = f"{heads if isinstance(heads, str) else heads[0]}.weight"
    if sizes := [len(tensor) for key, tensor in state.items() if key.endswith(head)]:
        module.reset_classifier(sizes[-1])
    load_weights(module, state, checkpoint)
    return module


def _classes(module: Any) -> list[list[str]]:
    if names := module.pretrained_cfg.get("label_names"):
        if isinstance(names, dict):
            by_number = {int(number): name for number, name in names.items()}
            names = [by_number.get(number, number) for number in range(module.num_classes)]
        return [[str(name)] for name in names]
    if not (subset := infer_imagenet_subset(module)):
        return []
    info = ImageNetInfo(subset)
    return [
        [*info.index_to_description(index).split(", "), info.index_to_label_name(index)]
        for index in range(info.num_classes())
    ]
