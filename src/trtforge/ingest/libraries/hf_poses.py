"""ViTPose in transformers, with each whole image as its person's box."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from trtforge.ingest.libraries.answers import Expected
from trtforge.ingest.libraries.hf_images import ImageModel
from trtforge.ingest.libraries.objects import Objects

NO_PEAK = 0.01
"""Where a heatmap stays under this, the position of its keypoint means nothing."""


class Poser(ImageModel):
    """The processor's own keypoints."""

    postprocess = {"min_score": 0}

    def run(self, items: Sequence[Any]) -> list[Any]:
        """Each image's keypoints, with their scores."""
        images = list(map(self.image, items))
        boxes = [[[0, 0, *image.size]] for image in images]
        inputs = self.on_device(self.processor(images, boxes=boxes, return_tensors="pt"))
        outputs = self.network(**inputs)
        outputs.heatmaps = outputs.heatmaps.float()
        found = self.processor.post_process_pose_estimation(outputs, boxes=boxes)
        return [np.column_stack([own["keypoints"], own["scores"]]) for (own,) in found]

    def answer(self, item: Any) -> Expected:
        """One person, whose score is the mean of their keypoints'."""
        (points,) = self.run([item])
        points[points[:, 2] < NO_PEAK, :2] = 0
        entry = {"class": 0, "score": points[:, 2].mean(), "keypoints": points}
        return Objects([entry], self.image(item).size, 0)
