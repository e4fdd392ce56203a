"""Where validation keeps an engine that it repaired, or rebuilt around a fault of TensorRT's."""

from pathlib import Path

from trtforge.runtime.manifest import Manifest

REBUILT = "rebuilt"
REPAIRED_GRAPH = "repaired_graph"
"""Beside that, where no GPU ran a repaired engine: the graph that was emulated."""


def mark_as_unused(rebuilt: Path) -> None:
    """Later stages depend on this folder, so it exists even where nothing was rebuilt."""
    rebuilt.mkdir()
    (rebuilt / "idle").write_text("This cell's engine is the one that the build stage made.\n")


def shipped_engine(built: Path, rebuilt: Path) -> Path:
    """The folder of the engine that a cell's verdict is about."""
    return rebuilt if (rebuilt / Manifest.FILE).exists() else built
