"""Graphs in ONNX Runtime on the CPU. This is the only place that opens it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from trtforge.core.batching import Interface, Part
from trtforge.core.errors import RunError, TrtforgeError, explained
from trtforge.core.tensors import Array, Arrays, cast_exactly
from trtforge.runtime.backends.base import Graph
from trtforge.runtime.drivers import make_driver
from trtforge.runtime.manifest import Manifest
from trtforge.runtime.program import Program

CPU = "cpu"
GRAPH = "model.onnx"
OPERATORS = "operators"
SILENT = 4


class FileSession:
    """A callable from named inputs to named outputs, for a graph in a file.

    Graph optimisations are off unless asked for: they swap quantised nodes for integer kernels
    that compute something else.
    """

    def __init__(
        self, file: Path, libraries: Iterable[str | Path], threads: int = 0, optimize: bool = False
    ) -> None:
        """`libraries` hold custom operators. With 0 `threads`, it has one for each core."""
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = SILENT, threads
        options.add_session_config_entry("session.intra_op.allow_spinning", str(int(optimize)))
        if not optimize:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        for library in libraries:
            options.register_custom_ops_library(str(Path(library).resolve()))
        self._session = onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])
        self.inputs = {each.name: each.type for each in self._session.get_inputs()}
        """The type of each, as ONNX Runtime names it."""
        self.outputs = [each.name for each in self._session.get_outputs()]

    def __call__(self, feed: Arrays) -> Arrays:
        found = self._session.run(self.outputs, {name: feed[name] for name in self.inputs})
        return dict(zip(self.outputs, found, strict=True))


def load_session(file: Path, libraries: Sequence[Path], threads: int = 0) -> FileSession:
    """Open one of a bundle's graphs, with errors for the person who serves it."""
    with explained("this model needs ONNX Runtime here.", "Run: pip install onnxruntime"):
        import onnxruntime  # noqa: F401
    with explained(f"ONNX Runtime cannot load {file}.", "Install a newer onnxruntime."):
        return FileSession(file, libraries, threads)


def cpu_graph_file(folder: Path, number: int, part: Part | None) -> Path:
    """Where a bundle keeps one of its graphs for the CPU."""
    return folder / CPU / (f"part_{number}" if part else "") / GRAPH


@dataclass
class CpuBackend:
    """A bundle's fp32 graphs, which take what its engines take."""

    folder: Path
    interface: Interface

    def load(self, number: int, part: Part | None) -> Graph:
        """As `Backend` says."""
        if not (file := cpu_graph_file(self.folder, number, part)).exists():
            raise TrtforgeError(
                f"{self.folder} holds no graph for the CPU.",
                "Only a bundle has one. Package it with this release, and leave package.cpu on.",
            )
        session = load_session(file, sorted((self.folder / CPU / OPERATORS).glob("*")))
        session.outputs = session.outputs if part else list(self.interface.outputs)

        def run(feed: Arrays, _: int | None) -> Arrays:
            wide = {n: self._as_exported(feed[n], n, kind) for n, kind in session.inputs.items()}
            with explained("the model failed on the CPU.", "Check the inputs.", RunError):
                return session(wide)

        return Graph(session.inputs, run)

    def _as_exported(self, array: Array, name: str, onnx_type: str) -> Array:
        """An engine may take narrower inputs than the graph that it was made from."""
        if port := self.interface.inputs.get(name):
            array = port.as_exported(cast_exactly(array, np.dtype(port.dtype), name))
        kind = onnx_type.removeprefix("tensor(").removesuffix(")")
        return np.asarray(array, np.float32 if kind == "float" else kind, "C")


def open_on_cpu(folder: Path, manifest: Manifest) -> Program:
    """A bundle's model in fp32, for a caller who asks for the CPU."""
    interface = make_driver(manifest.interface.driver).unsplit(manifest.interface)
    return Program(interface, CpuBackend(folder, interface))
