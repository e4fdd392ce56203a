"""The functions that `optimize` names in `params.yaml`, for what was in memory."""

import functools
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any

SAMPLES = {"data": "data/data.pickle", "calibration_data": "data/calibration_data.pickle"}
METRIC, CALL, MODEL = "data/metric.pickle", "data/call.pickle", "data/model.pickle"


def data() -> Iterator[Any]:
    """Yield the items of the iterable that was given as `data`."""
    return _items(SAMPLES["data"])


def calibration_data() -> Iterator[Any]:
    """Yield the items of the iterable that was given as `calibration_data`."""
    return _items(SAMPLES["calibration_data"])


def metric(samples: Any) -> Any:
    """Call the function that was given as `metric`."""
    return next(_items(METRIC))(samples)


def call(model: Any, items: list[Any]) -> Any:
    """Call the function that was given as `call`."""
    return _call(Path(CALL).absolute(), Path(CALL).stat().st_mtime_ns)(model, items)


def model() -> Any:
    """Return the object that was given as the model of a `call`."""
    import torch

    return torch.load(MODEL, weights_only=False)


@functools.cache
def _call(file: Path, version: int) -> Any:
    """It is loaded once, since it is timed."""
    return next(_items(str(file)))


def _items(file: str) -> Iterator[Any]:
    with Path(file).open("rb") as stream:
        while stream.peek(1):
            yield pickle.load(stream)
