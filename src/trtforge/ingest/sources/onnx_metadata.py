"""An ONNX file's metadata, where Ultralytics and YOLOv5 write Python literals."""

import ast
from contextlib import suppress
from typing import Any

from onnx import ModelProto


def read_metadata(model: ModelProto) -> dict[str, Any]:
    """Each entry's value, or its text if that is no literal."""
    found: dict[str, Any] = {each.key: each.value for each in model.metadata_props}
    for key, text in found.items():
        with suppress(ValueError, SyntaxError, TypeError, RecursionError):
            found[key] = ast.literal_eval(text)
    return found


def named_classes(metadata: dict[str, Any]) -> list[list[str]]:
    """The class names under `names`, as a dict or a list."""
    if isinstance(names := metadata.get("names"), dict | list):
        with suppress(KeyError):
            return [[str(names[number])] for number in range(len(names))]
    return []
