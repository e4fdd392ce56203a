"""A depth for each pixel, judged by its relative error."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any

import numpy as np
from PIL import Image

from trtforge.core.config.data import Range
from trtforge.core.config.fields import AnyCase, Positive
from trtforge.core.errors import TrtforgeError, listed
from trtforge.core.tensors import Array, Arrays
from trtforge.tasks.data import TaskData
from trtforge.tasks.dense import DenseMetadata, DenseTask
from trtforge.tasks.depth import labels, scores
from trtforge.tasks.depth.scores import DepthType
from trtforge.tasks.item import Item, Window
from trtforge.tasks.modalities.drawing import Difference, heat_map, marked_pixels, shrunk
from trtforge.tasks.modalities.image_files import image_size
from trtforge.tasks.modalities.tiles import align, blended
from trtforge.tasks.readers.label_images import label_files, packed, unpacked
from trtforge.tasks.task import Answer, OutputOptions, Scale

SIDES = Range(min=56, opt=512, max=1024)
VISIBLE = 0.01
"""The report marks the pixels whose depth moved by more than this share."""
SCORED_AS = {
    "metric": "Depths are scored as the model gives them.",
    "relative": "Each answer is scaled and shifted to fit its label before it is scored.",
    "inverse": "The model gives inverse depth. Each answer is scaled and shifted to fit the "
    "inverse of its label before it is scored.",
}


class DepthOptions(OutputOptions):
    """What the model's values are, and what the labels' are."""

    depth_type: Annotated[DepthType, AnyCase] | None = None
    depth_scale: Positive | None = None
    """What a label holds for a depth of 1, such as 1000 for millimetres and a model in metres."""


class DepthMetadata(DenseMetadata):
    """Also what the model's source says of its depths."""

    is_metric: bool | None = None


class Depth(DenseTask):
    """An answer is an array of the model's own values, at the image's size."""

    role, heads = "depth", {"ForDepthEstimation": ["predicted_depth"]}
    resizes_whole_image = True
    Options, Metadata = DepthOptions, DepthMetadata
    options: DepthOptions
    metadata: DepthMetadata
    scales = {
        "abs_rel": Scale(0.005, lower_is_better=True, is_fraction=False),
        "delta1": Scale(0.01),
    }
    likely_settings = ("postprocess.depth_type", "postprocess.depth_scale")

    @classmethod
    def default_sides(cls, metadata: Mapping[str, Any]) -> dict[str, Range]:
        """The same for both."""
        return {"height": SIDES, "width": SIDES}

    def decode(self, outputs: Sequence[Arrays], abouts: Sequence[Any]) -> Answer:
        """Unless depth is metric, each tile has a scale of its own, so tiles are aligned first."""
        tiles, size = list(map(self.tile, outputs, abouts)), self.answer_size(abouts[0])
        if tiles[1:] and self.options.depth_type != "metric":
            align(tiles, size)
        depths = np.empty(size[::-1], np.float32)
        for rows, values in blended(tiles, size):
            depths[rows] = values[..., 0]
        return depths

    def gpu_postprocessor(self) -> Any:
        """As `Task` says."""
        from trtforge.tasks.gpu.maps import DepthPostprocessor

        return DepthPostprocessor

    def draw(self, image: Image.Image, answer: Any) -> Image.Image:
        """The depths in colours, from dark for the least to bright for the greatest."""
        return heat_map(answer)

    def read(self, data: TaskData) -> Iterator[Item]:
        """Images, and a folder with a depth map for each."""
        items, options = data.images(), self.options
        self.find_output(items[0], data, [1], ["disp", "out"])
        if self.metadata.is_metric:
            options.depth_type = options.depth_type or "metric"
        advice = "To have the model see it whole, set `preprocess: {resize: stretch}`."
        self.note_tiles(data, "" if self.metadata.resizing else advice)
        if not (data.labels and data.labelled):
            yield from items
            return
        files = label_files(items, data, labels.SUFFIXES, "depth map")
        items, empty = [item for item in items if item.name in files], list[str]()

        def opened(item: Item) -> Array:
            return labels.open_depths(files[item.name], image_size(item.value), data)

        pairs = []
        for item, outputs, frame in self.survey(items, data):
            tile, truth = self.tile(outputs, frame), opened(item)
            if part := tile.at(*map(range, frame.image)):
                pairs.append((part[1][..., 0], truth[part[0]]))
        may_be_metric = self.metadata.is_metric is not False
        kind, unit = labels.settle(pairs, options.depth_type, options.depth_scale, may_be_metric)
        options.depth_type = kind
        if kind == "metric":
            labels.check_one_format(files.values())
        data.note(SCORED_AS[kind] + f" The labels were divided by {unit:g}." * (unit != 1))
        for item in items:
            if (truth := opened(item)).any():
                yield Item(**vars(item) | {"label": packed(truth / np.float32(unit))})
            else:
                empty.append(item.name)
        if len(empty) == len(items):
            raise TrtforgeError(
                f"the depth maps in {data.labels} hold no depth above 0.",
                "Give depths, or set `labels: none`.",
            )
        if empty:
            data.note(f"Skipped {len(empty)} images whose depth map is empty: {listed(empty, 4)}.")

    def tally(self, answer: Answer, label: Any) -> Any:
        """The image's two scores, and the `abs_rel` of one depth for all its pixels."""
        if isinstance(label, str):
            return scores.against_label(
                answer, unpacked(label), self.options.depth_type or "metric"
            )
        return scores.against_reference(answer, label)

    def score(self, tallies: Any) -> dict[str, float]:
        """The means over the images."""
        return dict(zip(self.scales, tallies.mean(0).tolist(), strict=False))

    def skill(self, tallies: Any) -> float | None:
        """Against a model that gives each image one depth, which is the median of its label."""
        error, _, flat = tallies.mean(0)
        return 1 - error / flat if flat else None

    def written(self, label: Any) -> Any:
        """An array of depths, with 0 where none was measured."""
        return unpacked(label)

    def show(self, answers: Sequence[Answer], windows: Sequence[Window]) -> Image.Image:
        """The depths in colours."""
        return shrunk(heat_map(answers[0]))

    def show_difference(self, expected: Answer, actual: Answer, window: Window) -> Difference:
        """The reference's depths, with the pixels that moved."""
        moved = scores.relative_errors(actual, expected) > VISIBLE
        return marked_pixels(self.show([expected], [window]), moved)
