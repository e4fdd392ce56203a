"""Opening a model in the user's own copy of Ultralytics."""

import os
from pathlib import Path
from typing import Any

# Without these it would look up hosts, install packages, and unpickle any code in a checkpoint.
ENVIRONMENT = {
    "YOLO_OFFLINE": "1",
    "YOLO_AUTOINSTALL": "false",
    "ULTRALYTICS_SAFE_LOAD": "1",
    "YOLO_VERBOSE": "false",
}


def open_model(file: Path, task: str | None = None, is_detr: bool = False) -> Any:
    """Return its `YOLO`, or its `RTDETR`. Call this only in a process of trtforge's own."""
    os.environ |= ENVIRONMENT
    import ultralytics

    return ultralytics.RTDETR(str(file)) if is_detr else ultralytics.YOLO(str(file), task)
