"""Any generating model of transformers as an encoder and a step, over a cache of fixed size."""

import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.cache_utils import Cache, DynamicCache, EncoderDecoderCache, StaticLayer
from transformers.masking_utils import eager_mask
from transformers.modeling_outputs import BaseModelOutput

from trtforge.runtime.drivers.loop import record as names
from trtforge.runtime.drivers.loop.record import Loop

GROUPED = "trtforge_grouped"


class Layer(StaticLayer):
    """Keys and values that come from outside, and are never changed in place."""

    def __init__(self, keys: Any, values: Any, length: Any, write: Any = None) -> None:
        super().__init__(keys.shape[2])
        self.keys, self.values, self.cumulative_length, self.write = keys, values, length, write
        self.is_initialized, self.device, self.dtype = True, keys.device, keys.dtype

    def update(self, keys: Any, values: Any, *_: Any, **__: Any) -> tuple[Any, Any]:
        """All keys and values, with the new ones in their places."""
        self.keys, self.values = self.write(self.keys, keys), self.write(self.values, values)
        return self.keys, self.values


def tensors_of(cache: Any) -> list[Any]:
    """Each layer's keys and values."""
    return [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]


def first_pass(model: Any, given: dict[str, Any], start_token: int | None) -> Any:
    """The model's result for an item, with caches that hold every layer."""
    cache: Any = DynamicCache()
    if start_token is not None:
        rows, cache = (
            next(iter(given.values())).shape[0],
            EncoderDecoderCache(cache, DynamicCache()),
        )
        given = given | {"decoder_input_ids": torch.full((rows, 1), start_token)}
    result = model(**given, **{_cache_argument(model): cache}, use_cache=True)
    return SimpleNamespace(cache=cache, result=result)


def _cache_argument(model: Any) -> str:
    """Releases of transformers differ in this name."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


class Encoder(torch.nn.Module):
    """From an item to the keys and values that the decoder attends to."""

    def __init__(self, model: Any, inputs: Sequence[str], start_token: int | None) -> None:
        super().__init__()
        self.wrapped, self.inputs, self.start_token = model, inputs, start_token

    def forward(self, *tensors: Any) -> Any:
        """The decoder runs once to make them. The export drops all else that it does."""
        given = dict(zip(self.inputs, tensors, strict=True))
        cache = first_pass(self.wrapped, given, self.start_token).cache
        return tuple(tensors_of(cache.cross_attention_cache))


class Step(torch.nn.Module):
    """From the loop's state to the next one. It reads any number of tokens."""

    def __init__(self, model: Any, loop: Loop, rules: Any, hidden: Sequence[int]) -> None:
        """`hidden` is the shape of one sample's states in the encoder."""
        super().__init__()
        self.wrapped, self.loop, self.rules, self.hidden = model, loop, rules, tuple(hidden)
        self.inputs: list[str] = []

    def forward(self, *tensors: Any) -> Any:
        """The next state, the logits, the scores, and the choice."""
        loop, given = self.loop, dict(zip(self.inputs, tensors, strict=True))
        slots, history, pads = given[names.SLOTS], given[names.HISTORY], given[names.PADS]
        places, count, after = torch.arange(loop.places), slots.shape[0], slots[-1:] + 1
        known = (places < after) & (places >= pads[:, None])
        # Padding is not written, so that what the model makes of it can reach no answer.
        fresh = (known & (places >= slots[:1]))[:, None, :, None]
        source = torch.minimum((places - slots[:1]).clamp(min=0), after - slots[:1] - 1)

        def write(old: Any, new: Any) -> Any:
            return torch.where(fresh, new.index_select(2, source), old)

        own = _cache([given[name] for name in loop.caches], slots[0], write)
        ids, cache = history.index_select(1, slots), own
        if loop.encoded:
            cache = EncoderDecoderCache(own, _cache([given[name] for name in loop.encoded], 1))
            states = torch.zeros(history.shape[0], *self.hidden)
            feed = {"decoder_input_ids": ids, "encoder_outputs": BaseModelOutput(states)}
            feed |= {names.MASK: given[names.MASK]} if names.MASK in given else {}
        else:
            feed = {names.IDS: ids, names.MASK: known.long()}
            if "position_ids" in inspect.signature(self.wrapped.forward).parameters:
                feed["position_ids"] = (slots - pads[:, None]).clamp(min=0)
        wanted = count - 1 - given[names.BACK]
        head = self.wrapped.get_output_embeddings()
        with (
            head.register_forward_pre_hook(lambda _, args: args[0].index_select(1, wanted)),
            _positions_given(self.wrapped, slots),
        ):
            feed[_cache_argument(self.wrapped)] = cache
            logits = self.wrapped(**feed, use_cache=True).logits
        scores = self.rules(logits[:, -1], history, after, pads)
        choice = scores.argmax(1)
        is_open = (torch.arange(loop.places + 1) == after) & (history == names.NO_TOKEN)
        history = torch.where(is_open, choice[:, None], history)
        return after, history, *tensors_of(own), logits, scores, choice


@contextmanager
def _positions_given(model: Any, slots: Any) -> Iterator[None]:
    """Hand the tokens' positions to embeddings that would otherwise count from the cache's length.

    They do that with a slice or a range, which cannot be exported with a tensor as its start.
    """
    with ExitStack() as hooks:
        for module in model.modules():
            if (positions := _positions_for(module, slots)) is not None:

                def give(_: Any, args: Any, kwargs: Any, positions: Any = positions) -> Any:
                    is_given = kwargs.get("position_ids") is not None
                    return args, kwargs if is_given else kwargs | {"position_ids": positions}

                hooks.enter_context(module.register_forward_pre_hook(give, with_kwargs=True))
        yield


def _positions_for(module: Any, slots: Any) -> Any:
    """In the shape that such an embedding takes, or None for any other module."""
    name = type(module).__name__
    if name == "TrOCRLearnedPositionalEmbedding":
        return slots
    return slots[None] if name == "BertEmbeddings" else None


def _cache(tensors: Sequence[Any], length: Any, write: Callable[..., Any] | None = None) -> Any:
    pairs = zip(tensors[::2], tensors[1::2], strict=True)
    return Cache(layers=[Layer(keys, values, length, write) for keys, values in pairs])


class Summary(torch.nn.Module):
    """What `Generator` gives when it is fed the reference's tokens, from every step's logits."""

    def __init__(self, loop: Loop) -> None:
        super().__init__()
        self.loop = loop

    def forward(self, logits: Any, forced: Any) -> Any:
        """The forced tokens are the reference's own, so they stand for its choices too."""
        logs, buckets = logits.log_softmax(2), self.loop.buckets
        extra = -self.loop.vocabulary % buckets
        whole = torch.cat([logs, logs[..., :extra]], 2) if extra else logs
        best = whole.unflatten(2, (-1, buckets)).amax(2)
        return (
            forced.clone(),
            torch.cat([logs.gather(2, forced[..., None]), best], 2),
            forced.clone(),
        )


class _OneGroup:
    """An attention module, as if each of its heads had keys of its own."""

    num_key_value_groups = 1

    def __init__(self, module: Any) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def _grouped(module: Any, query: Any, keys: Any, values: Any, mask: Any, **options: Any) -> Any:
    """The model's own attention, with heads that share keys stacked, so that none are copied."""
    attend = sys.modules[type(module).__module__].eager_attention_forward
    shared, group = keys.shape[1], query.shape[1] // keys.shape[1]
    stacked = query.unflatten(1, (shared, group)).flatten(2, 3)
    # Not `repeat`: TensorRT drops a Tile before its fused attention, and reads past the mask.
    mask = mask if mask is None else torch.cat([mask] * group, 2)
    found, _ = attend(_OneGroup(module), stacked, keys, values, mask, **options)
    return found.unflatten(1, (group, -1)).permute(0, 2, 3, 1, 4).flatten(2, 3), None


AttentionInterface.register(GROUPED, _grouped)
AttentionMaskInterface.register(GROUPED, eager_mask)
