"""PyTorch programs of several modules with Python between them, for models with `call`."""

from dataclasses import dataclass

import torch
from torch import nn

from trtforge.core.records.call import CallSettings
from trtforge.ingest.calls.choose import Chooser
from trtforge.ingest.calls.program import UserProgram


def chosen(model, call, items, folder, kept=()):
    """The program of things in memory, and its record. The graphs go into `folder`."""
    globals().update(given_model=lambda: model, given_call=call, given_items=lambda: items)
    names = {"source": "given_model", "call": "given_call", "data": "given_items"}
    user = UserProgram(CallSettings(**{key: f"{__name__}:{name}" for key, name in names.items()}))
    return user, Chooser(user, 20, kept, folder).choose([1])


@dataclass
class Found:
    scores: torch.Tensor
    extra: dict


class Finder(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 1, 8, stride=8)

    def locate(self, image, *, gain=1.0, squash=True):
        scores = self.conv(image).flatten(1) * gain
        return Found(scores.sigmoid() if squash else scores, {"mean": scores.mean(1), "no": None})


class Reader:
    """A detector, then a classifier on as many crops as the item asks for."""

    def __init__(self, seed=0):
        torch.manual_seed(0)
        self.finder = Finder()
        torch.manual_seed(seed)
        self.heads = {"kind": nn.Sequential(nn.Conv2d(3, 8, 8), nn.Flatten(), nn.Linear(8, 4))}


def pictures():
    generator = torch.Generator().manual_seed(0)
    return [(torch.randn(3, 16, 16, generator=generator), count) for count in (1, 2, 4, 2) * 2]


def read(model, items):
    results = []
    for image, count in items:
        found = model.finder.locate(image[None], gain=2.0)
        best = found.scores[0].topk(count).indices.tolist()
        crops = [image[:, n // 2 * 8 :, n % 2 * 8 :][:, :8, :8] for n in best]
        logits = model.heads["kind"](torch.stack(crops))
        results.append({"places": best, "logits": logits.numpy(), "mean": found.extra["mean"]})
    return results


class Stream(nn.Module):
    """It keeps its state in an attribute."""

    def __init__(self):
        super().__init__()
        self.cell, self.state = nn.GRUCell(8, 16), torch.zeros(1, 16)

    def forward(self, frame):
        self.state = self.cell(frame, self.state)
        return self.state


def frames():
    return list(torch.randn(8, 3, 1, 8, generator=torch.Generator().manual_seed(0)))


def listen(model, items):
    return [torch.cat([model(frame) for frame in item]) for item in items]


class Orbit(nn.Module):
    """A step that turns its input, and a last layer. No step forgets an earlier one's error."""

    def __init__(self):
        super().__init__()
        self.step, self.last = nn.Linear(16, 16, bias=False), nn.Linear(16, 16)
        nn.init.orthogonal_(self.step.weight)


def points():
    return list(torch.randn(6, 16, generator=torch.Generator().manual_seed(0)))


def orbit(model, items):
    point = torch.stack(items)
    for _ in range(50):
        point = model.step(point)
    return model.last(point)


class Denoiser(nn.Module):
    """It names its device and type, takes a number, and may give a result on the CPU."""

    def __init__(self, device, dtype):
        super().__init__()
        self.layer, self.device, self.dtype = nn.Linear(16, 16), device, dtype
        self.to(device, dtype)

    def forward(self, rows, step, quiet=False):
        rows = self.layer(rows.to(self.device, self.dtype)).tanh() + step / 4
        return (rows,) if quiet else (rows, rows.mean(1).cpu())


def half_on_gpu():
    torch.manual_seed(0)
    return Denoiser("cuda", torch.float16)


def noisy_rows():
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(count, 16, generator=generator) for count in (2, 5, 3, 2)]


def denoise(model, items):
    results = []
    for item in items:
        rows = item.half()
        for step in (1, 2):
            rows, means = model(*model(rows, step, quiet=True), step)
        results.append((rows, means.numpy()))
    return results
