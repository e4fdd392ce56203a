"""Objects with their masks, which the GPU assembles and writes in COCO's run-length form."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from trtforge.core.tensors import Array, Arrays
from trtforge.tasks.gpu.base import Pending
from trtforge.tasks.gpu.boxes import BoxPostprocessor
from trtforge.tasks.instances import run_lengths

MASK_THREADS, NO_ROOM = 256, -1  # These follow masks.cu.
MASKS_AT_ONCE = 32  # Of each image.
FIRST_ROOM, MOST_ROOM = 2**20, 2**26  # In letters, for all the masks of a batch.
NEAR_ZERO = 4
"""So many pixels of a mask may have logits so near zero that the order of a sum decides."""


class MaskPostprocessor(BoxPostprocessor):
    """Each box with its mask."""

    sources = ("boxes", "masks")
    _room = FIRST_ROOM

    def queue_rows(self, job: int, outputs: Arrays) -> None:
        """As `BoxPostprocessor` says."""
        super().queue_rows(job, outputs)
        workspace, planes = self.workspace, outputs["masks"]
        planes = planes.reshape(self.batch, -1, *planes.shape[-2:])
        blocks = min(MASKS_AT_ONCE, self.most)
        spans, self._spans = workspace.buffer("spans", np.int32, (self.batch, self.most, 2))
        self._address, self._letters = workspace.buffer("letters", np.uint8, (self._room,))
        own = workspace.job(
            "MaskJob",
            boxes=job,
            planes=planes,
            has_prototypes=self.task.has_prototypes,
            level=self.task.metadata.mask_level,
            logits=workspace.scratch("logits", 4 * self.batch * blocks * planes[0, 0].size),
            room=self._room,
            edges=workspace.scratch("edges", 4 * self._room),
            letters=self._address,
            spans=spans,
            edges_taken=0,
            letters_taken=0,
        )
        self.launch("write_masks", blocks * MASK_THREADS, own, block=MASK_THREADS)
        workspace.stream.copy(self._spans.ctypes.data, spans, self._spans.nbytes)

    def answers(self, images: Array) -> list[Pending] | None:
        """As `GpuPostprocessor` says."""
        spans = [self._spans[at, :n].copy() for at, n in enumerate(images["kept"].tolist())]
        every = np.concatenate(spans)
        if NO_ROOM in every[:, 1]:
            if self._room >= MOST_ROOM:
                return None
            self._room *= 4
            return self.repeat()
        size = int(every.sum(1).max(initial=0))
        self.workspace.stream.copy(self._letters.ctypes.data, self._address, size)
        self.workspace.stream.wait()
        text, boxes = str(self._letters[:size].data, "latin-1"), super().answers(images) or ()
        return [
            partial(_with_masks, *own, text)
            for own in zip(boxes, spans, images["image"].tolist(), strict=True)
        ]

    @classmethod
    def is_same(cls, ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> bool:
        """As `BoxPostprocessor` says."""
        if not super().is_same(ours, theirs) or ours["mask"]["size"] != theirs["mask"]["size"]:
            return False
        masks = (run_lengths.decode(each["mask"]) for each in (ours, theirs))
        return ours["mask"] == theirs["mask"] or bool(np.not_equal(*masks).sum() <= NEAR_ZERO)


def _with_masks(boxes: Pending, spans: Array, size: list[int], text: str) -> list[dict[str, Any]]:
    """An object whose mask has no pixel is left out."""
    return [
        entry | {"mask": {"size": size[::-1], "counts": text[start : start + length]}}
        for entry, (start, length) in zip(boxes(), spans.tolist(), strict=True)
        if length
    ]
