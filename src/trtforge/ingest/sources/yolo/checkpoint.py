"""A checkpoint of Ultralytics to ONNX, by the exporter in the user's own copy."""

import shutil
import tempfile
from pathlib import Path

from trtforge.compiler.graph import files
from trtforge.core.errors import TrtforgeError, explained, listed
from trtforge.core.isolation import isolated
from trtforge.ingest.sources.exported import Exported
from trtforge.ingest.sources.from_onnx import read_info
from trtforge.ingest.sources.onnx_metadata import read_metadata
from trtforge.ingest.sources.settings import ExportSettings
from trtforge.ingest.sources.yolo import TASKS
from trtforge.ingest.sources.yolo.exported import SIDES, describe
from trtforge.ingest.sources.yolo.user_copy import open_model

PLAIN_HEADS = ("Classify", "Detect", "OBB", "Pose", "Segment", "v10Detect")
"""These give a simpler graph at a fixed batch size, which opens later. RT-DETR's would not open."""
OWN_EXPORT = "If you trust it, run `yolo export format=onnx` on it yourself, and name that file."


def export_checkpoint(settings: ExportSettings) -> Exported:
    """At the size that it was trained at, unless `shapes` gives its height and width."""
    with tempfile.TemporaryDirectory() as scratch:
        # The exporter writes beside the checkpoint, so it gets a copy.
        copy = shutil.copyfile(Path(settings.source).expanduser(), Path(scratch) / "model.pt")
        model = files.load(Path(isolated("Ultralytics", _export, copy, settings)))
    if all(span.min == span.max for span in settings.shapes.values()):
        sides = model.graph.input[0].type.tensor_type.shape.dim[2:]
        for side, size in zip(sides, read_metadata(model)["imgsz"], strict=True):
            side.dim_value = size
    describe(model, info := read_info(model))
    if info.preprocess and info.preprocess.resize == "letterbox" and not info.stride:
        height, width = info.default_sizes.values()
        info.notes.append(
            f"Every image is padded to {width} x {height}, as in Ultralytics' own exports and in "
            "its `predict(rect=False)`. Ranges under `shapes` pad it only to the stride."
        )
    return Exported(model, info)


def _export(file: Path, settings: ExportSettings) -> str:
    with explained(f"Ultralytics cannot load {settings.source} safely.", OWN_EXPORT):
        model = open_model(file)
    if model.task not in TASKS:
        raise TrtforgeError(
            f'{settings.source} has the task "{model.task}", and trtforge takes a checkpoint for '
            f"{listed(TASKS)}.",
            "Run `yolo export format=onnx` on it, name that file, and set `task` and `preprocess`.",
        )
    if unknown := settings.shapes.keys() - {*SIDES}:
        raise TrtforgeError(
            f"shapes: {settings.source} has no axis {listed(sorted(unknown))}.",
            "Name its height and its width.",
        )
    trained = model.overrides.get("imgsz", 640)
    sides = [trained] * 2 if isinstance(trained, int) else [trained[0], trained[-1]]
    stride = 1 if model.task == "classify" else int(max(model.model.stride))
    for name, span in settings.shapes.items():
        if any(size % stride for _, size in span):
            raise TrtforgeError(
                f'shapes: each size of "{name}" must be a multiple of the stride, {stride}.',
                "Correct it.",
            )
        sides[SIDES.index(name)] = span.max
    has_ranges = any(span.min < span.max for span in settings.shapes.values())
    is_plain = type(model.model.model[-1]).__name__.startswith(PLAIN_HEADS)
    with explained(f"Ultralytics cannot export {settings.source}.", "Check that it runs there."):
        options = {"imgsz": sides, "dynamic": has_ranges or not is_plain, "opset": settings.opset}
        return model.export(format="onnx", simplify=False, **options)
