"""The convolutional models of `speed_models.py` that take more than a line to make.

They need Ultralytics, and diffusers from `pip install --group rivals`.
"""

import os
from typing import Any

import torch
from torch import nn
from torch.nn.functional import interpolate, leaky_relu

os.environ |= {"YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "false", "ULTRALYTICS_SAFE_LOAD": "1"}

LATENT, PROMPT = (4, 32, 32), (77, 768)


def ultralytics_detector(name: str) -> Any:
    """One of Ultralytics' architectures, in the form that it exports: fused, with one output."""
    import seeded_yolo
    from ultralytics.nn.tasks import DetectionModel

    torch.manual_seed(0)
    network, batch = DetectionModel(f"{name}.yaml", verbose=False), torch.randn(2, 3, 320, 320)
    with torch.no_grad():
        seeded_yolo.fit_norms(network, batch)
        seeded_yolo.shape_head(network, batch, seeded_yolo.OBJECTS)
    network.fuse(verbose=False)
    for module in network.modules():
        module.forward = getattr(module, "forward_split", module.forward)
    network.model[-1].export, network.model[-1].format = True, "onnx"
    return Layers(network).eval()


class Layers(nn.Module):
    """An Ultralytics network with a plain signature, whose anchors are made once."""

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network = network
        with torch.no_grad():
            network(torch.zeros(1, 3, 640, 640))
        head = network.model[-1]
        head._get_decode_boxes = lambda x: (
            head.decode_bboxes(head.dfl(x["boxes"]), head.anchors.unsqueeze(0)) * head.strides
        )

    def forward(self, x: Any) -> Any:
        return self.network.predict(x)


class DenseBlock(nn.Module):
    """Five convolutions, each of which reads the results of all before it."""

    def __init__(self, width: int = 64, growth: int = 32) -> None:
        super().__init__()
        sizes = [(width + n * growth, growth if n < 4 else width) for n in range(5)]
        self.layers = nn.ModuleList(nn.Conv2d(*pair, 3, padding=1) for pair in sizes)

    def forward(self, x: Any) -> Any:
        found = [x]
        for layer in self.layers[:-1]:
            found.append(leaky_relu(layer(torch.cat(found, 1)), 0.2))
        return self.layers[-1](torch.cat(found, 1)) * 0.2 + x


class SuperResolution(nn.Module):
    """ESRGAN's generator, which enlarges four times, cut to four of its groups of dense blocks."""

    def __init__(self, groups: int = 4, width: int = 64) -> None:
        super().__init__()
        blocks = (nn.Sequential(*(DenseBlock(width) for _ in range(3))) for _ in range(groups))
        self.first, self.groups = nn.Conv2d(3, width, 3, padding=1), nn.ModuleList(blocks)
        self.body, self.fine, *grow = (nn.Conv2d(width, width, 3, padding=1) for _ in range(4))
        self.grow, self.last = nn.ModuleList(grow), nn.Conv2d(width, 3, 3, padding=1)

    def forward(self, x: Any) -> Any:
        x = deep = self.first(x)
        for group in self.groups:
            deep = group(deep) * 0.2 + deep
        x = x + self.body(deep)
        for grow in self.grow:
            x = leaky_relu(grow(interpolate(x, scale_factor=2.0)), 0.2)
        return self.last(leaky_relu(self.fine(x), 0.2))


class Denoiser(nn.Module):
    """Stable Diffusion's U-Net, with three narrower levels of one layer each."""

    def __init__(self) -> None:
        from diffusers import UNet2DConditionModel

        super().__init__()
        self.unet = UNet2DConditionModel(
            block_out_channels=(128, 256, 512),
            down_block_types=("CrossAttnDownBlock2D", "CrossAttnDownBlock2D", "DownBlock2D"),
            up_block_types=("UpBlock2D", "CrossAttnUpBlock2D", "CrossAttnUpBlock2D"),
            layers_per_block=1,
            attention_head_dim=4,
            cross_attention_dim=PROMPT[1],
        )

    def forward(self, latent: Any, step: Any, prompt: Any) -> Any:
        return self.unet(latent, step[:, 0], prompt).sample


class LatentDecoder(nn.Module):
    """The decoder of Stable Diffusion's autoencoder, with three narrower levels."""

    def __init__(self) -> None:
        from diffusers.models.autoencoders.vae import Decoder

        super().__init__()
        levels = {"up_block_types": ("UpDecoderBlock2D",) * 3, "block_out_channels": (64, 128, 256)}
        self.decoder = Decoder(LATENT[0], 3, layers_per_block=1, **levels)

    def forward(self, x: Any) -> Any:
        return self.decoder(x)
