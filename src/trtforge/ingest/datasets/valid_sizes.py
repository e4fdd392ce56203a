"""Refusing the sizes under `shapes` at which a graph does not run."""

import functools
from collections.abc import Mapping

from trtforge.compiler.graph.blockers import axis_keys
from trtforge.core.errors import GraphError, RunError, TrtforgeError
from trtforge.core.tensors import Arrays
from trtforge.ingest.datasets.reader import Context
from trtforge.ingest.nearest_sizes import advice_on_sizes, resized

SCALES = (2, 4, 8, 16, 0.5, 0.25, 0.125)


def check_sizes(
    context: Context, sample: Arrays, batch_axes: Mapping[str, int | None], at: str
) -> None:
    """Run one sample at the `min`, `opt` or `max` of `shapes`, and refuse sizes that fail."""
    keys = axis_keys(context.inputs)
    asked = {key: getattr(span, at) for key, span in context.settings.shapes.items()}
    errors = []

    @functools.cache
    def runs(*sizes: int) -> bool:
        feed = dict(sample)
        for key, size in zip(asked, sizes, strict=True):
            for name, axis in keys[key]:
                feed[name] = resized(feed[name], axis, size)
        for name, batch_axis in batch_axes.items():
            dims = context.inputs[name].dims
            if dims and batch_axis is not None and isinstance(fixed := dims[batch_axis], int):
                feed[name] = resized(feed[name], batch_axis, fixed)
        try:
            context.open_session()(feed)
        except RunError as error:
            errors.append(error.cause)
            return False
        return True

    try:
        if runs(*asked.values()):
            return
    except GraphError:  # A later stage says why the graph does not load.
        return
    scaled = ([max(1, int(size * by)) for size in asked.values()] for by in SCALES)
    usual = [span.opt for span in context.settings.shapes.values()]
    if lines := advice_on_sizes(asked, runs, *scaled, usual):  # Or a later stage names the cause.
        raise TrtforgeError(*lines, errors[0])
