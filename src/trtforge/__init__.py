"""trtforge: a build system for TensorRT engines."""

import importlib
from typing import TYPE_CHECKING, Any

from trtforge.core.errors import TrtforgeError

if TYPE_CHECKING:
    from trtforge.project.api.optimize import optimize
    from trtforge.runtime.engine import Engine
    from trtforge.serve.calls.apply import apply
    from trtforge.serve.predictor import Predictor
    from trtforge.serve.video import frames

__all__ = ["Engine", "Predictor", "TrtforgeError", "apply", "frames", "optimize"]

# Every stage imports this package, and a serving machine has only what serving needs.
_HOMES = {
    "Engine": "trtforge.runtime.engine",
    "Predictor": "trtforge.serve.predictor",
    "apply": "trtforge.serve.calls.apply",
    "frames": "trtforge.serve.video",
    "optimize": "trtforge.project.api.optimize",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(_HOMES[name]), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
