"""A checkpoint or an ONNX export in Ultralytics, whose `predict` gives the answers."""

import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from onnx import ModelProto, TensorProto
from PIL import Image

from trtforge.compiler.graph import files
from trtforge.core.tensors import Array, Arrays
from trtforge.ingest.libraries.answers import Expected, Scores
from trtforge.ingest.libraries.images import ImageLibrary
from trtforge.ingest.libraries.library import Request
from trtforge.ingest.libraries.objects import Objects
from trtforge.ingest.sources.yolo import TASKS
from trtforge.ingest.sources.yolo.user_copy import open_model
from trtforge.tasks.detection.layouts import MAX_IOU, MOST_BOXES

COMPARED_SCORE = 0.05
CELL = 3
"""Its older releases crop a mask by whole cells, and so misplace it by up to so many pixels."""
LONGEST_MASK = 1024
"""The library holds all masks at the image's size, which for a large photo would not fit."""


class Ultralytics(ImageLibrary):
    """Any of its five tasks, in the user's own copy."""

    package = "ultralytics"

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        file, info = Path(request.source.source).expanduser(), request.info
        task = next(key for key, name in TASKS.items() if name == info.task)
        if file.suffix.lower() != ".onnx":
            # It drops apostrophes from a checkpoint's path, and reads yolov5n.pt as yolov5nu.pt.
            # It then tries to download the file that it misses, even when told to stay offline.
            self._scratch = tempfile.TemporaryDirectory()
            file = shutil.copyfile(file, Path(self._scratch.name) / "model.pt")
        self._model = open_model(file, task, info.postprocess.get("box_units") == "fractions")
        self._options: dict[str, Any] = {"rect": bool(info.stride), "device": request.device}
        self._options |= {"imgsz": list(info.default_sizes.values())} if info.default_sizes else {}
        self._options |= {} if request.device == "cpu" else {"half": True}
        if file.suffix.lower() == ".onnx":
            self._batch, channels = self._inspect(files.load(file, weights=False))
        else:
            self._batch, channels = 1, self._model.model.yaml.get("channels")
        self.mode = "L" if channels == 1 else "RGB"
        if task != "classify":
            max_iou = info.postprocess.get("max_iou", MAX_IOU)
            self.postprocess = {"min_score": COMPARED_SCORE, "max_iou": max_iou}
        self._predict(Image.new(self.mode, (64, 64)))
        self.network = self._model.predictor.model

    def _inspect(self, model: ModelProto) -> tuple[int, Any]:
        """Return the batch size that a file needs, and its channels."""
        is_half = any(each.data_type == TensorProto.FLOAT16 for each in model.graph.initializer)
        if is_half or any("Quantize" in node.op_type for node in model.graph.node):
            self.most_answers = 0
            self.remark = "The file does not run in fp32, so only its inputs were compared."
        batch, channels, *_ = model.graph.input[0].type.tensor_type.shape.dim
        return batch.dim_value or 1, channels.dim_value

    @property
    def name(self) -> str:
        """Its module has the version, since several distributions install that."""
        import ultralytics

        return f"{self.package} {ultralytics.__version__}"

    def adapt(self, item: Any) -> Any:
        """A segmenter's image is made small. A strip is cut to what the engine need not pad."""
        image, info = self.image(item), self.request.info
        if info.stride:
            longest = int(
                min(image.size) * min(s.max / s.min for s in info.default_ranges.values())
            )
            image = image.crop((0, 0, min(image.width, longest), min(image.height, longest)))
        if info.task == "instance-segmentation":
            (image := image.copy()).thumbnail((LONGEST_MASK, LONGEST_MASK))
        return image

    def run(self, items: Sequence[Any]) -> object:
        """The results of `predict`, as arrays on the host."""
        sources = [str(item) if isinstance(item, Path) else item for item in items]
        found = self._model.predict(sources, batch=len(items), verbose=False, **self._options)
        return [each.cpu().numpy() for each in found]

    def inputs(self, item: Any) -> Arrays:
        """Those of one image, though a file may take only a batch of its copies."""
        return {"input": super().inputs(item)["input"][:1]}

    def answer(self, item: Any) -> Expected:
        """The probability of each class, or the objects."""
        result = self._predict(image := self.image(item)).cpu().numpy()
        if result.probs is not None:
            return Scores(result.probs.data)
        found = result.boxes if result.obb is None else result.obb
        parts = {"box": found.xyxy} if result.obb is None else {"corners": found.xyxyxyxy}
        if result.masks is not None:
            parts["mask"] = result.masks.data > 0
        if result.keypoints is not None:
            parts["keypoints"] = result.keypoints.data
        entries = [
            {"class": int(number), "score": float(score)} | {k: v[at] for k, v in parts.items()}
            for at, (number, score) in enumerate(zip(found.cls, found.conf, strict=True))
        ]
        # Its releases differ in how they round the way back from the input. With little padding
        # it finds the scale from the input's rounded short side, which magnifies that rounding.
        info = self.request.info
        scale = max(image.size) / min(info.default_sizes.values(), default=640)
        slack = scale * (max(1, max(image.size) / min(image.size) / 2) if info.stride else 1)
        return Objects(entries, image.size, COMPARED_SCORE, MOST_BOXES, slack, int(CELL * scale))

    def answer_from(self, item: Any, pixels: Array) -> Expected:
        """Its predictor is given these pixels in place of its own."""
        predictor = self._model.predictor
        tensor = torch.from_numpy(pixels.astype(np.float32).repeat(self._batch, 0))
        predictor.preprocess = lambda images: tensor
        try:
            return self.answer(item)
        finally:
            del predictor.preprocess

    def _predict(self, image: Image.Image) -> Any:
        pixels = np.ascontiguousarray(np.atleast_3d(np.asarray(image))[..., ::-1])  # It takes BGR.
        options = {"conf": COMPARED_SCORE, "retina_masks": True, "verbose": False} | self._options
        return self._model.predict([pixels] * self._batch, **options)[0]
