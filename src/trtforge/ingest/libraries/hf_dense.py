"""Models in transformers that give a depth map or an image."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
from PIL import Image

from trtforge.core.tensors import Array, relative_error
from trtforge.ingest.libraries.answers import VECTOR_ERROR, ClassName, Difference, Expected
from trtforge.ingest.libraries.hf_images import LONGEST_MASK, ImageModel

SHORTEST_SIDE, LONGEST_SHAPE = 64, 3
LONGEST_UPSCALED = 256
"""An upscaler is slow on a CPU."""
WORST_DEPTH = 0.01
"""One depth may be off by this share of the greatest."""
ROUNDED_SHARE = 0.02
"""This share of an image's values may round to the next grey level."""


@dataclass
class Pixels(Expected):
    """An image of uint8, or a depth map."""

    values: Array

    def difference(self, ours: Any, class_name: ClassName) -> Difference | None:
        """The sizes must be the same, and the values but for rounding."""
        theirs = self.values
        if ours.shape != theirs.shape:
            return Difference("the answer's size", f"shape {ours.shape}", f"shape {theirs.shape}")
        gaps = abs(ours.astype(np.float32) - theirs)
        if theirs.dtype == np.uint8:
            step = "making pixels of the output"
            is_same = gaps.max() <= 1 and gaps.mean() <= ROUNDED_SHARE
        else:
            step = "resizing the depth map"
            is_same = gaps.max() <= WORST_DEPTH * abs(theirs).max()
            is_same &= relative_error(ours, theirs) <= VECTOR_ERROR
        if is_same:
            return None
        at = np.unravel_index(gaps.argmax(), gaps.shape)
        return Difference(
            step, f"{ours[at]:.4g} at x {at[1]}, y {at[0]}", f"{theirs[at]:.4g} there"
        )


class DenseModel(ImageModel):
    """A subclass makes the answers from the model's outputs."""

    longest_side: int
    _given: Array | None = None
    """The input that the model gets in place of its processor's."""

    @property
    def mode(self) -> str:  # type: ignore[override]
        """Grey for a model of one channel."""
        return "L" if getattr(self.network.config, "num_channels", 3) == 1 else "RGB"

    def adapt(self, item: Any) -> Any:
        """A part of the image that a bundle runs in one piece, since no library has tiles."""
        image, info = self.image(item), self.request.info
        image = image.resize([max(side, SHORTEST_SIDE) for side in image.size])
        most = [min(self.longest_side, LONGEST_SHAPE * min(image.size))] * 2
        spans = info.default_ranges | self.request.source.shapes
        if not (info.metadata.get("stretches") or info.metadata.get("resizing", {}).get("near")):
            spare = info.metadata["multiple"]
            limits = (spans[side].max if side in spans else most[0] for side in ("width", "height"))
            most = [min(own, max(spare, n - spare)) for own, n in zip(most, limits, strict=True)]
        return image.crop((0, 0, min(image.width, most[0]), min(image.height, most[1])))

    def run(self, items: Sequence[Any]) -> list[Array]:
        """The answers. Only images of one size share a batch."""
        found = []
        for _, images in groupby(map(self.image, items), lambda image: image.size):
            found += self.answers(list(images))
        return found

    def answer(self, item: Any) -> Expected:
        """The array."""
        return Pixels(self.run([item])[0])

    def answer_from(self, item: Any, pixels: Array) -> Expected:
        """The output for any padding in these pixels is left out."""
        self._given = pixels
        try:
            return super().answer_from(item, pixels)
        finally:
            self._given = None

    def model_alone(self, items: Sequence[Any]) -> Any:
        """On a whole batch, which must have one size."""
        return super().model_alone([items[0]] * len(items))

    def answers(self, images: Sequence[Image.Image]) -> list[Array]:
        """The answers for images of one size."""
        raise NotImplementedError

    def unpadded(self, output: Any, inputs: Any, image: Image.Image) -> Any:
        """The part of an output that is for the image, if the input mirrors that to pad it.

        A plain image looks padded from any size, so only the size that it can have is tried.
        """
        given = inputs if self._given is None else self._given
        (rows, columns), first = given.shape[2:], np.asarray(given[0, 0].tolist())
        is_scaled = "resizing" in self.request.info.metadata
        height, width = inputs.shape[2:] if is_scaled else image.size[::-1]
        if self.request.is_resized or height > rows or width > columns:
            return output
        lacking = (0, rows - height), (0, columns - width)
        if (np.pad(first[:height, :width], lacking, "symmetric") != first).any():
            return output
        tall, wide = output.shape[-2:]
        return output[..., : height * tall // rows, : width * wide // columns]


class DepthEstimator(DenseModel):
    """The processor's `post_process_depth_estimation`."""

    longest_side = LONGEST_MASK

    def answers(self, images: Sequence[Image.Image]) -> list[Array]:
        """The depth maps, at the images' size."""
        inputs = self.on_device(self.processor(images, return_tensors="pt"))
        outputs, sizes = self.network(**inputs), [image.size[::-1] for image in images]
        if self._given is not None:
            depths = outputs.predicted_depth
            outputs.predicted_depth = self.unpadded(depths, inputs["pixel_values"], images[0])
        found = self.processor.post_process_depth_estimation(outputs, sizes)
        return [each["predicted_depth"].float().cpu().numpy() for each in found]


class Upscaler(DenseModel):
    """The model's output, clipped to 0..1 and rounded to 8 bits, as its documentation does it."""

    longest_side = LONGEST_UPSCALED

    def answers(self, images: Sequence[Image.Image]) -> list[Array]:
        """The images, without the processor's padding."""
        from torch.nn.functional import interpolate

        inputs = self.on_device(self.processor(images, return_tensors="pt"))
        found, given = self.network(**inputs).reconstruction, inputs["pixel_values"]
        factor = found.shape[3] // (given if self._given is None else self._given).shape[3]
        height, width = (side * factor for side in images[0].size[::-1])
        if self._given is not None:  # `preprocess` may have resized the image.
            found = self.unpadded(found, given, images[0])
            found = interpolate(found, (height, width), mode="bicubic")
        pixels = (found[..., :height, :width].float().clamp(0, 1) * 255).round().byte()
        return list(pixels.permute(0, 2, 3, 1).cpu().numpy())
