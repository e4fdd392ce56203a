"""Two programs with `call` at fp16, beside eager PyTorch in fp16 and `torch.compile`.

    python benchmarks/programs.py FOLDER [sam] [diffusion]

`sam` is facebook/sam-vit-base, with point prompts on four photos. `diffusion` is diffusers'
pipeline with the sizes of Stable Diffusion 1.5, and seeded weights. Both need a GPU.

The targets: at least 2 times the speed of eager PyTorch, and 0.95 of that of `torch.compile`.
"""

import copy
import statistics
import string
import sys
import time
from pathlib import Path

import torch

import trtforge

SAM, PHOTOS = "facebook/sam-vit-base", ("astronaut", "coffee", "chelsea", "rocket")
STEPS = 20


def sam():
    from skimage import data
    from transformers import SamModel, SamProcessor

    model, processor = SamModel.from_pretrained(SAM), SamProcessor.from_pretrained(SAM)
    items = []
    for number, name in enumerate(PHOTOS):
        photo = getattr(data, name)()
        points = torch.rand(1, 1 + number % 3, 2) * torch.tensor(photo.shape[1::-1])
        given = processor(photo, input_points=points.tolist(), return_tensors="pt")
        items.append((given.pixel_values.cuda(), given.input_points.float().cuda()))
    return model.float().cuda(), items, segment


def segment(model, items):
    results, dtype = [], model.dtype
    for image, points in items:
        found = model(pixel_values=image.to(dtype), input_points=points.to(dtype))
        results.append((found.pred_masks.float(), found.iou_scores.float()))
    return results


def diffusion():
    import diffusers
    from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer

    letters = [letter + end for end in ("", "</w>") for letter in string.ascii_lowercase]
    tokens = {token: n for n, token in enumerate(["<|startoftext|>", "<|endoftext|>", *letters])}
    sizes = {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12}
    with torch.device("cuda"):
        text_encoder = CLIPTextModel(CLIPTextConfig(**sizes, bos_token_id=0, eos_token_id=1))
        unet = diffusers.UNet2DConditionModel(sample_size=64, cross_attention_dim=768)
        vae = diffusers.AutoencoderKL(
            down_block_types=["DownEncoderBlock2D"] * 4,
            up_block_types=["UpDecoderBlock2D"] * 4,
            block_out_channels=[128, 256, 512, 512],
            layers_per_block=2,
        )
    pipe = diffusers.StableDiffusionPipeline(
        vae=vae.eval(),
        text_encoder=text_encoder.eval(),
        tokenizer=CLIPTokenizer(vocab=tokens, merges=[], model_max_length=77),
        unet=unet.eval(),
        scheduler=diffusers.DDIMScheduler(
            beta_start=0.00085,
            beta_end=0.012,
            beta_schedule="scaled_linear",
            clip_sample=False,
            steps_offset=1,
        ),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )
    pipe.set_progress_bar_config(disable=True)
    return pipe, ["a lighthouse", "a grey cat", "blue sky at night", "a red car"], paint


def paint(pipe, prompts):
    return pipe(prompts, num_inference_steps=STEPS, output_type="np").images


def halved(model):
    return copy.deepcopy(model).to(torch.float16)


def compiled(model):
    is_whole = isinstance(model, torch.nn.Module)
    for module in [model] if is_whole else (model.text_encoder, model.unet, model.vae.decoder):
        module.compile()
    return model


def milliseconds(call, model, items, rounds):
    """The median call. A first round, which compiles, does not count."""
    times = []
    with torch.no_grad():
        for item in items * (1 + rounds):
            started = time.perf_counter()
            call(model, [item])
            torch.cuda.synchronize()
            times.append(1000 * (time.perf_counter() - started))
    return statistics.median(times[len(items) :])


def main(folder, *names):
    for name in names or ("sam", "diffusion"):
        torch.manual_seed(0)
        model, items, call = {"sam": sam, "diffusion": diffusion}[name]()
        out, rounds = Path(folder, name), 20 if name == "sam" else 1
        result = trtforge.optimize(model, items, call=call, precisions=["fp16"], out=out)
        fast = trtforge.apply(result.bundle(1), model)
        rivals = fast, halved(model), compiled(halved(model))
        ours, eager, fused = (milliseconds(call, each, items, rounds) for each in rivals)
        print(
            f"{name}: {ours:.1f} ms, which is {eager / ours:.2f} times the speed of eager PyTorch "
            f"and {fused / ours:.2f} of torch.compile's."
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
