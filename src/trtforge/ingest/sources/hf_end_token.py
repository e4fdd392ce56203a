"""The classifiers of encoder-decoders, such as BART and T5, which read a text's last end token.

transformers selects every end token of a batch, and deals them out evenly to its rows. An export of
that needs the host, and mixes up rows that have different numbers of them, as a text and a pair do.
"""

from typing import Any

import torch


def select_by_row(model: Any) -> None:
    """Make such a classifier find each row's last end token by itself. Others are left alone."""
    if not (model.config.is_encoder_decoder and hasattr(model, "classification_head")):
        return
    selected = []

    def select(_: Any, args: Any, kwargs: Any, outputs: Any) -> None:
        ids, states = args[0] if args else kwargs["input_ids"], outputs[0]
        positions = torch.arange(ids.shape[1]) * (ids == model.config.eos_token_id)
        last = positions.amax(1)[:, None, None].expand(-1, 1, states.shape[2])
        selected.append(states.gather(1, last)[:, 0])

    model.base_model.register_forward_hook(select, with_kwargs=True)
    model.classification_head.register_forward_pre_hook(lambda *_: selected.pop())
