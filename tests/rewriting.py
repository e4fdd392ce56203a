"""Applying one rewrite to a bare graph."""

from trtforge.compiler.graph.observe import Observed
from trtforge.compiler.rewrites import apply


def rewritten(model, name, feed, **options):
    """None if it finds nothing to do."""
    new = apply.rewritten(Observed(model, feed), name, **options)
    return new and new.model
