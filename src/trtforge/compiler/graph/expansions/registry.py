"""The table of expansions, and the decorator that adds one to it."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, TypeVar

FUSED = "com.microsoft"
TENSORRT, MMDEPLOY = "TRT", "mmdeploy"
"""The domains of plugin nodes. A node with a plugin's name is moved there from any other."""

Expansion = Callable[..., Any]
"""A function from an editor and a node's inputs to its outputs, or to None to leave it as it is."""
Registry = dict[tuple[str, str], list[Expansion]]
E = TypeVar("E", bound=Expansion)

EXACT: Registry = defaultdict(list)
TO_FLOATS: Registry = defaultdict(list)
"""These leave out the rounding of a quantised graph, and so change its outputs."""


def expands(*operators: str, domain: str = "", into: Registry = EXACT) -> Callable[[E], E]:
    """Register an expansion for some operators. Every float that it sees is fp32."""

    def register(function: E) -> E:
        for operator in operators:
            into[domain, operator].append(function)
        return function

    return register
