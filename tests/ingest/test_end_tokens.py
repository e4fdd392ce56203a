"""A classifier that reads its text's end token finds it at any length, and in any batch."""

import numpy as np
import pytest
import torch
from text_models import TOKENS, Bundled, save, tokenizer

from trtforge.compiler.graph.crossings import fitted
from trtforge.core.batching import Input

END = TOKENS.index("[SEP]")


@pytest.mark.parametrize(
    ("ids", "cut"),
    [
        ([2, 7, 8, 9, END, 0], [2, 7, 8, END]),
        ([0, 2, 7, 8, 9, END], [2, 7, 8, END]),
        ([0, 0, 0, 2, 7, END], [0, 2, 7, END]),
    ],
)
def test_a_sample_that_is_cut_loses_its_padding_first_and_keeps_its_end(ids, cut):
    port = Input(dtype="int64", batch_axis=0, min_shape=(1, 4), shape=(1, 6), max_shape=(1, 6))
    sample = {"input_ids": np.array([ids]), "attention_mask": np.sign([ids])}
    found = fitted(sample, dict.fromkeys(sample, port), "min_shape")
    assert [each.tolist() for each in found.values()] == [[cut], np.sign([cut]).tolist()]


def test_a_text_and_a_pair_share_a_batch_with_no_part_on_the_host(tmp_path):
    sizes = {"encoder_layers": 0, "decoder_layers": 1, "decoder_attention_heads": 2}
    options = {"model_input_names": ["input_ids", "attention_mask"]}
    own = sizes | {"decoder_ffn_dim": 8, "init_std": 0.3, "eos_token_id": END}
    model = save(tmp_path, "BartForSequenceClassification", options, **own)
    bundled, items = Bundled(tmp_path, tmp_path, traced=True), [["ada met bo"], ["old", "river"]]
    assert "NonZero" not in {node.op_type for node in bundled.graph.graph.node}
    tokens = tokenizer(**options)
    rows = [tokens(*item, padding="max_length", max_length=8) for item in items]
    (logits,) = bundled.session({n: np.array([row[n] for row in rows]) for n in rows[0]}).values()
    with torch.no_grad():
        alone = [model(**tokens(*item, return_tensors="pt")).logits[0] for item in items]
    np.testing.assert_allclose(logits, np.stack(alone), atol=1e-4)
