"""Images on the GPU to an engine's input: turned upright, resized, cropped and normalised.

The arithmetic is that of Pillow's resizing: weights of 22 bits, rows first, and a rounding to 8
bits after each direction. So the same pixels give the same input, bit for bit, but for the rounding
where Pillow squashes a tall image and takes its columns first. With no antialiasing the arithmetic
is OpenCV's, as in `tasks.modalities.linear_resize`.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from trtforge.core.tensors import Array
from trtforge.runtime.gpu import cuda
from trtforge.runtime.gpu.kernels import Kernels
from trtforge.runtime.tensorrt.runner import Buffer

NO_ANTIALIAS = "bilinear with no antialiasing"
REACH = {NO_ANTIALIAS: 0, "bilinear": 1, "bicubic": 2, "lanczos": 3}
"""How many new pixels to each side a filter weighs. The kernel knows a filter by this number."""

SOURCE = r"""
typedef long long Long;
const int BITS = 22;

// Each pair is x, then y.
struct DeviceImage {
    Long origin, step[2], sides[2], size[2], corner[2], first_row, rows, taps[2], weights;
};

__device__ double sinc(double x) {
    x *= 3.14159265358979323846;
    return x == 0 ? 1 : sin(x) / x;
}

__device__ double filter(Long reach, double x) {
    x = fabs(x);
    if (x >= reach) return 0;
    if (reach == 1) return 1 - x;
    if (reach == 3) return sinc(x) * sinc(x / 3);
    return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : (((x - 5) * x + 8) * x - 4) * -0.5;
}

// For a column or a row of the input: its first source pixel, how many it has, and their weights.
__device__ int* span_of(const DeviceImage& p, int* weights, Long width, int axis, Long at) {
    Long before = axis ? width * (p.taps[0] + 2) : 0;
    return weights + p.weights + before + at * (p.taps[axis] + 2);
}

__device__ int to_byte(int sum) {
    int value = (sum + (1 << (BITS - 1))) >> BITS;
    return value < 0 ? 0 : value > 255 ? 255 : value;
}

extern "C" __global__ void weigh(
    const DeviceImage* images, int* weights, Long width, Long height, Long reach
) {
    const DeviceImage p = images[blockIdx.y];
    Long at = (Long)blockIdx.x * blockDim.x + threadIdx.x;
    if (at >= width + height) return;
    int axis = at >= width;
    at -= axis * width;
    int* span = span_of(p, weights, width, axis, at);
    Long place = at - p.corner[axis];
    span[0] = span[1] = 0;
    if (place < 0 || place >= p.size[axis]) return;
    double scale = (double)p.sides[axis] / p.size[axis], stretch = scale > 1 ? scale : 1;
    double middle = (place + 0.5) * scale, shrink = 1 / stretch, total = 0;
    if (reach == 0) {
        float centre = middle - 0.5, before = floorf(centre), share = centre - before;
        span[0] = before;
        span[1] = 2;
        span[2] = rintf((1 - share) * 2048);
        span[3] = rintf(share * 2048);
        return;
    }
    Long low = middle - reach * stretch + 0.5, high = middle + reach * stretch + 0.5;
    low = low < 0 ? 0 : low;
    high = high > p.sides[axis] ? p.sides[axis] : high;
    for (Long n = low; n < high; n++) total += filter(reach, (n - middle + 0.5) * shrink);
    for (Long n = low; n < high; n++) {
        double share = filter(reach, (n - middle + 0.5) * shrink) / total;
        span[2 + n - low] = (int)(share * (1 << BITS) + (share < 0 ? -0.5 : 0.5));
    }
    span[0] = low;
    span[1] = high - low;
}

// One channel of the four pixels around a new one's centre. Those past an edge repeat it.
__device__ int mix_of_four(const DeviceImage& p, const int* across, const int* down, int c) {
    int total = 2;
    for (int y = 0; y < 2; y++) {
        Long row = down[0] + y;
        row = row < 0 ? 0 : row >= p.sides[1] ? p.sides[1] - 1 : row;
        int line = 0;
        for (int x = 0; x < 2; x++) {
            Long column = across[0] + x;
            column = column < 0 ? 0 : column >= p.sides[0] ? p.sides[0] - 1 : column;
            Long address = p.origin + row * p.step[1] + column * p.step[0];
            line += ((const unsigned char*)address)[c] * across[2 + x];
        }
        total += (line >> 4) * down[2 + y] >> 16;
    }
    return total >> 2;
}

extern "C" __global__ void resize(
    const DeviceImage* images, int* weights, Long width, Long height, const unsigned* values,
    void* input, Long value_bytes, Long channels_last, Long is_bgr, Long fill, Long reach
) {
    const DeviceImage p = images[blockIdx.y];
    Long at = (Long)blockIdx.x * blockDim.x + threadIdx.x, area = width * height;
    if (at >= area) return;
    const int* across = span_of(p, weights, width, 0, at % width);
    const int* down = span_of(p, weights, width, 1, at / width);
    const int columns = across[1], lines = down[1];
    int sums[3] = {0, 0, 0};
    for (int y = 0; reach && y < lines; y++) {
        const unsigned char* pixel =
            (const unsigned char*)(p.origin + (down[0] + y) * p.step[1] + across[0] * p.step[0]);
        int line[3] = {0, 0, 0};
        for (int x = 0; x < columns; x++, pixel += p.step[0])
            for (int c = 0; c < 3; c++) line[c] += pixel[c] * across[2 + x];
        for (int c = 0; c < 3; c++) sums[c] += to_byte(line[c]) * down[2 + y];
    }
    for (int c = 0; c < 3; c++) {
        int channel = is_bgr ? 2 - c : c;
        int level = fill;
        if (columns && lines) level = reach ? to_byte(sums[c]) : mix_of_four(p, across, down, c);
        unsigned value = values[channel * 256 + level];
        for (Long row = p.first_row; row < p.first_row + p.rows; row++) {
            Long to = row * 3 * area + (channels_last ? at * 3 + channel : channel * area + at);
            if (value_bytes == 4) ((unsigned*)input)[to] = value;
            else if (value_bytes == 2) ((unsigned short*)input)[to] = value;
            else ((unsigned char*)input)[to] = value;
        }
    }
}
"""


class DeviceImage(NamedTuple):
    """RGB bytes on the GPU, and where they go. Each pair is x, then y."""

    address: int
    stored: tuple[int, int]
    orientation: int
    """As in EXIF."""
    size: tuple[int, int]
    corner: tuple[int, int]
    """Of the upright image at `size`, in the input."""
    rows: range
    """Those of the batch that it fills."""


class Style(NamedTuple):
    """What is the same for every image of a model."""

    interpolation: str
    values: Array
    """For each of the input's three channels, the value that stands for each of 256 levels."""
    channels_last: bool
    is_bgr: bool
    fill: int
    """The level where the image does not reach."""


def describe(
    images: Sequence[DeviceImage], reach: int, width: int, height: int
) -> tuple[Array, int]:
    """The kernels' record of each image, and how many numbers their weights take."""
    records, weights = [], 0
    for address, (wide, tall), orientation, size, corner, rows in images:
        across, down = 3, 3 * wide
        if orientation in (2, 3, 7, 8):
            address, across = address + across * (wide - 1), -across
        if orientation in (3, 4, 6, 7):
            address, down = address + down * (tall - 1), -down
        if orientation > 4:
            across, down, wide, tall = down, across, tall, wide
        columns = max(2, 2 * math.ceil(reach * max(1, wide / size[0])) + 1)
        lines = max(2, 2 * math.ceil(reach * max(1, tall / size[1])) + 1)
        placed = (address, across, down, wide, tall, *size, *corner, rows.start, len(rows))
        records.append((*placed, columns, lines, weights))
        weights += width * (columns + 2) + height * (lines + 2)
    return np.array(records, np.int64), weights


def value_bits(values: Array) -> Array:
    """Values of any type, as the kernel copies them."""
    return np.ascontiguousarray(values).view(f"u{values.itemsize}").astype(np.uint32)


def load_kernels(device: int) -> Kernels:
    """Once for all the contexts of a model."""
    return Kernels(SOURCE, ["weigh", "resize"], device)


class Resizer:
    """Works on one stream, which must be done with one call before the next."""

    def __init__(self, kernels: Kernels, style: Style, stream: cuda.Stream) -> None:
        self._kernels, self._style, self._stream = kernels, style, stream
        self._values, self._records = Buffer(np.dtype("u1")), Buffer(np.dtype("u1"))
        self._weights = cuda.DeviceMemory(0)
        self._send(value_bits(style.values), self._values)

    def fill(self, images: Sequence[DeviceImage], target: Buffer) -> None:
        """Queue the writing of the images' rows of an input."""
        style, launch, count = self._style, self._kernels.launch, len(images)
        height, width = target.shape[1:3] if style.channels_last else target.shape[2:]
        records, weights = describe(images, reach := REACH[style.interpolation], width, height)
        if 4 * weights > self._weights.size:
            self._weights = cuda.DeviceMemory(8 * weights)
        self._send(records, self._records)
        shared = self._records.device.address, self._weights.address, width, height
        launch("weigh", self._stream, width + height, count, *shared, reach)
        places = self._values.device.address, target.device.address
        form = style.values.itemsize, int(style.channels_last), int(style.is_bgr), style.fill
        launch("resize", self._stream, width * height, count, *shared, *places, *form, reach)

    def _send(self, array: Array, buffer: Buffer) -> None:
        buffer.reserve(1 << array.nbytes.bit_length())
        buffer.host.bytes[: array.nbytes] = array.ravel().view(np.uint8)
        self._stream.copy(buffer.device.address, buffer.host.address, array.nbytes)
