"""The open axes of a model's inputs: which is the batch, and what sizes the others take."""

from collections.abc import Mapping

from trtforge.compiler.graph.blockers import axis_keys
from trtforge.compiler.graph.walk import Declared
from trtforge.core.batching import Input
from trtforge.core.config.data import Range
from trtforge.core.errors import TrtforgeError
from trtforge.ingest.datasets.reader import Axis, Context


def named_batch_axis(name: str, context: Context) -> int | None:
    """The batch axis, where the user or the graph says which it is."""
    if (given := context.settings.batch_axis.get(name)) is not None:
        return None if given == "none" else given
    for axis, dim in enumerate(context.inputs[name].dims or ()):
        if isinstance(dim, str) and ("batch" in dim.lower() or dim.lower() in ("n", "b", "bs")):
            return axis
    return None


def likely_batch_axis(name: str, context: Context) -> int | None:
    """For data that cannot show which axis holds the samples: the named one, or the first."""
    named = named_batch_axis(name, context)
    has_none = context.inputs[name].dims == () or name in context.settings.batch_axis
    return named if named is not None or has_none or _is_setting(name, context) else 0


def _is_setting(name: str, context: Context) -> bool:
    """An input of a fixed size above 1 cannot follow a batch axis that another leaves open."""
    dims = context.inputs[name].dims or (1,)
    if dims[0] == 1 or not all(isinstance(dim, int) for dim in dims):
        return False
    return any(
        port.dims and not isinstance(port.dims[named_batch_axis(other, context) or 0], int)
        for other, port in context.inputs.items()
        if context.settings.batch_axis.get(other) != "none"
    )


def length_axis(port: Declared) -> int:
    """The axis of a text's or an audio clip's length. A waveform may have one channel before it."""
    dims = port.dims or ()
    return 2 if len(dims) == 3 and dims[1] == 1 else 1


def resolve_shapes(context: Context, lengths: Range | None = None) -> dict[Axis, Range]:
    """The range of each axis that `shapes` or the source gives a size. `lengths` are a task's."""
    inputs, info = context.inputs, context.info
    for name, axis in context.settings.batch_axis.items():
        if axis != "none" and axis >= len(inputs[name].dims or range(axis + 1)):
            raise TrtforgeError(f'batch_axis: "{name}" is {inputs[name]}, and has no axis {axis}.')
    keys = axis_keys(inputs)
    _refuse_two_ranges(context.settings.shapes, keys)
    defaults = {key: Range.only(n) for key, n in info.default_sizes.items() if not lengths}
    defaults |= info.default_ranges
    ranges: dict[Axis, Range] = {}
    for key, span in (defaults | context.settings.shapes).items():
        if span.max > info.size_limits.get(key, span.max):
            raise TrtforgeError(
                f'shapes: "{key}" goes up to {span.max}, and the model takes at most '
                f"{info.size_limits[key]}, by its positions or its tokenizer's model_max_length.",
                "Lower it.",
            )
        ranges |= dict.fromkeys(keys.get(key, ()), span)
    along = [(name, length_axis(port)) for name, port in inputs.items() if (port.dims or ())[1:]]
    along = [(n, axis) for n, axis in along if not isinstance((inputs[n].dims or ())[axis], int)]
    if lengths:  # The inputs of a text or an audio clip all have its length.
        own = lengths.within(info.size_limits.get("sequence", lengths.max))
        ranges |= dict.fromkeys(along, next((ranges[a] for a in along if a in ranges), own))
    return ranges


def _refuse_two_ranges(shapes: Mapping[str, Range], keys: Mapping[str, list[Axis]]) -> None:
    """An axis has two names, and `shapes` may not give it other sizes under each."""
    named: dict[Axis, str] = {}
    for key, span in shapes.items():
        for name, axis in keys.get(key, ()):
            if shapes[other := named.setdefault((name, axis), key)] != span:
                raise TrtforgeError(
                    f'shapes: "{other}" and "{key}" are both axis {axis} of "{name}", and their '
                    "sizes differ.",
                    "Keep one of them, or name each input's axis as INPUT:AXIS.",
                )


def check_shapes_are_met(context: Context, inputs: Mapping[str, Input]) -> None:
    """Engines are built for the samples' shapes, so those must be what `shapes` asks for."""
    keys = axis_keys(context.inputs)
    for key, span in context.settings.shapes.items():
        for name, axis in keys.get(key, ()):
            port = inputs[name]
            low, usual, high = (each[axis] for each in (port.min_shape, port.shape, port.max_shape))
            # Buckets add shorter lengths on purpose.
            reaches_min = low <= span.min if context.settings.buckets else low == span.min
            if not reaches_min or (usual, high) != (span.opt, span.max):
                raise TrtforgeError(
                    f'shapes: "{key}" asks for the min, opt and max {span.min}, {span.opt} and '
                    f'{span.max}, but this data gives "{name}" {low}, {usual} and {high} there.',
                    "Give all the inputs of a text or a sound the same sizes, or give the data as "
                    "arrays.",
                )


def range_of(name: str, axis: int, context: Context) -> Range:
    """The sizes that an input's axis may have."""
    found = context.ranges.get((name, axis))
    return found or Range.only(size_of(name, axis, context.inputs[name], {}))


def size_of(name: str, axis: int, port: Declared, sizes: Mapping[Axis, int]) -> int:
    """The size that an input's axis is to have, from `shapes` or else from the graph."""
    dim = (port.dims or ())[axis]
    if (name, axis) in sizes:
        return sizes[name, axis]
    if not isinstance(dim, int):
        key = dim or f"{name}:{axis}"
        raise TrtforgeError(
            f'axis {axis} of input "{name}" ({port}) is dynamic, and the data does not fix its '
            "size.",
            f'Add `shapes: {{"{key}": SIZE}}` to the model in params.yaml.',
        )
    return dim
