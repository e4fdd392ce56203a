"""A mask for an audio model that its library runs with none, such as wav2vec2-base.

Without one, every clip runs at its own length: it can share no batch, and TensorRT-RTX spends about
a second on each new length. The model's group norm takes in any padding, so it is given the mask.
"""

import inspect
from typing import Any

import torch

from trtforge.core.tensors import relative_error
from trtforge.ingest.sources.padding import SAME

MASK = "attention_mask"
TRIAL_SECONDS = (0.3, 0.71)
PADDED_SECONDS = 1


class MaskedGroupNorm(torch.nn.Module):
    """A norm over time of each channel of a first convolution, which leaves out the padding."""

    def __init__(self, norm: Any, convolution: Any, masks: list[Any]) -> None:
        """`masks` holds the mask of the samples while the model runs."""
        super().__init__()
        self.weight, self.bias, self.eps = norm.weight, norm.bias, norm.eps
        (self.kernel,), (self.stride,) = convolution.kernel_size, convolution.stride
        self.take_mask = masks.pop

    def forward(self, x: Any) -> Any:
        """Return each channel with the mean and the deviation of its clip's own frames."""
        frames = (self.take_mask().sum(1, keepdim=True) - self.kernel) // self.stride + 1
        is_own = (torch.arange(x.shape[2]) < frames)[:, None].to(x.dtype)
        share = is_own.mean(2, keepdim=True)
        centred = (x - (x * is_own).mean(2, keepdim=True) / share) * is_own
        variance = centred.pow(2).mean(2, keepdim=True) / share
        return centred / (variance + self.eps).sqrt() * self.weight[:, None] + self.bias[:, None]


def give_mask(model: Any, rate: int) -> bool:
    """Make a model of waveforms take a mask, if a padded clip then has the outputs that it had.

    Returns:
        Whether that is so. Otherwise the model is left as it was.
    """
    if MASK not in inspect.signature(model.forward).parameters:
        return False
    random = torch.Generator().manual_seed(0)
    clips = [torch.randn(1, int(rate * each), generator=random) for each in TRIAL_SECONDS]
    with torch.no_grad():
        alone = [model(clip)[0] for clip in clips]
    masks, layers = list[Any](), [each for each in model.modules() if _has_group_norm(each)][:1]
    norms = [layer.layer_norm for layer in layers]
    for layer in layers:
        layer.layer_norm = MaskedGroupNorm(layer.layer_norm, layer.conv, masks)
    hook = model.register_forward_pre_hook(
        lambda _, args, kwargs: masks.extend(kwargs[MASK] for _ in layers), with_kwargs=True
    )
    if all(_is_same_padded(model, *pair, rate) for pair in zip(clips, alone, strict=True)):
        return True
    hook.remove()
    for layer, norm in zip(layers, norms, strict=True):
        layer.layer_norm = norm
    return False


def _has_group_norm(layer: Any) -> bool:
    norm, convolution = getattr(layer, "layer_norm", None), getattr(layer, "conv", None)
    is_pair = isinstance(norm, torch.nn.GroupNorm) and isinstance(convolution, torch.nn.Conv1d)
    return is_pair and norm.num_groups == norm.num_channels  # type: ignore[union-attr]


def _is_same_padded(model: Any, clip: Any, alone: Any, rate: int) -> bool:
    widths = 0, rate * PADDED_SECONDS - clip.shape[1]
    padded, mask = (torch.nn.functional.pad(x, widths) for x in (clip, torch.ones_like(clip)))
    with torch.no_grad():
        found = model(padded, **{MASK: mask.long()})[0]
    own = found[tuple(map(slice, alone.shape))]
    return relative_error(own.numpy(), alone.numpy()) <= SAME
