"""The models on which `auto` is measured, with seeded random weights and data."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import speed_convolutional as convolutional
import timm
import torch
import transformers as hf
from torch import nn

SAMPLES, TOKENS, SOUND = 64, 128, 64_000


class Only(nn.Module):
    """A model of transformers that gives only these outputs."""

    def __init__(self, model: Any, *outputs: str) -> None:
        super().__init__()
        self.model, self.outputs = model, outputs

    def forward(self, *inputs: Any) -> Any:
        result = self.model(*inputs)
        return tuple(result[name] for name in self.outputs)


class UNet(nn.Module):
    def __init__(self, widths: tuple[int, ...] = (32, 64, 128, 256, 512)) -> None:
        super().__init__()
        self.down = nn.ModuleList(map(self.pair, (3, *widths), widths))
        self.grow = nn.ModuleList(nn.ConvTranspose2d(2 * w, w, 2, 2) for w in widths[-2::-1])
        self.up = nn.ModuleList(self.pair(2 * w, w) for w in widths[-2::-1])
        self.head = nn.Conv2d(widths[0], 4, 1)

    @staticmethod
    def pair(inputs: int, width: int) -> nn.Module:
        convolutions = (nn.Conv2d(n, width, 3, padding=1, bias=False) for n in (inputs, width))
        return nn.Sequential(
            *(m for c in convolutions for m in (c, nn.BatchNorm2d(width), nn.ReLU()))
        )

    def forward(self, x: Any) -> Any:
        levels = [self.down[0](x)]
        for down in self.down[1:]:
            levels.append(down(nn.functional.max_pool2d(levels[-1], 2)))
        x = levels.pop()
        for grow, up in zip(self.grow, self.up, strict=True):
            x = up(torch.cat([grow(x), levels.pop()], 1))
        return self.head(x)


def seeded(make: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """Biases and gains get noise: the exporter drops those of a new model, which do nothing."""
    torch.manual_seed(0)
    model = make(*args, **options).eval()
    for vector in (weight for weight in model.parameters() if weight.ndim == 1):
        vector.data += 0.02 * torch.randn_like(vector)
    return model


def settled(make: Callable[..., Any], *args: Any, side: int = 224, **options: Any) -> Any:
    """With the statistics of its batch norms, without which the signal dies on its way."""
    model = seeded(make, *args, **options).train()
    for norm in (each for each in model.modules() if isinstance(each, nn.BatchNorm2d)):
        norm.momentum = None
    with torch.no_grad():
        model(torch.randn(4, 3, side, side))
    return model.eval()


def of_transformers(kind: Any, *outputs: str, **sizes: Any) -> Any:
    return seeded(lambda: Only(kind(kind.config_class(**sizes)), *outputs))


def detr() -> Any:
    backbone = hf.ResNetConfig(out_indices=[4])
    sizes = {"backbone_config": backbone, "num_labels": 91, "init_std": 0.05}
    model = of_transformers(hf.DetrForObjectDetection, "logits", "pred_boxes", **sizes)
    for name, gain in model.named_buffers():
        if name.endswith("layer.2.normalization.weight"):  # Frozen norms would let it overflow.
            gain *= 0.2
    nn.init.normal_(model.model.model.query_position_embeddings.weight, std=5)  # So they differ.
    return model


def yolo() -> Any:
    import yolov8

    yolov8.WIDTH = 128
    return settled(yolov8.Detector, side=yolov8.SIDE)


resnet50 = partial(seeded, timm.create_model, "resnet50", zero_init_last=False)
vit = partial(seeded, timm.create_model, "vit_base_patch16_224")
bert = partial(seeded, lambda: hf.BertModel(hf.BertConfig(), add_pooling_layer=False))
convnext = partial(seeded, timm.create_model, "convnext_tiny", ls_init_value=0.1)
swin = partial(seeded, timm.create_model, "swin_tiny_patch4_window7_224")
efficientnet = partial(settled, timm.create_model, "efficientnet_b0")
unet = partial(settled, UNet)
wav2vec2 = partial(of_transformers, hf.Wav2Vec2ForCTC, "logits")
t5 = partial(of_transformers, hf.T5EncoderModel, "last_hidden_state")
padded_bert = partial(of_transformers, hf.BertModel, "last_hidden_state")
regnet = partial(settled, timm.create_model, "regnety_032", zero_init_last=False)
segformer = partial(of_transformers, hf.SegformerForSemanticSegmentation, "logits", num_labels=19)
mpnet = partial(of_transformers, hf.MPNetModel, "last_hidden_state")
yolo11, yolov9 = (partial(convolutional.ultralytics_detector, n) for n in ("yolo11n", "yolov9t"))
esrgan = partial(seeded, convolutional.SuperResolution)
diffusion = partial(seeded, convolutional.Denoiser)
vae = partial(seeded, convolutional.LatentDecoder)
inception = partial(settled, timm.create_model, "inception_v3")
modernbert = partial(
    of_transformers,
    hf.ModernBertModel,
    "last_hidden_state",
    num_hidden_layers=3,
    local_attention=64,
)
qwen3 = partial(
    of_transformers, hf.Qwen3Model, "last_hidden_state", num_hidden_layers=2, hidden_size=1024,
    intermediate_size=3072, num_attention_heads=16, num_key_value_heads=8, vocab_size=30_000,
    use_cache=False,
)  # fmt: skip


def noise(*shape: int) -> Iterator[Any]:
    yield torch.randn(SAMPLES, *shape, generator=torch.manual_seed(0))


def mottled(side: int) -> Iterator[Any]:
    """Images that differ in colour and in grain. Some networks can hardly tell noise apart."""
    (grain,) = noise(3, side, side)
    colours = nn.functional.interpolate(torch.randn(SAMPLES, 3, 4, 4), side, mode="bilinear")
    yield colours + grain * torch.rand(SAMPLES, 1, 1, 1)


def tokens(count: int = SAMPLES) -> Iterator[Any]:
    yield torch.randint(30_000, (count, TOKENS), generator=torch.manual_seed(0))


def padded_tokens() -> Iterator[Any]:
    (ids,) = tokens()
    mask = torch.arange(TOKENS) < torch.randint(8, TOKENS + 1, (len(ids), 1))
    yield {"input_ids": ids * mask, "attention_mask": mask.long()}


def prompted_latents() -> Iterator[Any]:
    (latent,), (prompt,) = latents(), noise(*convolutional.PROMPT)
    yield {"latent": latent, "step": torch.randint(1000, (SAMPLES, 1)), "prompt": prompt}


SIDES = {"tiles": 64, "images": 224, "large_images": 320, "scenes": 512, "frames": 640}
tiles, images, large_images, scenes, frames = (partial(noise, 3, n, n) for n in SIDES.values())
latents = partial(noise, *convolutional.LATENT)
MOTTLED_SIDES = {"mottled_images": 224, "large_mottled_images": 320}
mottled_images, large_mottled_images = (partial(mottled, n) for n in MOTTLED_SIDES.values())
sounds = partial(noise, SOUND)
many_tokens = partial(tokens, 4 * SAMPLES)  # Enough for the default of 64 calibration samples.

ROW = {"shape": ["batch", TOKENS], "dtype": "int64"}
INPUTS = {
    **{name: {"x": ["batch", 3, side, side]} for name, side in (SIDES | MOTTLED_SIDES).items()},
    "latents": {"x": ["batch", *convolutional.LATENT]},
    "prompted_latents": {
        "latent": ["batch", *convolutional.LATENT],
        "step": {"shape": ["batch", 1], "dtype": "int64"},
        "prompt": ["batch", *convolutional.PROMPT],
    },
    "sounds": {"x": ["batch", SOUND]},
    "tokens": {"input_ids": ROW},
    "padded_tokens": {"input_ids": ROW, "attention_mask": ROW},
}
# Each model's function, and its data's.
CONVOLUTIONAL = {
    "yolo11": "frames", "esrgan": "tiles", "diffusion": "prompted_latents", "segformer": "scenes",
}  # fmt: skip
WIDE = {
    "resnet50": "mottled_images", "vit": "images", "bert": "tokens", "convnext": "images",
    "swin": "images", "efficientnet": "images", "unet": "images", "detr": "large_mottled_images",
    "yolo": "large_images", "wav2vec2": "sounds", "t5": "padded_tokens",
    "padded_bert": "padded_tokens", **CONVOLUTIONAL,
}  # fmt: skip
# No rewrite may be written from a profile of these.
UNSEEN = {"inception": "images", "vae": "latents", "yolov9": "frames"}
# These are in no mean. The last two have rotary positions, and are cut to a few layers.
OTHERS = {"regnet": "images", **dict.fromkeys(["mpnet", "modernbert", "qwen3"], "padded_tokens")}
MODELS = WIDE | UNSEEN | OTHERS


def model_keys(name: str) -> dict[str, Any]:
    """A model's block in `params.yaml`."""
    data = MODELS[name]
    return {
        "source": f"speed_models:{name}",
        "data": f"speed_models:{data}",
        "inputs": INPUTS[data],
    }
