"""Running a graph in ONNX Runtime on the CPU."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from onnx import ModelProto

from trtforge.compiler.graph import files
from trtforge.compiler.graph.parts import part_graph
from trtforge.compiler.graph.walk import declared_inputs
from trtforge.core.batching import Interface, Part
from trtforge.core.errors import GraphError, RunError, explained
from trtforge.core.tensors import Arrays
from trtforge.runtime.backends.base import Graph
from trtforge.runtime.backends.onnxruntime import FileSession
from trtforge.runtime.drivers import make_driver
from trtforge.runtime.program import Program


class Session:
    """A callable from named inputs to named outputs, for a graph in memory."""

    def __init__(
        self, model: ModelProto, libraries: Sequence[str] = (), optimize: bool = False
    ) -> None:
        way_out = (
            "It is the reference for every engine. Correct the export; for a custom operator, "
            "name its ONNX Runtime library under `onnxruntime_ops`."
        )
        # The weights stay mapped after their file is removed.
        with (
            tempfile.TemporaryDirectory() as scratch,
            explained("ONNX Runtime cannot load the model.", way_out, GraphError),
        ):
            file = files.save(model, Path(scratch))
            self._session = FileSession(file, libraries, optimize=optimize)
        self._inputs = {name: port.dtype for name, port in declared_inputs(model).items()}
        self.outputs = [output.name for output in model.graph.output]

    def __call__(self, feed: Arrays) -> Arrays:
        typed = {name: np.asarray(feed[name], dtype, "C") for name, dtype in self._inputs.items()}
        shapes = ", ".join(f"{name} {list(array.shape)}" for name, array in typed.items())
        way_out = "Check that the data, and `shapes` in params.yaml, suit the model."
        with explained(f"the model does not run on {shapes}.", way_out, RunError):
            return self._session(typed)


@dataclass
class SessionBackend:
    """The backend that runs each part of a graph in memory in an ONNX Runtime session."""

    model: ModelProto
    libraries: Sequence[str] = ()
    optimize: bool = False

    def load(self, number: int, part: Part | None) -> Graph:
        """Open a session for one part, or for the whole graph if `part` is None."""
        piece = part_graph(self.model, part)
        session = Session(piece, self.libraries, self.optimize)
        return Graph(list(declared_inputs(piece)), lambda feed, _: session(feed))


def host_program(
    model: ModelProto, interface: Interface, libraries: Sequence[str] = (), optimize: bool = False
) -> Program:
    """Return an fp32 model under its driver, in ONNX Runtime."""
    unsplit = make_driver(interface.driver).unsplit(interface)
    return Program(unsplit, SessionBackend(model, libraries, optimize))
