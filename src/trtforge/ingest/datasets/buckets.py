"""The few lengths to which texts, audio clips or lines are padded, chosen from the data's own."""

from collections import Counter
from collections.abc import Sequence

from trtforge.core.config.data import Range
from trtforge.core.errors import RunError, TrtforgeError
from trtforge.core.records.preprocessing import Preprocessing
from trtforge.core.tensors import Array, Arrays, portable, relative_error
from trtforge.ingest.datasets.parts import Parts
from trtforge.ingest.datasets.reader import Context
from trtforge.runtime.drivers import make_driver
from trtforge.tasks import task_class

MULTIPLE = 8  # Tensor cores take so many at once.
MOST_CANDIDATES = 64
SAME = 1e-3


def add_buckets(context: Context, parts: Parts, count: int) -> None:
    """Record the buckets in the preprocessing, and widen the input's range down to the first."""
    reader, preprocessing = parts.reader, parts.reader.preprocessing
    if (cause := _obstacle(context, preprocessing)) or not preprocessing:
        raise TrtforgeError(f"`buckets` cannot be used: {cause}.", "Remove `buckets`.")
    if preprocessing.kind == "image":
        _add_widths(context, parts, preprocessing, count)
        return
    span, sizes = preprocessing.sizes[0], {axis: each.max for axis, each in context.ranges.items()}
    found = [
        (int(each.arrays[preprocessing.mask].sum()), place)
        for place in parts.unseen
        for each in reader.samples(place, sizes, None)
    ]
    lengths, shortest = [length for length, _ in found], min(found)[1]
    least, own = span.min if span.min < span.max else 1, None
    while own is None:
        preprocessing.buckets = choose(lengths, count, least, span.max)
        sample = reader.samples(shortest, sizes, None)[0].arrays
        try:
            own = context.run(sample)
        except RunError:  # Its convolutions, say, need a longer input.
            if preprocessing.buckets[0] == span.max:
                raise
            least = preprocessing.buckets[0] + max(MULTIPLE, preprocessing.buckets[0] // 4)
    if len(preprocessing.buckets) == 1:
        cause = "the items are that long" if least <= min(lengths) else "the model runs on no less"
        context.note(f"`buckets` had no effect: the length stays {span.max}, as {cause}.")
        return
    preprocessing.sizes = [
        Range(min=min(span.min, preprocessing.buckets[0]), opt=span.opt, max=span.max)
    ]
    context.ranges |= {(name, 1): preprocessing.sizes[0] for name in preprocessing.inputs}
    share = sum(map(preprocessing.padded_length, lengths)) / (len(lengths) * span.max)
    context.note(
        f"Items are padded to the next of these lengths: "
        f"{', '.join(map(str, preprocessing.buckets))}. On "
        f"this data that leaves {share:.0%} of the length of padding them all to {span.max}."
    )
    longest = context.run(reader.samples(shortest, sizes, "max")[0].arrays)
    _compare_paddings(context, own, longest, sample[preprocessing.mask][0])


def _add_widths(context: Context, parts: Parts, preprocessing: Preprocessing, count: int) -> None:
    """For the images of lines, whose padding no mask hides."""
    span, axis = preprocessing.sizes[1], 2 if preprocessing.channels_last else 3
    samples = (each for place in parts.unseen for each in parts.reader.samples(place, {}, None))
    widths = [each.arrays[preprocessing.inputs[0]].shape[axis] for each in samples]
    preprocessing.buckets = choose(widths, count, span.min, span.max)
    context.note(
        f"Lines are padded to the next of these widths: "
        f"{', '.join(map(str, preprocessing.buckets))}. Padding can change a text, and the scores "
        "are those with buckets: compare them with a run without."
    )


def _compare_paddings(context: Context, own: Arrays, longest: Arrays, mask: Array) -> None:
    """The reference runs at the buckets too, so validation would not see such a change."""
    for name in own:
        ours, theirs = portable(own[name]), portable(longest[name])
        if ours.shape != theirs.shape and not task_class(context.task).takes:
            context.note(f'Output "{name}" is as long as its item\'s bucket, and so are answers.')
        # Of an axis that follows the length: half of the real part, at the end with no padding.
        sizes = zip(ours.shape, theirs.shape, strict=True)
        counts = [a if a == b else max(1, int(a * mask.mean() / 2)) for a, b in sizes]
        real = tuple(slice(n) if mask[0] else slice(-n, None) for n in counts)
        if (error := relative_error(ours[real], theirs[real])) > SAME:
            context.note(
                f'Padding changes output "{name}" in spite of the mask, by {error:.2g} for a short '
                "item. The scores are those with buckets: compare them with a run without."
            )


def choose(lengths: Sequence[int], count: int, least: int, most: int) -> list[int]:
    """At most `count` lengths that leave the least padding. The last is `most`."""
    items = Counter(min(most, max(least, -(-max(n, 1) // MULTIPLE) * MULTIPLE)) for n in lengths)
    step = -(-len(items) // MOST_CANDIDATES)
    ends = sorted({*sorted(items, reverse=True)[::step], most})
    up_to = {end: sum(n for length, n in items.items() if length <= end) for end in (0, *ends)}

    def cost(after: int, end: int) -> int:
        return end * (up_to[end] - up_to[after])

    # For each last bucket: the least total length of the items up to it, and the buckets for that.
    best = {end: (cost(0, end), [end]) for end in ends}
    for _ in range(count - 1):
        for end in reversed(ends):
            more = ((best[a][0] + cost(a, end), [*best[a][1], end]) for a in ends if a < end)
            best[end] = min([best[end], *more])
    return best[most][1]


def _obstacle(context: Context, preprocessing: Preprocessing | None) -> str:
    is_image = preprocessing is not None and preprocessing.kind == "image"
    if not preprocessing or (is_image and not task_class(context.task).pads_width):
        return "the data is not text or sound, or lines for `text-recognition`"
    if make_driver(context.info.driver).owns_shapes:
        return "a model that generates has lengths of its own"
    if is_image:
        is_stretched = preprocessing.image and preprocessing.image.resize == "stretch"
        return "all lines have one width" if is_stretched or not preprocessing.varies else ""
    if not preprocessing.mask:
        return "the model takes no mask, which for text is an input named attention_mask"
    if any(
        isinstance((context.inputs[name].dims or (0, 0))[1], int) for name in preprocessing.inputs
    ):
        return "the graph was exported for one length, and not for a dynamic one"
    return ""
