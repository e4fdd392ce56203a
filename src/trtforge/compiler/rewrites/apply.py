"""Applying a rewrite by name, with proof that it keeps the outputs."""

from collections.abc import Callable, Collection, Sequence

from trtforge.compiler.graph.batch_axes import alike
from trtforge.compiler.graph.observe import Observed, values_of
from trtforge.compiler.graph.proof import SAME_AS_FULL
from trtforge.compiler.rewrites import (
    attention,
    constants,
    convolutions,
    fusions,
    gates,
    groups,
    heads,
    layouts,
    neighbours,
    projections,
    scales,
    sums,
    tokens,
)
from trtforge.compiler.rewrites.draft import Draft
from trtforge.core.config.recipe import Rewrite
from trtforge.core.errors import RunError, UnsupportedError, explained, listed
from trtforge.core.tensors import Arrays

# In the order in which they are applied: each can open the way for a later one.
REWRITES: dict[Rewrite, Callable[[Draft], None]] = {
    "constants": constants.fold_constants,
    "layernorm": fusions.fuse_layernorm,
    "gelu": fusions.fuse_gelu,
    "tanh": fusions.gelu_by_tanh,
    "pointwise": layouts.products_as_convolutions,
    "scales": scales.fold_scales,
    "gates": gates.pool_before_means,
    "vectors": gates.pixels_as_vectors,
    "attention": attention.fuse_attention,
    "groups": groups.unstack_heads,
    "tokens": tokens.drop_unused_tokens,
    "patches": convolutions.patches_as_product,
    "stem": convolutions.fold_stem,
    "taps": neighbours.fold_taps,
    "diagonal": convolutions.merge_groups,
    "subpixel": neighbours.upsample_by_subpixels,
    "pairs": neighbours.pair_pixels,
    "channels": convolutions.pad_channels,
    "shortcuts": convolutions.merge_shortcuts,
    "split": sums.split_long_sums,
    "projections": projections.fold_projections,
    "heads": heads.spell_attention,
    "rows": layouts.flatten_products,
    "feedforward": layouts.activate_in_convolutions,
}
# These are close and not equal, so only validation can judge them.
APPROXIMATE = {"tanh"}
# These go by one run's shapes, in which a slice or a cut into blocks may happen to do nothing.
SIZE_SENSITIVE = {"attention", "groups", "heads", "pointwise", "projections", "rows", "tokens"}


def rewritten(
    seen: Observed,
    name: Rewrite,
    growth: float = 1,
    proved: bool = False,
    skip: Collection[str] = (),
    met: dict[str, None] | None = None,
    ends: Sequence[Arrays] = (),
) -> Observed | None:
    """None where the rewrite finds nothing to do. The engine's batch is `growth` feeds large.

    It leaves out the places in `skip`, and adds to `met` all at which it could be left out.
    `ends` are feeds at the ends of the shapes' ranges.
    """
    draft = Draft(seen, growth)
    draft.skipped = [each.removeprefix(f"{name} ") for each in skip if each.startswith(f"{name} ")]
    with explained(f'The rewrite "{name}" does not suit this graph.', "", UnsupportedError):
        REWRITES[name](draft)
    if met is not None:
        met |= {f"{name} {place}": None for place in draft.places}
    if (model := draft.finish()) is None:
        return None
    new = Observed(model, seen.feed, seen.libraries)
    if proved or name in APPROXIMATE:
        return new
    _check_same(name, seen.feed, seen.outputs, new.outputs)
    for end in ends if name in SIZE_SENSITIVE else ():
        try:
            expected = values_of(seen.model, seen.outputs, end, seen.libraries)
        except RunError:  # An end may be made up so that it cannot run.
            continue
        _check_same(name, end, expected, values_of(model, expected, end, seen.libraries))
    return new


def _check_same(name: Rewrite, feed: Arrays, expected: Arrays, actual: Arrays) -> None:
    for output in expected:
        if not alike(actual[output], expected[output], SAME_AS_FULL):
            shapes = listed(f"{key} {list(array.shape)}" for key, array in feed.items())
            raise UnsupportedError(f'The rewrite "{name}" changes output "{output}" at {shapes}.')
