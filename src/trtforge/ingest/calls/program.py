"""The user's model, items and `call`, run in the same way every time."""

import pickle
import random
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import cloudpickle
import numpy as np
import torch

from trtforge.core.batching import chunks
from trtforge.core.errors import TrtforgeError, explained
from trtforge.core.records.call import CallSettings
from trtforge.core.samples import Spool
from trtforge.core.tracing.watch import watching
from trtforge.core.usercode import load_function
from trtforge.ingest.calls.items import read_items
from trtforge.serve.calls.modules import find_modules, for_inference, weight_checksums

LEAST_ITEMS = 2
CALIBRATION_SHARE = 4  # At most a quarter of the items.


def seed_everything(seed: int) -> None:
    """Seed the global generators of Python, NumPy and PyTorch."""
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def finish_gpu_work() -> None:
    """Wait for what PyTorch has queued, so that a clock shows its time."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


class UserProgram:
    """A model with its items, which are kept on disk. Make its calls inside `watching`."""

    def __init__(self, settings: CallSettings) -> None:
        with watching():
            self.settings, self._call = settings, load_function(settings.call)
            make = load_function(settings.source)
        seed_everything(0)
        way_out = "It takes no arguments, and returns the model."
        with watching(), explained(f"{settings.source} failed.", way_out):
            self.model = make()
        if not find_modules(self.model):
            raise TrtforgeError(
                f"the model is {type(self.model).__name__}, and holds no torch.nn.Module.",
                "Give a module, or an object, dict or list that holds the modules.",
            )
        self.weights = weight_checksums(self.model)
        items = islice(read_items(settings.data), settings.sampling.evaluation_samples)
        with watching(), explained("cannot store the items.", "Give items that can be pickled."):
            self._items = Spool(map(cloudpickle.dumps, items))
        if len(self) < LEAST_ITEMS:
            raise TrtforgeError(
                f"the data has too few items: {len(self)}.",
                f"Give at least {LEAST_ITEMS}, and enough to show every size that you will serve.",
            )

    def __len__(self) -> int:
        return len(self._items)

    @property
    def calibration_items(self) -> int:
        """So many of the items, the first, set 8-bit scales and guide a search."""
        return min(self.settings.sampling.calibration_samples, len(self) // CALIBRATION_SHARE)

    def items(self) -> Iterator[Any]:
        """Yield fresh copies of the items, which a call may then change."""
        return map(pickle.loads, self._items)

    def fresh_model(self) -> Any:
        """Return a copy of the model in the state in which it was made."""
        return for_inference(self.model)

    def batches(self, size: int) -> Iterator[tuple[int, list[Any]]]:
        """Yield the items in lists, each with the number of its first."""
        return ((n * size, batch) for n, batch in enumerate(chunks(self.items(), size)))

    def seed(self, first: int) -> None:
        """Set the seed for the batch that starts at this item."""
        seed_everything((self.settings.sampling.seed + first) % 2**32)

    def call(self, model: Any, items: list[Any]) -> list[Any]:
        """Return one result for each item."""
        name, count = self.settings.call, len(items)
        way_out = "It takes the model and a list of items, and returns one result for each item."
        with explained(f"{name} failed.", way_out), torch.no_grad():
            returned = self._call(model, items)
            is_one = isinstance(returned, Mapping | str | bytes) or returned is None
            results = [] if is_one else list(returned)
        if len(results) != count:
            given = type(returned).__name__ if is_one else f"{len(results)} results"
            raise TrtforgeError(f"{name} returned {given} for {count} items.", way_out)
        return results

    def results(self, model: Any, batch: int) -> Iterator[Any]:
        """Yield the result for every item, in order."""
        for first, items in self.batches(batch):
            self.seed(first)
            yield from self.call(model, items)
