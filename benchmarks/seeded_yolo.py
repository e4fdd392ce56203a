"""Seeded Ultralytics models that find objects, for want of trained ones.

    python benchmarks/seeded_yolo.py IMAGES FOLDER yolo11n yolo11n-seg --size 640

A fresh network's scores are all alike. Here its batch norms are fitted to some images, its boxes
are made small, and its scores are spread and then shifted until an image has about OBJECTS.
"""

import argparse
import os
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps

os.environ |= {"YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "false", "YOLO_VERBOSE": "false"}

OBJECTS = 18
SURE_LOGIT = -1.1  # That of a score of 0.25.
SPREAD = 2.0


def seeded(name, size, images, file, classes=None, objects=OBJECTS):
    """Save a checkpoint of the architecture `name`, such as yolo11n-pose, and return its file."""
    import ultralytics

    torch.manual_seed(0)
    kind = ultralytics.RTDETR if "rtdetr" in name else ultralytics.YOLO
    model = kind(f"{name}.yaml")
    if classes:
        model.model = type(model.model)(model.model.yaml, nc=classes, verbose=False)
    network, batch = model.model, pixels(images, size)
    with torch.no_grad():
        fit_norms(network, batch)
        if "rtdetr" in name:
            spread_queries(network, batch, objects)
        elif model.task == "classify":
            spread(network, batch, [network.model[-1].linear], SPREAD)
        else:
            shape_head(network, batch, objects)
    network.names = {number: f"kind {number}" for number in range(len(network.names))}
    network.args = {"imgsz": size, "task": model.task}
    torch.save({"model": network.float().eval(), "train_args": network.args}, file)
    return Path(file)


def pixels(images, size):
    """A batch of the images, between grey bars."""
    padded = [
        ImageOps.pad(Image.open(file).convert("RGB"), (size, size), color=(114,) * 3)
        for file in images
    ]
    return torch.from_numpy(np.stack(padded)).permute(0, 3, 1, 2) / 255


def fit_norms(network, batch):
    """Small gains keep the layers nearly linear, so that they do not magnify rounding."""
    first = next(each for each in network.modules() if isinstance(each, torch.nn.Conv2d))
    first.weight.sub_(first.weight.mean((2, 3), keepdim=True))  # It sees edges, and no flat colour.
    network.eval()
    for norm in network.modules():
        if isinstance(norm, torch.nn.BatchNorm2d):
            norm.weight.fill_(0.25)
            norm.bias.fill_(0.5)
            norm.train().momentum = 1
    network(batch)
    network.eval()


def outputs_of(network, batch, layers):
    """What each layer gives, as `[channels, values]`."""
    found = {}

    def keep(layer, _, output):
        axis = -1 if isinstance(layer, torch.nn.Linear) else 1
        found[layer] = output.movedim(axis, 0).flatten(1).clone()

    hooks = [layer.register_forward_hook(keep) for layer in layers]
    network(batch)
    for hook in hooks:
        hook.remove()
    return [found[layer] for layer in layers]


def spread(network, batch, layers, deviation):
    """Give each channel of the layers a mean of 0 and this deviation. Returns their new outputs."""
    deviations = np.broadcast_to(deviation, len(layers))
    found = []
    for layer, values, own in zip(
        layers, outputs_of(network, batch, layers), deviations, strict=True
    ):
        mean, gain = values.mean(1), float(own) / values.std(1).clamp(min=1e-9)
        layer.weight.mul_(gain.reshape(-1, *[1] * (layer.weight.ndim - 1)))
        layer.bias.sub_(mean).mul_(gain)
        found.append((values - mean[:, None]) * gain[:, None])
    return found


def shift_scores(layers, values, count):
    """Shift the layers' scores so that `count` candidates in all score over a quarter."""
    best = torch.cat([each.amax(0) for each in values])
    for layer in layers:
        layer.bias.add_(SURE_LOGIT - best.topk(count).values[-1])


def shape_head(network, batch, objects):
    head = network.model[-1]
    groups = {
        name: [each[-1] if isinstance(each, torch.nn.Sequential) else each for each in branch]
        for name, branch in head.named_children()
        if name.removeprefix("one2one_") in ("cv2", "cv3", "cv4", "cv4_kpts")
    }
    groups = {name: own for name, own in groups.items() if isinstance(own[0], torch.nn.Conv2d)}
    layers = [layer for own in groups.values() for layer in own]
    deviations = [SPREAD if "cv3" in name else 0.4 for name, own in groups.items() for _ in own]
    values = dict(zip(layers, spread(network, batch, layers, deviations), strict=True))
    for name, own in groups.items():
        if name.endswith("cv3"):
            shift_scores(own, [values[layer] for layer in own], objects * len(batch))
        for layer in own if name.endswith("cv4") and hasattr(head, "proto") else ():
            layer.bias.add_(0.1)  # Prototypes are mostly positive, so a mask fills much of its box.
        for level, layer in enumerate(own if name.endswith("cv2") else ()):
            cells = 2.5 - level / 2  # From an object's centre to each side.
            bins = torch.arange(head.reg_max)
            layer.bias.add_(-((bins - cells) ** 2).repeat(4) / 4 if head.reg_max > 1 else cells)


def spread_queries(network, batch, objects):
    head = network.model[-1]
    spread(network, batch, [head.enc_score_head], SPREAD)
    last = [head.dec_score_head[head.decoder.eval_idx]]
    shift_scores(last, spread(network, batch, last, SPREAD), objects * len(batch))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, help="A folder of JPEG files to fit the models to.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="+")
    parser.add_argument("--size", type=int, default=640)
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    files = sorted(arguments.images.rglob("*.jpg"))[:8]
    for name in arguments.names:
        print(seeded(name, arguments.size, files, arguments.folder / f"{name}.pt"))
