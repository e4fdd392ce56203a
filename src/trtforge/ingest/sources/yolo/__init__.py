"""The models of Ultralytics: its checkpoints, and the ONNX files that it exports.

Its package is under the AGPL, and no dependency of trtforge. An ONNX file is read without it. A
checkpoint is exported by the user's own copy, in a child process.
"""

import re
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from trtforge.core.errors import TrtforgeError
from trtforge.ingest.sources.builtin import OnnxFile
from trtforge.ingest.sources.source import Source

TASKS = {
    "classify": "classification", "detect": "detection", "obb": "oriented-detection",
    "pose": "pose", "segment": "instance-segmentation",
}  # fmt: skip
"""trtforge's task for each of Ultralytics'."""
LIBRARY = "trtforge.ingest.libraries.in_ultralytics:Ultralytics"
# The probe asks about a file often, so it searches the end, where protobuf puts the metadata.
TASK_ENTRY = re.compile(rb"\n\x04task\x12.['\"]?(%b)" % "|".join(TASKS).encode(), re.DOTALL)
METADATA_BYTES = 2**21


class UltralyticsCheckpoint(Source):
    """A `.pt` file that Ultralytics saved, such as `best.pt`."""

    form, suffix, extra = "an Ultralytics checkpoint", ".pt", "detection"
    exporter = "trtforge.ingest.sources.yolo.checkpoint:export_checkpoint"
    library = LIBRARY
    warm_imports = ("torch",)

    @classmethod
    def recognises(cls, name: str) -> bool:
        """Whether its pickle names a model of Ultralytics. Nothing is unpickled to see that."""
        found = _pickle(name) if super().recognises(name) else b""
        return re.search(rb"ultralytics\.nn\.tasks", found) is not None

    def files(self) -> list[Path]:
        """The checkpoint, which is of no use without its library."""
        if find_spec("ultralytics") is None:
            raise TrtforgeError(
                f"{self.name} is a checkpoint of Ultralytics, which is not installed here.",
                "Run `pip install ultralytics`, whose licence is the AGPL. Or, where it is "
                f"installed, run `yolo export model={self.name} format=onnx`, and name that file.",
            )
        return super().files()

    @property
    def tasks(self) -> Sequence[str]:
        """A classifier needs none of the detectors' libraries."""
        is_classifier = b"ClassificationModel" in _pickle(self.name)
        return [task for key, task in TASKS.items() if (key == "classify") == is_classifier]


class UltralyticsExport(OnnxFile):
    """An ONNX file whose metadata is that of Ultralytics."""

    form, extra = "its ONNX export", "detection"
    exporter = "trtforge.ingest.sources.yolo.exported:export_file"
    library, times_library = LIBRARY, False

    @classmethod
    def recognises(cls, name: str) -> bool:
        """Whether its metadata names one of Ultralytics' tasks."""
        return super().recognises(name) and _task_in(name) is not None

    @property
    def tasks(self) -> Sequence[str]:
        """The one that it names."""
        return [*filter(None, [_task_in(self.name)])]

    def export_task(self, task: str | None) -> str | None:
        """A file's own NMS stays in it only for a user who wants its outputs as they are."""
        return task if task == "other" else None

    def why_no_library(self) -> str | None:
        """The file works without Ultralytics, but is then not compared with it."""
        return None if find_spec("ultralytics") else "Ultralytics is not installed."


def _pickle(name: str) -> bytes:
    with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(Path(name).expanduser()) as archive:
        names = archive.namelist()
        if not any(each.endswith("/constants.pkl") for each in names):  # That is TorchScript.
            return b"".join(archive.read(each) for each in names if each.endswith("/data.pkl"))
    return b""


def _task_in(name: str) -> str | None:
    with suppress(OSError), (file := Path(name).expanduser()).open("rb") as stream:
        stream.seek(max(0, file.stat().st_size - METADATA_BYTES))
        if found := TASK_ENTRY.search(stream.read()):
            return TASKS[found[1].decode()]
    return None
