"""Naming sizes that work, where a PyTorch module does not run at the `opt` of `shapes`."""

import functools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from trtforge.core.errors import ExhaustedError, TrtforgeError
from trtforge.ingest.nearest_sizes import advice_on_sizes, resized
from trtforge.ingest.sources.settings import ExportSettings
from trtforge.ingest.sources.torch_onnx import Axes, Tensors


@contextmanager
def naming_sizes_that_run(
    module: Any, example: Tensors, axes: Axes, settings: ExportSettings, own: Mapping[str, int]
) -> Iterator[None]:
    """Replace an error that the sizes of `example` cause. `own` has the model's usual sizes."""
    named = {key for each in axes.values() for key in each.values()}
    asked = {key: span.opt for key, span in settings.shapes.items() if key in named}

    @functools.cache
    def runs(*sizes: int) -> bool:
        feed, by_key = dict(example), dict(zip(asked, sizes, strict=True))
        for name, keys in axes.items():
            for axis in (axis for axis, key in keys.items() if key in by_key):
                feed[name] = torch.from_numpy(resized(feed[name].numpy(), axis, by_key[keys[axis]]))
        try:
            with torch.no_grad():
                module(*feed.values())
        except Exception:  # A model's own code may raise anything.
            return False
        return True

    try:
        yield
    except TrtforgeError as error:
        if isinstance(error, ExhaustedError) or not asked or runs(*asked.values()):
            raise
        usual = [own.get(key, size) for key, size in asked.items()]
        if not (lines := advice_on_sizes(asked, runs, usual)):
            raise
        raise TrtforgeError(*lines, error.cause, cause=error.cause) from error
