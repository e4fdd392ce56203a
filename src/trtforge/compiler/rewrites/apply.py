"""Applying a rewrite by name, with proof that it keeps the outputs."""

from collections.abc import Collection, Sequence

from trtforge.compiler.graph.batch_axes import alike
from trtforge.compiler.graph.normalize import tidied
from trtforge.compiler.graph.observe import Observed, values_of
from trtforge.compiler.graph.observed_editor import ObservedEditor
from trtforge.compiler.graph.proof import SAME_AS_FULL
from trtforge.compiler.graph.walk import opset
from trtforge.compiler.rewrites import all_rewrites
from trtforge.core.errors import RunError, UnsupportedError, explained, listed, nearest
from trtforge.core.tensors import Arrays


def in_order(names: Collection[str]) -> list[str]:
    """Return the names of some rewrites in the order in which they are applied."""
    for name in names:
        if name not in all_rewrites():
            raise UnsupportedError(f'"{name}" is not a rewrite.', nearest(name, all_rewrites()))
    return [name for name in all_rewrites() if name in names]


def rewritten(
    seen: Observed,
    name: str,
    growth: float = 1,
    proved: bool = False,
    skip: Collection[str] = (),
    met: dict[str, None] | None = None,
    ends: Sequence[Arrays] = (),
) -> Observed | None:
    """Apply a rewrite, and check that it keeps the outputs. Return None if it finds nothing to do.

    Args:
        seen: The graph and one run of it.
        name: The rewrite's name.
        growth: How many times larger the engine's batch is than the run's.
        proved: Whether the outputs have been checked before, and so need not be again.
        skip: The positions to leave out, each as the rewrite's name and a size.
        met: It gains every position at which the rewrite could be left out.
        ends: Feeds at the ends of the shapes' ranges.
    """
    rewrite = all_rewrites()[name]
    skipped = [each.removeprefix(f"{name} ") for each in skip if each.startswith(f"{name} ")]
    with explained(f'The rewrite "{name}" does not suit this graph.', "", UnsupportedError):
        rewrite.run(op := ObservedEditor(seen, 0, growth, skipped))
        # Only a graph that is changed is converted, and the converter cannot read the new nodes.
        if op.changed and opset(seen.model) < rewrite.opset:
            rewrite.run(op := ObservedEditor(seen, rewrite.opset, growth, skipped))
        if met is not None:
            met |= {f"{name} {position}": None for position in op.positions}
        if not op.changed:
            return None
        model = tidied(op.finish())
    new = Observed(model, seen.feed, seen.libraries)
    if proved or rewrite.approximate:
        return new
    _check_same(name, seen.feed, seen.outputs, new.outputs)
    for end in ends if rewrite.size_sensitive else ():
        try:
            expected = values_of(seen.model, seen.outputs, end, seen.libraries)
        except RunError:  # An end may be made up so that it cannot run.
            continue
        _check_same(name, end, expected, values_of(model, expected, end, seen.libraries))
    return new


def _check_same(name: str, feed: Arrays, expected: Arrays, actual: Arrays) -> None:
    for output in expected:
        if not alike(actual[output], expected[output], SAME_AS_FULL):
            shapes = listed(f"{key} {list(array.shape)}" for key, array in feed.items())
            raise UnsupportedError(f'The rewrite "{name}" changes output "{output}" at {shapes}.')
