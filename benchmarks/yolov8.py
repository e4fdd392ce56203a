"""A small detector with the layers and the raw head of a YOLOv8 export, with seeded weights."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from detectors import SIDE, photos
from PIL import Image
from torch import nn
from torchvision.ops import batched_nms, box_convert

NAMES = {0: "cat", 1: "cup", 2: "flag"}
WIDTH, BINS, STRIDES = 16, 16, (8, 16, 32)


def unit(inputs: int, size: int = 3, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, WIDTH, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(WIDTH, momentum=None), nn.SiLU())


class Block(nn.Module):
    """Half of its channels go through a residual pair, and all are joined again."""

    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.first, self.last = unit(inputs, 1), unit(2 * WIDTH, 1)
        self.pair = nn.Sequential(unit(WIDTH // 2), unit(WIDTH))

    def forward(self, x: Any) -> Any:
        plain, deep = self.first(x).chunk(2, 1)
        return self.last(torch.cat([plain, deep, self.pair(deep) + deep.repeat(1, 2, 1, 1)], 1))


class Detector(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(unit(3, stride=2), unit(WIDTH, stride=2))
        self.down = nn.ModuleList(nn.Sequential(unit(WIDTH, 3, 2), Block(WIDTH)) for _ in STRIDES)
        self.pool, self.pooled = nn.MaxPool2d(5, 1, 2), unit(4 * WIDTH, 1)
        self.grow, self.up = (
            nn.Upsample(scale_factor=2),
            nn.ModuleList(Block(2 * WIDTH) for _ in "ab"),
        )
        self.heads = nn.ModuleList(
            nn.Sequential(unit(WIDTH), nn.Conv2d(WIDTH, 4 * BINS + len(NAMES), 1)) for _ in STRIDES
        )
        self.mean_bin = nn.Conv2d(BINS, 1, 1, bias=False)
        self.mean_bin.weight.data = torch.arange(float(BINS)).view(1, BINS, 1, 1)
        cells = [
            (x + 0.5, y + 0.5, s) for s in STRIDES for y, x in np.ndindex(SIDE // s, SIDE // s)
        ]
        self.anchors, self.strides = map(nn.Buffer, torch.tensor(cells).T[None].split([2, 1], 1))

    def forward(self, images: Any) -> Any:
        levels = [self.stem(images)]
        for down in self.down:
            levels.append(down(levels[-1]))
        pyramid = [levels.pop()]
        for _ in range(3):
            pyramid.append(self.pool(pyramid[-1]))
        merged = [self.pooled(torch.cat(pyramid, 1))]
        for up in self.up:
            merged.insert(0, up(torch.cat([self.grow(merged[0]), levels.pop()], 1)))
        cells = torch.cat([h(x).flatten(2) for h, x in zip(self.heads, merged, strict=True)], 2)
        bins, logits = cells.split([4 * BINS, len(NAMES)], 1)
        chances = bins.view(images.shape[0], 4, BINS, -1).transpose(1, 2).softmax(1)
        before, after = self.mean_bin(chances).view(images.shape[0], 4, -1).chunk(2, 1)
        low, high = self.anchors - before, self.anchors + after
        boxes = torch.cat([(low + high) / 2, high - low], 1) * self.strides
        return torch.cat([boxes, logits.sigmoid()], 1)


@torch.no_grad()
def yolov8(folder: Path, count: int = 16) -> dict[str, str]:
    """The file, some photos, and the model's own three best boxes in each as their labels."""
    torch.manual_seed(0)
    model, images = Detector(), photos(count).mul(255).round()
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.weight *= 0.5
            layer.bias += 0.5
    for _, last in model.heads:
        last.weight[-len(NAMES) :] *= 5
        last.bias[-len(NAMES) :] = -5
    model(images / 255)  # For the batch norms.
    file, pictures, labels = folder / "yolov8.onnx", folder / "images", folder / "labels"
    for each in (pictures, labels):
        each.mkdir(parents=True)
    for number, head in enumerate(model.eval()(images / 255).transpose(1, 2)):
        Image.fromarray(images[number].permute(1, 2, 0).byte().numpy()).save(
            pictures / f"{number}.png"
        )
        corners, (scores, classes) = box_convert(head[:, :4], "cxcywh", "xyxy"), head[:, 4:].max(1)
        best = batched_nms(corners, scores, classes, 0.7)[:3]
        shares = box_convert(corners[best].clip(0, SIDE), "xyxy", "cxcywh") / SIDE
        np.savetxt(labels / f"{number}.txt", torch.column_stack([classes[best], shares]), "%g")
    options = {"input_names": ["images"], "output_names": ["output0"], "opset_version": 17}
    axes = {"images": {0: "batch"}, "output0": {0: "batch"}}
    torch.onnx.export(model, (images[:1],), file, dynamo=False, dynamic_axes=axes, **options)
    onnx.helper.set_model_props(graph := onnx.load(file), {"names": str(NAMES)})
    onnx.save(graph, file)
    return {"source": str(file), "task": "detection", "data": str(pictures), "labels": str(labels)}
