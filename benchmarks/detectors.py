"""torchvision's detectors with their NMS, as ONNX files with seeded weights and data."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from skimage import data, transform
from torchvision.models import detection

SIDE = 320
PHOTOS = ("astronaut", "coffee", "chelsea", "rocket")


def photos(count: int) -> torch.Tensor:
    """Seeded crops, as floats from 0 to 1."""
    random, crops = np.random.default_rng(0), []
    for number in range(count):
        photo = getattr(data, PHOTOS[number % len(PHOTOS)])()
        side = int(min(photo.shape[:2]) * random.uniform(0.5, 1))
        top, left = (random.integers(size - side + 1) for size in photo.shape[:2])
        crops.append(transform.resize(photo[top : top + side, left : left + side], (SIDE, SIDE)))
    return torch.tensor(np.array(crops), dtype=torch.float32).permute(0, 3, 1, 2).contiguous()


def seeded(name: str) -> Any:
    """Its batch norms have seen photos, or every layer would shrink its input towards nothing."""
    torch.manual_seed(0)
    if name == "ssdlite":
        model = detection.ssdlite320_mobilenet_v3_large(weights_backbone=None)
    else:
        sizes = {"min_size": SIDE, "max_size": SIDE, "box_score_thresh": 0.02}
        model = detection.fasterrcnn_resnet50_fpn(weights_backbone=None, **sizes)
    model.eval()
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.train().momentum = None
            layer.weight.data *= 0.3
            layer.bias.data += 0.5
    with torch.no_grad():
        model(photos(8))
    return model.eval()


def write(name: str, batch: int, folder: Path, samples: int = 32) -> None:
    """`net.onnx`, which has three outputs for each image of its batch, and `samples.npz`."""
    images = photos(samples)
    names = [f"{part}_{n}" for n in range(batch) for part in ("boxes", "scores", "labels")]
    options = {"input_names": ["images"], "output_names": names, "opset_version": 17}
    torch.onnx.export(seeded(name), (images[:batch],), folder / "net.onnx", dynamo=False, **options)
    np.savez(folder / "samples.npz", images=images.numpy())
