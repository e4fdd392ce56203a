"""Ways to write a group norm of known sizes, for which TensorRT keeps the channels last.

Each takes a GroupNormalization, or an InstanceNormalization that has a channel for each group.
"""

import numpy as np

from trtforge.compiler.graph.editor import Editor
from trtforge.compiler.graph.values import FLOAT, Value, made_by, sizes
from trtforge.core.tensors import Shape

EPSILON = 1e-5  # ONNX's default.
GAINS_BY_CHANNEL = 21  # Before this opset, GroupNormalization has a gain for each group.


def as_one_image(
    op: Editor, x: Value, scale: Value, bias: Value, *, batch: int, image: Shape, groups: int
) -> Value:
    """Write it as the norm of one image with a whole batch's channels. It needs opset 21."""
    channels, *sides = image
    weights = [each for each in map(op.weight, (scale, bias)) if each is not None]
    if len(weights) < 2:
        return None
    gains, shifts = (np.tile(np.repeat(each, channels // len(each)), batch) for each in weights)
    one = op.Reshape(_images(op, x, image), [1, batch * channels, *sides])
    epsilon = op.attribute("epsilon", EPSILON)
    normed = op.GroupNormalization(one, gains, shifts, num_groups=batch * groups, epsilon=epsilon)
    return op.Reshape(normed, op.Shape(x))


def from_columns(
    op: Editor, x: Value, scale: Value, bias: Value, *, image: Shape, groups: int
) -> Value:
    """Write it in fp32, from the mean and variance of each column of each channel of an `image`."""
    images, size = _images(op, x, image), image[0] // groups
    # With a cast that both halves share, TensorRT would store the images in fp32.
    last = op.Cast(op.Transpose(images, perm=[0, *range(2, len(image) + 1), 1]), to=FLOAT)
    means = op.ReduceMean(last, [1])
    centred = op.Sub(last, means)
    variances = op.ReduceMean(op.Mul(centred, centred), [1])
    means, variances = (op.Reshape(each, [0, -1, groups, size]) for each in (means, variances))
    mean = op.ReduceMean(means, [1, 3])
    apart = op.Sub(means, mean)
    variance = op.ReduceMean(op.Add(variances, op.Mul(apart, apart)), [1, 3])
    mean, variance = (op.Reshape(each, [0, groups, 1]) for each in (mean, variance))
    scale, bias = (op.Reshape(op.Cast(each, to=FLOAT), [groups, -1]) for each in (scale, bias))
    gain = op.Mul(op.Reciprocal(op.Sqrt(op.Add(variance, op.attribute("epsilon", EPSILON)))), scale)
    shift = op.Sub(bias, op.Mul(mean, gain))
    gain, shift = (_by_channel(op, each, image, groups) for each in (gain, shift))
    result = op.Add(op.Mul(op.Cast(images, to=FLOAT), gain), shift)
    return op.Reshape(op.CastLike(result, x), op.Shape(x))


def _images(op: Editor, x: Value, image: Shape) -> Value:
    """Return a norm's input as images: those that it was made from, if any, to save a copy."""
    reshape = made_by(x, "Reshape")
    source = reshape.inputs[0] if reshape else x
    return source if (sizes(source) or [])[1:] == list(image) else op.Reshape(x, [0, *image])


def _by_channel(op: Editor, values: Value, image: Shape, groups: int) -> Value:
    """Stage values of `[rows, groups, 1 or a group's channels]` in a shape that fits images."""
    channels, *sides = image
    whole = op.Expand(values, [1, groups, channels // groups])
    return op.Reshape(whole, [0, channels, *[1] * len(sides)])
