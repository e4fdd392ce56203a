"""From a model, wherever it comes from, to an ONNX graph that is checked against it."""

from pathlib import Path
from typing import TYPE_CHECKING

from trtforge.core.errors import TrtforgeError
from trtforge.core.registry import Registry

if TYPE_CHECKING:
    from trtforge.ingest.sources.source import Source

# The first that recognises a `source` value gets it.
SOURCES = Registry["type[Source]"](
    {
        "timm": "trtforge.ingest.sources.builtin:Timm",
        "hf": "trtforge.ingest.sources.builtin:HuggingFace",
        "module": "trtforge.ingest.sources.builtin:Function",
        "ultralytics": "trtforge.ingest.sources.yolo:UltralyticsCheckpoint",
        "ultralytics-onnx": "trtforge.ingest.sources.yolo:UltralyticsExport",
        "onnx": "trtforge.ingest.sources.builtin:OnnxFile",
        "pt2": "trtforge.ingest.sources.builtin:ExportedProgram",
        "torchscript": "trtforge.ingest.sources.builtin:TorchScriptFile",
        "keras": "trtforge.ingest.sources.builtin:KerasFile",
    }
)
CHECKPOINTS = {".pt", ".pth", ".ckpt", ".safetensors", ".bin"}


def find_source(name: str) -> "Source":
    """The source that a value of `source` in `params.yaml` names."""
    kinds = list(map(SOURCES.load, SOURCES))
    if kind := next((kind for kind in kinds if kind.recognises(name)), None):
        return kind(name)
    if Path(name).suffix.lower() in CHECKPOINTS:
        raise TrtforgeError(
            f"{name} holds weights, but not the code of the model.",
            "Set `source: module:function` to the function that makes it, and name this file "
            "as `checkpoint`.",
        )
    forms = ", ".join(kind.form for kind in kinds)
    raise TrtforgeError(f'the source "{name}" is of no known kind.', f"Give one of: {forms}.")
