"""Models of transformers that give a mask for each object."""

from collections.abc import Sequence
from typing import Any

import torch

from trtforge.ingest.libraries.answers import Expected
from trtforge.ingest.libraries.hf_images import SERVED_SCORE, Segmenter
from trtforge.ingest.libraries.objects import Objects

COMPARED_SCORE = 0.05


class MaskQueries(Segmenter):
    """MaskFormer and Mask2Former, with their processor's instance segmentation."""

    postprocess = {"min_score": COMPARED_SCORE}

    def run(self, items: Sequence[Any]) -> list[Any]:
        """The objects that a bundle would serve."""
        return [self._entries(*each, SERVED_SCORE) for each in self._each(items)]

    def answer(self, item: Any) -> Expected:
        """The objects, whose masks the processor enlarges from its grid to the nearest cell."""
        ((outputs, (height, width)),) = self._each([item])
        entries = self._entries(outputs, (height, width), COMPARED_SCORE)
        grid = self._grid(outputs)
        reach = 1 + int(max(height / grid[0], width / grid[1]) / 2)
        return Objects(entries, (width, height), COMPARED_SCORE, mask_reach=reach)

    def _each(self, items: Sequence[Any]) -> list[tuple[Any, tuple[int, int]]]:
        """Each image's own outputs, with its height and width."""
        outputs, sizes = self.outputs(items)
        keys = [key for key in outputs if key.endswith("logits") or key.startswith("pred_")]
        return [
            (type(outputs)(**{key: outputs[key][at : at + 1].float() for key in keys}), size)
            for at, size in enumerate(sizes)
        ]

    def _grid(self, outputs: Any) -> Sequence[int]:
        return outputs.masks_queries_logits.shape[-2:]

    def _entries(self, outputs: Any, size: tuple[int, int], least: float) -> list[Any]:
        (found,) = self.processor.post_process_instance_segmentation(
            outputs, threshold=least, target_sizes=[size], return_binary_maps=True
        )
        return [
            {"class": each["label_id"], "score": each["score"], "mask": (mask > 0).cpu().numpy()}
            for each, mask in zip(found["segments_info"], found["segmentation"], strict=False)
        ]


class BoxQueries(MaskQueries):
    """DETR and its kin: the processor's boxes, each with its own query's mask."""

    remark = "Each box was compared with its own query's mask, which may overlap another's."

    def _grid(self, outputs: Any) -> Sequence[int]:
        return (10**6, 10**6)  # Both sides enlarge a mask bilinearly.

    def _entries(self, outputs: Any, size: tuple[int, int], least: float) -> list[Any]:
        (found,) = self.processor.post_process_object_detection(outputs, least, [size])
        boxes, scale = found["boxes"], outputs.pred_boxes.new_tensor(size[::-1] * 2)
        centred = torch.cat([boxes[:, :2] + boxes[:, 2:], 2 * (boxes[:, 2:] - boxes[:, :2])], 1) / 2
        queries = (centred[:, None] / scale - outputs.pred_boxes[0]).abs().sum(2).argmin(1)
        entries = []
        for at, query in enumerate(queries):
            logits = outputs.pred_masks[:, query][None]
            mask = torch.nn.functional.interpolate(logits, size, mode="bilinear")[0, 0] > 0
            entry = {"class": int(found["labels"][at]), "score": float(found["scores"][at])}
            entries.append(entry | {"box": boxes[at].cpu().numpy(), "mask": mask.cpu().numpy()})
        return entries
