"""A model for Triton's Python backend, which gives the answers of the bundle beside it.

An item is a text, or the bytes of a file. It is never taken for a path on the server.
"""

import contextlib
import json
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as triton

import trtforge
from trtforge.tasks.json_answers import to_json


class TritonPythonModel:
    """Answers requests of items. Triton finds it by this name."""

    def initialize(self, arguments: dict[str, str]) -> None:
        """Load the bundle on the instance's GPU, or on the CPU if the instance is of that kind."""
        on_cpu = arguments["model_instance_kind"] == "CPU"
        device = "cpu" if on_cpu else arguments["model_instance_device_id"]
        self.predictor = trtforge.Predictor.load(Path(__file__).with_name("bundle"), device=device)
        ports = json.loads(arguments["model_config"])["input"]
        self.takes_text = any(port["name"] == "pair" for port in ports)

    def execute(self, requests: list[Any]) -> list[Any]:
        """The items of all the requests run together. A bad one fails its own request alone."""
        asked = [self._items(request) for request in requests]
        scores = [json.loads(request.parameters()).get("min_score") for request in requests]
        responses: dict[int, Any] = {}
        for min_score in set(scores):
            alike = [at for at, own in enumerate(scores) if own == min_score]
            found = self._answer([asked[at] for at in alike], min_score)
            responses.update(zip(alike, found, strict=True))
        return [responses[at] for at in range(len(requests))]

    def finalize(self) -> None:
        """Free the GPU's memory."""
        self.predictor.close()

    def _answer(self, asked: list[list[Any]], min_score: Any) -> list[Any]:
        sound = [item for items in asked for item in items if not isinstance(item, Exception)]
        with contextlib.suppress(ValueError):  # Triton's parameters hold a fraction as a string.
            min_score = float(min_score) if isinstance(min_score, str) else min_score
        try:
            answers = iter(self.predictor(sound, errors="return", min_score=min_score))
        except trtforge.TrtforgeError as error:
            return [
                triton.InferenceResponse([], error=triton.TritonError(str(error))) for _ in asked
            ]
        return [
            _response([item if isinstance(item, Exception) else next(answers) for item in items])
            for items in asked
        ]

    def _items(self, request: Any) -> list[Any]:
        given = {each.name(): each.as_numpy().ravel().tolist() for each in request.inputs()}
        if not self.takes_text:
            return [bytes(item) for item in given["item"]]
        return [_texts(*row) for row in zip(*(given[n] for n in sorted(given)), strict=True)]


def _texts(item: bytes, pair: bytes | None = None) -> Any:
    try:
        return item.decode() if pair is None else (item.decode(), pair.decode())
    except UnicodeDecodeError:
        return trtforge.TrtforgeError("the text is not UTF-8.")


def _response(answers: list[Any]) -> Any:
    # The predictor counts the items of all the requests, so its error's cause is quoted.
    errors = [
        f"item {number}: {answer.__cause__ or answer}"
        for number, answer in enumerate(answers)
        if isinstance(answer, Exception)
    ]
    if errors:
        return triton.InferenceResponse([], error=triton.TritonError("\n".join(errors)))
    texts = np.array([[to_json(answer).encode()] for answer in answers], object)
    return triton.InferenceResponse([triton.Tensor("answer", texts)])
