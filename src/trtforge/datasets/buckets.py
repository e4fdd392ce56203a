"""The few lengths to which texts or sounds are padded, chosen from the data's own lengths."""

from collections import Counter
from collections.abc import Sequence

from trtforge.config.data import Range
from trtforge.datasets.parts import Parts
from trtforge.datasets.reader import Context
from trtforge.errors import TrtforgeError
from trtforge.items.preprocessing import Preprocessing
from trtforge.tensors import Arrays, portable, relative_error

MULTIPLE = 8  # Tensor cores take so many at once.
MOST_CANDIDATES = 64
SAME = 1e-3


def add_buckets(context: Context, parts: Parts, count: int) -> None:
    """Record the buckets in the preprocessing, and widen the input's range down to the first."""
    reader, how = parts.reader, parts.reader.preprocessing
    if (cause := _obstacle(context, how)) or not how:
        raise TrtforgeError(f"`buckets` would have no effect: {cause}.", "Remove it.")
    span, sizes = how.sizes[0], {axis: each.max for axis, each in context.ranges.items()}
    found = [
        (int(each.arrays[how.mask].sum()), place)
        for place in parts.unseen
        for each in reader.samples(place, sizes, None)
    ]
    lengths, shortest = [length for length, _ in found], min(found)[1]
    how.buckets = choose(lengths, count, span.min if span.min < span.max else 1, span.max)
    how.sizes = [Range(min=min(span.min, how.buckets[0]), opt=span.opt, max=span.max)]
    context.ranges |= {(name, 1): how.sizes[0] for name in how.inputs}
    share = sum(map(how.padded_length, lengths)) / (len(lengths) * span.max)
    context.note(
        f"Items are padded to the next of these lengths: {', '.join(map(str, how.buckets))}. On "
        f"this data that leaves {share:.0%} of the length of padding them all to {span.max}."
    )
    own, longest = (reader.samples(shortest, sizes, at)[0].arrays for at in (None, "max"))
    _compare_paddings(context, context.run(own), context.run(longest))


def _compare_paddings(context: Context, own: Arrays, longest: Arrays) -> None:
    """The reference runs at the buckets too, so validation would not see such a change."""
    for name in (name for name in own if own[name].shape == longest[name].shape):
        if (error := relative_error(portable(own[name]), portable(longest[name]))) > SAME:
            context.note(
                f'Padding changes output "{name}" in spite of the mask, by {error:.2g} for a short '
                "item. The scores are those with buckets: compare them with a run without."
            )


def choose(lengths: Sequence[int], count: int, least: int, most: int) -> list[int]:
    """At most `count` lengths that leave the least padding. The last is `most`."""
    step = MULTIPLE * -(-most // (MULTIPLE * MOST_CANDIDATES))
    items = Counter(min(most, max(least, -(-max(n, 1) // step) * step)) for n in lengths)
    ends = sorted({*items, most})

    def cost(after: int, end: int) -> int:
        return end * sum(number for length, number in items.items() if after < length <= end)

    # For each last bucket: the least total length of the items up to it, and the buckets for that.
    best = {end: (cost(0, end), [end]) for end in ends}
    for _ in range(count - 1):
        for end in reversed(ends):
            more = ((best[a][0] + cost(a, end), [*best[a][1], end]) for a in ends if a < end)
            best[end] = min([best[end], *more])
    return best[most][1]


def _obstacle(context: Context, how: Preprocessing | None) -> str:
    if not how or how.kind == "image":
        return "the data is not text or sound"
    if context.info.loop:
        return "a model that generates has lengths of its own"
    if not how.mask:
        return "the model takes no mask, so padding would change its answers"
    if any(isinstance((context.inputs[name].dims or (0, 0))[1], int) for name in how.inputs):
        return "the graph takes only one length. Export it with a dynamic length"
    return ""
