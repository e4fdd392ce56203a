"""A bundle's fp32 graph in ONNX Runtime, for a caller who asks for the CPU."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from trtforge.core.batching import Input, Interface
from trtforge.core.errors import RunError, TrtforgeError, explained
from trtforge.core.tensors import Array, Arrays, cast_exactly
from trtforge.runtime.generation.generator import Generator, HostSteps
from trtforge.runtime.manifest import Manifest
from trtforge.runtime.program import Step

CPU = "cpu"
GRAPH = "model.onnx"
OPERATORS = "operators"
SILENT = 4


def graph_files(folder: Path, interface: Interface) -> list[Path]:
    """The whole model's graph or, for a loop, that of each of its parts."""
    parts = [f"part_{number}" for number in range(len(interface.parts))] if interface.loop else [""]
    return [folder / CPU / part / GRAPH for part in parts]


def open_on_cpu(folder: Path, manifest: Manifest) -> "Graph | Generator":
    """Takes what the engine takes."""
    interface, libraries = manifest.interface, sorted((folder / CPU / OPERATORS).glob("*"))
    if not (files := graph_files(folder, interface))[0].exists():
        raise TrtforgeError(
            f"{folder} holds no graph for the CPU.",
            "Only a bundle has one. Package it with this release, and leave package.cpu on.",
        )
    if not interface.loop:
        return Graph(files[0], libraries, interface.inputs, list(interface.outputs))
    parts = [Graph(file, libraries, interface.inputs) for file in files]
    steps = [Step(part.reads, part.run) for part in parts]
    return Generator(interface.loop, HostSteps(interface.loop, steps))


class Graph:
    """With no optimisations, so that it computes what the reference does."""

    def __init__(
        self,
        file: Path,
        libraries: Sequence[Path],
        ports: Mapping[str, Input],
        writes: Sequence[str] = (),
    ) -> None:
        with explained("the CPU needs ONNX Runtime.", "Run: pip install onnxruntime"):
            import onnxruntime
        options = onnxruntime.SessionOptions()
        options.log_severity_level = SILENT
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        with explained(f"ONNX Runtime cannot load {file}.", "Install a newer onnxruntime."):
            for library in libraries:
                options.register_custom_ops_library(str(library.resolve()))
            self._session = onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])
        self.reads = {each.name: each.type for each in self._session.get_inputs()}
        self._writes = writes or [each.name for each in self._session.get_outputs()]
        self._ports = ports

    def run(self, feed: Arrays, poison: int | None = None) -> Arrays:
        """One whole batch."""
        wide = {name: self._as_exported(feed[name], name) for name in self.reads}
        with explained("the model failed on the CPU.", "Check the inputs.", RunError):
            return dict(zip(self._writes, self._session.run(self._writes, wide), strict=True))

    def _as_exported(self, array: Array, name: str) -> Array:
        """An engine may take narrower inputs than the graph that it was made from."""
        if port := self._ports.get(name):
            array = port.as_exported(cast_exactly(array, np.dtype(port.dtype), name))
        kind = self.reads[name].removeprefix("tensor(").removesuffix(")")
        return np.asarray(array, np.float32 if kind == "float" else kind, "C")
