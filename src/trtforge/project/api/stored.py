"""The loaders and the metric that `optimize` names in `params.yaml`, for what was in memory."""

import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any

SAMPLES = {"data": "data/data.pickle", "calibration_data": "data/calibration_data.pickle"}
METRIC = "data/metric.pickle"


def data() -> Iterator[Any]:
    """Yield the items of the iterable that was given as `data`."""
    return _items(SAMPLES["data"])


def calibration_data() -> Iterator[Any]:
    """Yield the items of the iterable that was given as `calibration_data`."""
    return _items(SAMPLES["calibration_data"])


def metric(samples: Any) -> Any:
    """Call the function that was given as `metric`."""
    return next(_items(METRIC))(samples)


def _items(file: str) -> Iterator[Any]:
    with Path(file).open("rb") as stream:
        while stream.peek(1):
            yield pickle.load(stream)
