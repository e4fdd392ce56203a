"""Running a graph in ONNX Runtime on the CPU."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnxruntime
from onnx import ModelProto

from trtforge.compiler.graph import files
from trtforge.compiler.graph.walk import declared_inputs
from trtforge.core.errors import GraphError, RunError, explained
from trtforge.core.tensors import Arrays

SILENT = 4


class Session:
    """A callable from named inputs to named outputs.

    Graph optimisations are off unless asked for: they swap quantised nodes for integer kernels
    that compute something else.
    """

    def __init__(
        self, model: ModelProto, libraries: Sequence[str] = (), optimize: bool = False
    ) -> None:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = SILENT
        options.add_session_config_entry("session.intra_op.allow_spinning", str(int(optimize)))
        if not optimize:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        way_out = (
            "It is the reference for every engine. Correct the export; for a custom operator, "
            "name its ONNX Runtime library under `onnxruntime_ops`."
        )
        # The weights stay mapped after their file is removed.
        with (
            tempfile.TemporaryDirectory() as scratch,
            explained("ONNX Runtime cannot load the model.", way_out, GraphError),
        ):
            for library in libraries:
                options.register_custom_ops_library(str(Path(library).resolve()))
            self._session = onnxruntime.InferenceSession(
                files.save(model, Path(scratch)), options, providers=["CPUExecutionProvider"]
            )
        self._inputs = {name: port.dtype for name, port in declared_inputs(model).items()}
        self.outputs = [output.name for output in model.graph.output]

    def __call__(self, feed: Arrays) -> Arrays:
        typed = {name: np.asarray(feed[name], dtype, "C") for name, dtype in self._inputs.items()}
        shapes = ", ".join(f"{name} {list(array.shape)}" for name, array in typed.items())
        way_out = "Check that the data, and `shapes` in params.yaml, suit the model."
        with explained(f"the model does not run on {shapes}.", way_out, RunError):
            return dict(zip(self.outputs, self._session.run(self.outputs, typed), strict=True))
