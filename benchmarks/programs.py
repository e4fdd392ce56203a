"""Two programs with `call` at fp16, beside eager PyTorch in fp16 and `torch.compile`.

    python benchmarks/programs.py FOLDER [sam] [diffusion]

`sam` is facebook/sam-vit-base with point prompts. `diffusion` has the sizes of Stable Diffusion 1.5
with seeded weights, and needs diffusers. Both need a GPU.

The targets: at least 2 times the speed of eager PyTorch, and 0.95 of that of `torch.compile`.
"""

import copy
import statistics
import sys
import time
from pathlib import Path

import torch

import trtforge

ITEMS, ROUNDS, STEPS = 6, 3, 20


def sam():
    from transformers import SamModel

    items = [
        (torch.randn(1, 3, 1024, 1024), 1024 * torch.rand(1, 1, 1 + number % 3, 2))
        for number in range(ITEMS)
    ]
    return SamModel.from_pretrained("facebook/sam-vit-base").cuda(), items, segment


def segment(model, items):
    results = []
    for image, points in items:
        image, points = (each.to("cuda", model.dtype) for each in (image, points))
        found = model(pixel_values=image, input_points=points)
        results.append((found.pred_masks.float().cpu(), found.iou_scores.float().cpu()))
    return results


def diffusion():
    from diffusers import AutoencoderKL, UNet2DConditionModel
    from transformers import CLIPTextConfig, CLIPTextModel

    text = CLIPTextConfig(hidden_size=768, intermediate_size=3072, num_attention_heads=12)
    vae = AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 4,
        up_block_types=["UpDecoderBlock2D"] * 4,
        block_out_channels=[128, 256, 512, 512],
        layers_per_block=2,
    )
    unet = UNet2DConditionModel(sample_size=64, cross_attention_dim=768)
    parts = torch.nn.ModuleDict({"text": CLIPTextModel(text), "unet": unet, "vae": vae})
    return parts.cuda(), [torch.randint(49_000, (2, 77)) for _ in range(ITEMS)], paint


def paint(parts, items):
    from diffusers import DDIMScheduler

    results, scheduler = [], DDIMScheduler()
    for tokens in items:
        scheduler.set_timesteps(STEPS)
        text = parts["text"](tokens.cuda())[0]
        latents = torch.randn(1, 4, 64, 64).to(text)
        for step in scheduler.timesteps:
            free, guided = parts["unet"](latents.repeat(2, 1, 1, 1), step, text).sample.chunk(2)
            latents = scheduler.step(free + 7.5 * (guided - free), step, latents).prev_sample
        results.append(parts["vae"].decode(latents).sample.float().cpu())
    return results


def compiled(model):
    model = copy.deepcopy(model)
    if isinstance(model, torch.nn.ModuleDict):
        for module in (model["text"], model["unet"], model["vae"].decoder):
            module.compile()
    else:
        model.compile()
    return model


def milliseconds(call, model, items):
    times = []
    with torch.no_grad():
        for item in items * (1 + ROUNDS):
            started = time.perf_counter()
            call(model, [item])  # It ends with a copy to the host, and so waits for the GPU.
            times.append(1000 * (time.perf_counter() - started))
    return statistics.median(times[len(items) :])


def main(folder, *names):
    for name in names or ("sam", "diffusion"):
        torch.manual_seed(0)
        model, items, call = {"sam": sam, "diffusion": diffusion}[name]()
        out = Path(folder, name)
        result = trtforge.optimize(model, items, call=call, precisions=["fp16"], out=out)
        ours = milliseconds(call, trtforge.apply(result.bundle(1), model), items)
        half = copy.deepcopy(model).half().eval()
        eager, fused = (milliseconds(call, rival, items) for rival in (half, compiled(half)))
        print(
            f"{name}: {ours:.1f} ms, which is {eager / ours:.2f} times the speed of eager PyTorch "
            f"and {fused / ours:.2f} of torch.compile's."
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
