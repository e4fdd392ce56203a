"""A model for Triton's Python backend, which runs the bundle beside it."""

from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as triton

import trtforge


class TritonPythonModel:
    def initialize(self, _: dict[str, str]) -> None:
        """Load the bundle."""
        self.engine = trtforge.Engine.load(Path(__file__).with_name("bundle"))

    def execute(self, requests: list[Any]) -> list[Any]:
        """A response for each request."""
        return [self._answer(request) for request in requests]

    def finalize(self) -> None:
        """Free the GPU's memory."""
        self.engine.close()

    def _answer(self, request: Any) -> Any:
        try:
            outputs = self.engine.run({each.name(): each.as_numpy() for each in request.inputs()})
        except trtforge.TrtforgeError as error:
            return triton.InferenceResponse([], error=triton.TritonError(str(error)))
        tensors = [triton.Tensor(name, np.ascontiguousarray(a)) for name, a in outputs.items()]
        return triton.InferenceResponse(tensors)
