"""A model for Triton's Python backend, which runs the bundle beside it on tensors."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as triton

import trtforge


class TritonPythonModel:
    """Answers requests of tensors. Triton finds it by this name."""

    def initialize(self, arguments: dict[str, str]) -> None:
        """Load the bundle on the instance's GPU, or on the CPU if the instance is of that kind."""
        on_cpu = arguments["model_instance_kind"] == "CPU"
        device = "cpu" if on_cpu else arguments["model_instance_device_id"]
        self.engine = trtforge.Engine.load(Path(__file__).with_name("bundle"), device=device)
        config = json.loads(arguments["model_config"])
        self.joins = config["max_batch_size"] > 0
        self.types = {
            port["name"]: triton.triton_string_to_numpy(port["data_type"])
            for port in config["output"]
        }

    def execute(self, requests: list[Any]) -> list[Any]:
        """A response for each request. Those whose samples have one shape run as one batch."""
        feeds = [{each.name(): each.as_numpy() for each in r.inputs()} for r in requests]
        alike, responses = defaultdict(list), dict[int, Any]()
        for number, feed in enumerate(feeds):
            shapes = frozenset((name, array.shape[1:]) for name, array in feed.items())
            alike[shapes if self.joins else number].append(number)
        for numbers in alike.values():
            responses.update(zip(numbers, self._answer([feeds[n] for n in numbers]), strict=True))
        return [responses[number] for number in range(len(requests))]

    def finalize(self) -> None:
        """Free the GPU's memory."""
        self.engine.close()

    def _answer(self, feeds: list[dict[str, Any]]) -> list[Any]:
        try:
            if len(feeds) == 1:
                return [self._response(self.engine.run(feeds[0]))]
            outputs = self.engine.run({n: np.concatenate([f[n] for f in feeds]) for n in feeds[0]})
        except trtforge.TrtforgeError as error:
            if len(feeds) > 1:  # Only the request that is at fault fails.
                return [self._answer([feed])[0] for feed in feeds]
            return [triton.InferenceResponse([], error=triton.TritonError(str(error)))]
        ends = np.cumsum([len(next(iter(feed.values()))) for feed in feeds])
        return [
            self._response({name: array[start:end] for name, array in outputs.items()})
            for start, end in zip([0, *ends], ends, strict=False)
        ]

    def _response(self, outputs: dict[str, Any]) -> Any:
        typed = {n: np.ascontiguousarray(outputs[n], dtype) for n, dtype in self.types.items()}
        return triton.InferenceResponse([triton.Tensor(*each) for each in typed.items()])
