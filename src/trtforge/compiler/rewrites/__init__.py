"""Other ways to compute the same outputs, which TensorRT may run faster. `auto` measures them.

Every module of this package is imported, so a function marked `@rewrite` needs no other entry.
"""

import functools
import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass

from trtforge.compiler.graph.observed_editor import ObservedEditor

RewritePass = Callable[[ObservedEditor], None]


@dataclass(frozen=True)
class Rewrite:
    """A pass that a recipe can name. `rewrite` describes the fields."""

    run: RewritePass
    order: float = 0
    size_sensitive: bool = False
    approximate: bool = False
    opset: int = 0


_registered: dict[str, Rewrite] = {}


def rewrite(
    name: str,
    *,
    order: float,
    size_sensitive: bool = False,
    approximate: bool = False,
    opset: int = 0,
) -> Callable[[RewritePass], RewritePass]:
    """Register a pass as a rewrite.

    Args:
        name: What recipes and the report call it: one word in lower case.
        order: Rewrites are applied from the lowest up, and each can open the way for a later one.
        size_sensitive: It goes by one run's shapes, in which a slice or a cut into blocks may
            happen to do nothing. It is then also checked at both ends of each shape's range.
        approximate: Its outputs are close and not equal, so only validation judges it.
        opset: The opset that its new nodes need. A graph that it changes is converted to that.
    """

    def register(run: RewritePass) -> RewritePass:
        if name in _registered or name.lower().split() != [name]:
            raise ValueError(f'The rewrite "{name}" needs a new name, of one word in lower case.')
        _registered[name] = Rewrite(run, order, size_sensitive, approximate, opset)
        return run

    return register


@functools.cache
def all_rewrites() -> dict[str, Rewrite]:
    """Return every rewrite by its name, in the order in which they are applied."""
    for module in pkgutil.walk_packages(__path__, f"{__name__}."):
        importlib.import_module(module.name)
    return dict(sorted(_registered.items(), key=lambda each: (each[1].order, each[0])))
