"""An engine's first calls, set beside its module's own outputs.

No checksum sees all that a method depends on: its code, a global, or a closure may have changed.
"""

from collections import Counter
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any

import torch

from trtforge.core.tensors import relative_error
from trtforge.runtime.checks.integrity import read_record

MARGIN = 8  # Times the worst error that validation saw.
LEAST_LIMIT, LEAST_16_BIT_LIMIT = 0.01, 0.05  # PyTorch's own results are rounded too.
MOST_OTHER_INTEGERS = 0.25
MOST_MISSES = 3  # One call may differ for a tie inside the graph.
MOST_REPEATS = 8  # A caller may set an attribute before every call.


def worst_validated_error(bundle: Path) -> float:
    """Return the largest relative error of a module's engine on any sample, from its bundle."""
    outputs = read_record(bundle)["result"]["accuracy"]["outputs"].values()
    return max((each["worst_sample_error"] or 0 for each in outputs), default=0)


class SpotCheck:
    """Keeps track of the forms of call in which one engine has agreed with its module."""

    def __init__(self, validated_error: float) -> None:
        self._limit = MARGIN * validated_error
        self._agreed, self._misses, self._repeats = set[Hashable](), Counter[Hashable](), 0

    def is_due(self, form: Hashable) -> bool:
        """Return whether a call of this form has still to be compared."""
        return form not in self._agreed

    def settle(self, form: Hashable) -> None:
        """Compare no further call of this form."""
        self._agreed.add(form)
        del self._misses[form]

    def repeat(self) -> None:
        """Compare the next calls again, since something in the module has changed."""
        self._repeats += 1
        if self._repeats <= MOST_REPEATS:
            self._agreed = set()

    def miss(self, form: Hashable) -> int:
        """Count a call that differed, and return how many in a row have."""
        self._misses[form] += 1
        return self._misses[form]

    def agree(self, ours: Sequence[Any], theirs: Sequence[Any]) -> bool:
        """Return whether an engine's outputs are its module's, but for rounding."""
        return len(ours) == len(theirs) and all(map(self._is_close, ours, theirs))

    def _is_close(self, ours: Any, theirs: Any) -> bool:
        if not isinstance(theirs, torch.Tensor) or ours.shape != theirs.shape:
            return False
        if not theirs.is_floating_point():
            return int((ours.cpu() != theirs.cpu()).sum()) <= MOST_OTHER_INTEGERS * ours.numel()
        least = LEAST_16_BIT_LIMIT if theirs.element_size() < 4 else LEAST_LIMIT
        arrays = (each.cpu().float().numpy() for each in (ours, theirs))
        return relative_error(*arrays) <= max(least, self._limit)
