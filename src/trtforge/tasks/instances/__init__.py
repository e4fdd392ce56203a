"""Objects in an image, each with a mask of its pixels, judged by COCO's mean precision.

A YOLO head ends with coefficients, which weigh an output of prototypes. In any other layout each
candidate has a mask of its own, and its row ends with that mask's number.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageFilter

from trtforge.core.errors import TrtforgeError, explained
from trtforge.core.tensors import Array, Arrays, is_float
from trtforge.tasks.activation import are_in_unit_range
from trtforge.tasks.data import TaskData
from trtforge.tasks.decisions import Compared, Decisions
from trtforge.tasks.detection import Detection, Entry, Ink, geometry, layouts
from trtforge.tasks.detection.decoding import Objects
from trtforge.tasks.detection.pairs import Pairs
from trtforge.tasks.detection.settings import BoxMetadata
from trtforge.tasks.instances import masks, run_lengths
from trtforge.tasks.item import Item
from trtforge.tasks.modalities.images import Frame
from trtforge.tasks.task import Answer, Scale, Used

CHANGED_SHARE = 0.1
"""A mask has changed if this share of it has."""
ON_THE_EDGE = 0.1
"""A logit that is under this share of its mask's usual size may fall either way."""
FEW_CELLS = 8  # So many cells of the grid are a speck, even beside a tiny mask.
MOST_MEASURED = 32
TINT = 110
LOOKED_AT = 8
RATED_AT = (384, 384)
LEAST_COUNT = 1e-4  # Under one pixel in all of a mask's rows, and yet a number of 16 bits.


class InstanceMetadata(BoxMetadata):
    """That of a detector, and how its masks are read."""

    mask_level: float = 0
    """A pixel over this belongs to its mask: 0 for logits, and a half for probabilities."""


class InstanceSegmentation(Detection):
    """Its masks are in COCO's run-length form, at the image's size."""

    heads = dict.fromkeys(
        ("ForSegmentation", "RfDetrForInstanceSegmentation"), ("logits", "pred_boxes", "pred_masks")
    )
    named_heads = dict.fromkeys(
        ("Mask2FormerForUniversalSegmentation", "MaskFormerForInstanceSegmentation"),
        ("logits", "masks", "mask_scores"),
    )
    scales = {"mask_map": Scale(0.01), "map": Scale(0.01)}
    part, decides = "masks", "the objects"
    Metadata = InstanceMetadata
    metadata: InstanceMetadata

    @property
    def has_prototypes(self) -> bool:
        """Whether a mask is a weighted sum of planes, cut to its box, and not a plane itself."""
        return self.options.layout in layouts.YOLO

    def planes(self, outputs: Arrays) -> Array:
        """The prototypes, or each candidate's logits, as `[planes, height, width]`."""
        found = self.output("masks", outputs)
        found = found.reshape(-1, *found.shape[-2:])
        return found - np.float32(self.metadata.mask_level) if self.metadata.mask_level else found

    def mask(self, row: Array, found: Objects) -> masks.Window:
        """The mask of one of the rows that were found."""
        assert found.planes is not None
        if self.has_prototypes:
            box = row[:4].clip(0, np.tile(found.frame.image, 2))
            return masks.from_prototypes(found.planes, row[6:], box, found.frame)
        return masks.from_plane(found.planes[int(row[6])], found.frame)

    def objects(self, outputs: Arrays, about: Any, min_score: float) -> Objects:
        """Where the model gives no boxes, each is the one around its mask."""
        found = super().objects(outputs, about, min_score)
        found = found._replace(planes=self.planes(outputs))
        for row in () if "boxes" in self.preprocessing.outputs else found.rows:
            row[:4] = self.mask(row, found).box()
        return found

    def entries(self, rows: Array, found: Objects) -> list[dict[str, Any]]:
        """An object whose mask has no pixel is left out."""
        windows = (self.mask(row, found) for row in rows)
        return [
            entry | {"mask": window.run_lengths(found.frame)}
            for entry, window in zip(super().entries(rows, found), windows, strict=True)
            if window.pixels.any()
        ]

    @classmethod
    def exported(cls, result: Any, names: Sequence[str]) -> tuple[Any, ...]:
        """A mask's quality is found inside the engine, at the size at which its processor does."""
        if "mask_scores" not in names:
            return super().exported(result, names)
        from torch.nn.functional import interpolate

        logits = planes = result.masks_queries_logits
        if type(result).__name__.startswith("Mask2Former"):
            logits = interpolate(planes, RATED_AT, mode="bilinear")
        # A sum over a whole mask would overflow 16 bits, so these are means of its rows' sums.
        inside = (logits > 0).float()
        total, count = (each.sum(3).mean(2) for each in (logits.sigmoid() * inside, inside))
        quality = total / count.clamp(min=LEAST_COUNT)
        return result.class_queries_logits, planes, quality

    def gpu_postprocessor(self) -> Any:
        """As `Task` says. Boxes that lie around their masks are left to the CPU."""
        from trtforge.tasks.gpu.masks import MaskPostprocessor

        return MaskPostprocessor if "boxes" in self.preprocessing.outputs else None

    def find_parts(self, outputs: Arrays, classes: int | None) -> None:
        """The one output of four axes holds the prototypes or the masks."""
        planes = self.find("masks", outputs, lambda a: is_float(a.dtype) and a.ndim == 4, ["proto"])
        others = [array for array in outputs.values() if array.ndim != 4]
        tables = [array for array in others if array.ndim == 3]
        if any(a.shape[-1:] == (4,) for a in others) and (tables[1:] or others[2:]):
            return
        if tables and tables[0].shape[1] == planes.shape[1]:
            self._find_mask_queries(outputs, planes.shape[1])
        else:
            self.metadata.extra = planes.shape[1]

    def _find_mask_queries(self, outputs: Arrays, count: int) -> None:
        """Class logits, masks, and perhaps each mask's quality, as MaskFormer gives them."""
        width = self.find("scores", outputs, lambda a: a.ndim == 3, ["class"]).shape[2]
        if "mask_scores" in outputs:
            self.find("quality", outputs, lambda a: a.shape == (1, count), ["mask_scores"])
        named = len(self.preprocessing.classes)
        if named not in (0, width, width - 1):
            raise self.misfit(f"{named} classes are named", outputs)
        own = {"layout": "queries", "box_format": "xyxy", "box_units": "fractions"}
        self.fix_options(own, "masks and no boxes")
        self.options.scores = self.options.scores or "logits"
        self.metadata.no_object = named != width
        self.metadata.count = width - self.metadata.no_object

    def settle(self, data: TaskData, items: Sequence[Item], labels: Any) -> None:
        """Also decide whether a candidate's own mask holds logits or probabilities."""
        super().settle(data, items, labels)
        if self.has_prototypes:
            return
        runs = (data.run(item.value) for item in items[:LOOKED_AT])
        outputs = next((each for each in runs if self.output("masks", each).any()), None)
        if outputs is None:
            raise TrtforgeError(
                f"the model gives no mask for the first {LOOKED_AT} images.", "Check `preprocess`."
            )
        found = self.output("masks", outputs)
        self.metadata.mask_level = 0.5 if are_in_unit_range(found) else 0
        width, height = self.encode(items[0].value, lambda _: None)[0].about.input
        is_small = 4 * found.shape[-2] * found.shape[-1] < width * height
        if self.options.layout == "lists" and is_small:
            raise self.misfit("each of its masks may cover its box, and not the image", outputs)

    def coco_fields(self, annotation: Mapping[str, Any], size: tuple[int, int]) -> dict[str, Any]:
        """Its mask, from polygons or from run lengths."""
        from trtforge.tasks.instances.overlaps import as_run_lengths

        way_out = "Give polygons or run lengths, or set `task: detection` for the boxes alone."
        if not (given := annotation.get("segmentation")):
            raise TrtforgeError("it has no `segmentation`.", way_out)
        with explained("cannot read its `segmentation`.", way_out):
            if isinstance(given, list):
                given = [each.ravel().tolist() for each in geometry.coco_polygons(given)]
            elif tuple(given["size"][::-1]) != size:
                raise ValueError(f"its size is {given['size']}, and not its image's")
            mask = as_run_lengths(given, size)
            if not isinstance(given, list):
                run_lengths.decode(mask)  # This fails unless the runs fill the image.
        return {"mask": mask}

    def yolo_fields(self, values: Sequence[float], size: tuple[int, int]) -> dict[str, Any]:
        """Its polygon, and the box around that."""
        if len(values) < 6 or len(values) % 2:
            raise TrtforgeError(
                "this is no polygon.",
                "Write: class, and then x and y of three points or more. For labels that are "
                "boxes, set `task: detection`.",
            )
        points = geometry.yolo_polygon(values, size)
        return {"box": geometry.bounds(points), "polygon": points.ravel().tolist()}

    def used(self, actual: Arrays, expected: Arrays, about: Any) -> Used:
        """Also the logits of the best of those candidates' masks."""
        pairs = self.pairs(actual, expected)
        rows = np.flatnonzero(pairs.in_both())
        best = rows[np.argsort(-pairs.theirs.probabilities[rows].max(1, initial=0))]
        window = Compared(actual, expected, about)
        ours, theirs, counts = self._logits(pairs, best[:MOST_MEASURED], window)
        return pairs.used() | {self.preprocessing.outputs["masks"]: (ours[counts], theirs[counts])}

    def decisions(self, windows: Sequence[Compared]) -> Decisions:
        """A candidate whose mask has changed counts as one that has moved."""
        actual, expected, about = windows[0]
        pairs = self.pairs(actual, expected)
        changed, rows = np.zeros(len(pairs.theirs.boxes)), np.flatnonzero(pairs.in_both())
        for start in range(0, len(rows), MOST_MEASURED):
            some = rows[start : start + MOST_MEASURED]
            ours, theirs, counts = self._logits(pairs, some, windows[0])
            usual = (abs(theirs) * counts).sum(1) / counts.sum(1).clip(1)
            flips = ((ours > 0) != (theirs > 0)) & counts
            flips &= abs(theirs) > ON_THE_EDGE * usual[:, None]
            union = (((ours > 0) | (theirs > 0)) & counts).sum(1)
            changed[some] = flips.sum(1) / (union + FEW_CELLS)
        return pairs.decisions(Frame(*about).input, changed * (changed > CHANGED_SHARE))

    def _logits(self, pairs: Pairs, rows: Array, window: Compared) -> tuple[Array, Array, Array]:
        """Some candidates' masks from the engine and the reference, and the cells that count."""
        sides = (pairs.ours, window.actual), (pairs.theirs, window.expected)
        grid, size = self.planes(window.expected).shape[1:], Frame(*window.about).input
        flat = [(s.extras[rows], self.planes(o).reshape(-1, grid[0] * grid[1])) for s, o in sides]
        if self.has_prototypes:
            ours, theirs = (coefficients @ planes for coefficients, planes in flat)
            boxes = layouts.corners(self, pairs.theirs.boxes[rows], size)
            return ours, theirs, masks.cells_in(boxes, grid, size).reshape(theirs.shape)
        if not all(len(planes) for _, planes in flat):  # A list may be empty.
            flat = [(numbers, np.zeros((len(pairs.theirs.boxes) + 1, 1))) for numbers, _ in flat]
        ours, theirs = (planes[numbers[:, 0].astype(int)] for numbers, planes in flat)
        return ours, theirs, np.ones(theirs.shape, bool)

    def label_fields(self, row: Array, found: Objects) -> dict[str, Any]:
        """Its mask. An empty one would match nothing, so its box then stands in for it."""
        window = self.mask(row, found)
        fields = {"mask": window.run_lengths(found.frame)}
        return fields if window.pixels.any() else fields | {"is_empty": True}

    def tally(self, answer: Answer, label: Any) -> Any:
        """The image's matches by their masks, and by their boxes."""
        from trtforge.tasks.detection.precision import match
        from trtforge.tasks.instances import overlaps

        def mask_of(row: Array) -> Any:
            return self.mask(row, answer).run_lengths(answer.frame)

        if self.has_prototypes and label and "polygon" in label[0]:
            found = overlaps.on_grid(answer, label)
        else:
            found = overlaps.in_image(answer, label, mask_of, self.has_prototypes)
        for at in (at for at, each in enumerate(label) if each.get("is_empty")):
            found[:, at] = geometry.box_overlaps(answer.scored, np.array(label[at]["box"]))
        matches = match(answer.scored, label, self.most_scored(label), found)
        return {"mask_map": matches} | super().tally(answer, label)

    def draw_entry(
        self, image: Image.Image, entry: Entry, scale: float, ink: Ink, caption: str, width: int
    ) -> None:
        """Its mask's outline. Unless the line is thin, the mask is also tinted, and boxed."""
        whole = Image.fromarray(run_lengths.decode(entry["mask"]).astype(np.uint8) * 255)
        mask = whole.resize(image.size, Image.Resampling.NEAREST)
        if width > 1:
            image.paste(ink, mask=mask.point(lambda level: level and TINT))
            super().draw_entry(image, entry, scale, ink, caption, 1)
        image.paste(ink, mask=mask.filter(ImageFilter.FIND_EDGES))

    def has_changed(self, before: Array, expected: Objects, after: Array, actual: Objects) -> bool:
        """Whether its mask has."""
        first, second = (
            run_lengths.decode(self.mask(row, found).run_lengths(found.frame))
            for row, found in ((before, expected), (after, actual))
        )
        return bool(np.sum(first != second) > CHANGED_SHARE * np.sum(first | second))
