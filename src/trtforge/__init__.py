"""trtforge: a build system for TensorRT engines."""

from typing import TYPE_CHECKING, Any

from trtforge.errors import TrtforgeError

if TYPE_CHECKING:
    from trtforge.engine.engine import Engine

__all__ = ["Engine", "TrtforgeError"]


def __getattr__(name: str) -> Any:
    # Every stage imports this package, and most never touch CUDA.
    if name == "Engine":
        from trtforge.engine.engine import Engine

        return Engine
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
