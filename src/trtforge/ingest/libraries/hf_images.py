"""Image models in transformers."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from trtforge.ingest.libraries.answers import Boxes, Expected, Mask, Vector
from trtforge.ingest.libraries.hf_model import Transformers
from trtforge.ingest.libraries.images import ImageLibrary

SERVED_SCORE, COMPARED_SCORE = 0.25, 0.001
LONGEST_MASK = 1024
"""The library holds every class's scores at the image's size, which a large photo would not fit."""


class ImageModel(Transformers, ImageLibrary):
    """Runs through its image processor."""

    loader = "AutoImageProcessor"

    def outputs(self, items: Sequence[Any]) -> tuple[Any, list[tuple[int, int]]]:
        """Return the model's outputs, and each image's height and width."""
        images = list(map(self.image, items))
        inputs = self.on_device(self.processor(images, return_tensors="pt"))
        return self.network(**inputs), [image.size[::-1] for image in images]


class Classifier(ImageModel):
    """The pipeline `image-classification`."""

    @cached_property
    def _pipeline(self) -> Any:
        return self.classifier("image-classification", image_processor=self.processor)

    def run(self, items: Sequence[Any]) -> object:
        """The best classes of each image."""
        return self._pipeline(list(map(self.image, items)), batch_size=len(items))

    def answer(self, item: Any) -> Expected:
        """The score of every class."""
        return self.scores(self._pipeline(self.image(item), top_k=self.network.config.num_labels))


class Encoder(ImageModel):
    """A backbone's pooled output."""

    def run(self, items: Sequence[Any]) -> object:
        """The vector of each image."""
        return self.outputs(items)[0].pooler_output.tolist()

    def answer(self, item: Any) -> Expected:
        """The vector."""
        return Vector(self.outputs([item])[0].pooler_output.numpy())


class Detector(ImageModel):
    """The processor's own boxes, which the pipeline would round to whole pixels."""

    postprocess = {"min_score": COMPARED_SCORE}

    def run(self, items: Sequence[Any]) -> object:
        """The boxes that a bundle would serve."""
        found, _ = self._boxes(items, SERVED_SCORE)
        return [[values.tolist() for values in each.values()] for each in found]

    def answer(self, item: Any) -> Expected:
        """The boxes at any score."""
        (found,), ((height, width),) = self._boxes([item], -1)
        arrays = (found[key].numpy() for key in ("boxes", "scores", "labels"))
        return Boxes(*arrays, size=(width, height), min_score=COMPARED_SCORE)  # type: ignore[misc]

    def _boxes(self, items: Sequence[Any], threshold: float) -> tuple[Any, Any]:
        outputs, sizes = self.outputs(items)
        options = {"threshold": threshold, "target_sizes": sizes}
        return self.processor.post_process_object_detection(outputs, **options), sizes


class Segmenter(ImageModel):
    """The processor's semantic segmentation."""

    def adapt(self, item: Any) -> Any:
        """A large image is scaled down."""
        image = self.image(item).copy()
        image.thumbnail((LONGEST_MASK, LONGEST_MASK))
        return image

    def run(self, items: Sequence[Any]) -> list[Any]:
        """The mask of each image."""
        outputs, sizes = self.outputs(items)
        masks = self.processor.post_process_semantic_segmentation(outputs, target_sizes=sizes)
        return [mask.cpu().numpy() for mask in masks]

    def answer(self, item: Any) -> Expected:
        """The mask."""
        return Mask(self.run([item])[0])
