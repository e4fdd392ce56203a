"""Answers as JSON, for `trtforge predict --json` and for Triton."""

import base64
import io
import json
from typing import Any

import numpy as np


def to_json(value: Any) -> str:
    """Return JSON in which each array is `{shape, dtype}` and a file in base 64.

    The file is under `png` for an image of integers, and under `npy` for anything else.
    """
    return json.dumps(value, default=_encoded)


def _encoded(array: Any) -> dict[str, Any]:
    if not isinstance(array, np.ndarray):
        raise TypeError(f"JSON cannot hold a {type(array).__name__}")
    file, plane = io.BytesIO(), array[..., 0] if array.shape[2:] == (1,) else array
    is_grey = plane.ndim == 2 and plane.dtype in (np.uint8, np.uint16)
    if is_grey or (plane.dtype == np.uint8 and plane.shape[2:] in ((3,), (4,))):
        from PIL import Image

        kind = "png"
        Image.fromarray(plane).save(file, "PNG", compress_level=1)
    else:
        kind = "npy"
        np.save(file, array, allow_pickle=False)
    content = base64.b64encode(file.getvalue()).decode()
    return {"shape": list(array.shape), "dtype": array.dtype.name, kind: content}
