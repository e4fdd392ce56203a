"""Data that needs no files of the user's: `sample:photos` and `sample:random`."""

from collections.abc import Callable
from importlib import metadata
from pathlib import Path

import numpy as np

from trtforge.core.samples import Sample
from trtforge.core.tensors import Array, is_float, portable
from trtforge.ingest.datasets.axes import likely_batch_axis, size_of
from trtforge.ingest.datasets.images import LabelledImage, image_reader
from trtforge.ingest.datasets.kinds import PHOTOS_LIBRARY
from trtforge.ingest.datasets.reader import Context, Reader, Sizes
from trtforge.tasks.modalities.image_files import open_image

# Not a multiple of the usual batch sizes, so that a partial batch is always validated.
DEFAULT_COUNT = 250
PHOTOS = {
    "calibration": ["astronaut.png", "coffee.png", "ihc.png", "coins.png", "grass.png"],
    "evaluation": [
        "chelsea.png", "rocket.jpg", "motorcycle_left.png", "hubble_deep_field.jpg",
        "retina.jpg", "camera.png", "brick.png", "clock_motion.png",
    ],
}  # fmt: skip


def read_photos(part: str, count: int, context: Context) -> Reader:
    """The photos, through the model's preprocessing."""
    return image_reader(count, crops(part, context), context)


def crops(part: str, context: Context) -> Callable[[int], LabelledImage]:
    """Seeded crops. No photo serves both calibration and evaluation."""
    folder = Path(str(metadata.distribution(PHOTOS_LIBRARY).locate_file("skimage/data")))
    photos = [(name, open_image(folder / name)) for name in PHOTOS[part]]

    def image(index: int) -> LabelledImage:
        name, photo = photos[index % len(photos)]
        random = np.random.default_rng([context.settings.sampling.seed, index])
        side = int(min(photo.size) * random.uniform(0.5, 1))
        left, top = (int(random.integers(size - side + 1)) for size in photo.size)
        return photo.crop((left, top, left + side, top + side)), f"{name} crop {index}", None, None

    return image


def read_random(part: str, count: int, context: Context) -> Reader:
    """Normal floats, any pixels, full masks, and 0 or 1 for other integers."""
    axes = {name: likely_batch_axis(name, context) for name in context.inputs}

    def read(index: int, sizes: Sizes) -> Sample:
        seed, arrays = context.settings.sampling.seed, {}
        random = np.random.default_rng([seed, int(part == "calibration"), index])
        for name, port in context.inputs.items():
            dims = range(len(port.dims or ()))
            shape = [1 if axis == axes[name] else size_of(name, axis, port, sizes) for axis in dims]
            if "mask" in name.lower():
                values: Array = np.ones(shape)
            elif is_float(port.dtype):
                values = random.standard_normal(shape, np.float32)
            else:
                values = random.integers(256 if port.dtype == np.uint8 else 2, size=shape)
            arrays[name] = portable(np.asarray(values).astype(port.dtype))
        return Sample(arrays, f"random {index}", id=index)

    return Reader(count, read, axes)
