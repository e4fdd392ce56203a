"""A bundle's answer is the library's for one text alone, whichever side its tokenizer pads."""

import json

import numpy as np
import pytest
import torch
import transformers
from graphs import graph, normal
from text_models import TEXTS, TOKENS, Bundled, save, tokenizer
from tiny_tasks import write_table

from trtforge.core.records.preprocessing import Preprocessing
from trtforge.core.samples import SampleSet
from trtforge.ingest.sources.hf_tokenizers import text_rules
from trtforge.tasks.modalities.texts import TextEncoder

LEFT = {"padding_side": "left"}
SHORT = {"max_position_embeddings": 160}
CASES = {
    "BertForSequenceClassification": (SHORT, "right", True),
    # Its own padding token is not its tokenizer's.
    "GPT2ForSequenceClassification": (SHORT | {"pad_token_id": 4}, "right", True),
    "XLNetForSequenceClassification": ({"d_head": 16, "d_inner": 32}, "left", True),
    # Its convolutions read past the mask.
    "ConvBertForSequenceClassification": (SHORT | {"embedding_size": 32}, "right", False),
}


@pytest.mark.parametrize("architecture", CASES)
def test_a_classifier_gives_the_logits_of_an_unpadded_text(tmp_path, architecture):
    config, side, pads = CASES[architecture]
    options = LEFT | {"model_input_names": ["input_ids", "attention_mask"]}
    model = save(tmp_path / "model", architecture, options, **config)
    bundled = Bundled(tmp_path / "model", tmp_path)
    assert (bundled.info.text.padding_side, bundled.info.text.pads) == (side, pads)
    for text in (*TEXTS, TEXTS[-1] + " " + TEXTS[-1]):
        with torch.no_grad():
            expected = model(tokenizer()(text, return_tensors="pt").input_ids).logits
        np.testing.assert_allclose(bundled.outputs(text)["logits"], expected, atol=1e-4)
    is_unlimited = architecture.startswith("XLNet")
    assert bundled.info.default_ranges["sequence"].max == (512 if is_unlimited else 160)
    assert any("cut to 512" in note for note in bundled.info.notes) == is_unlimited


def test_a_decoder_with_no_padding_token_reads_its_last_token_whatever_that_is(tmp_path):
    options = {"model_input_names": ["input_ids", "attention_mask"]}
    config = SHORT | {"pad_token_id": None}
    model = save(tmp_path / "model", "GPT2ForSequenceClassification", options, **config)
    bundled = Bundled(tmp_path / "model", tmp_path)
    ids, mask = torch.tensor([[5, 6, 0, 0, 0]]), torch.tensor([[1, 1, 1, 0, 0]])
    with torch.no_grad():
        (found,), expected = bundled.module(ids, mask), model(ids[:, :3]).logits
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_a_model_with_rotary_positions_reads_as_far_as_its_tokenizer_lets_it(tmp_path):
    save(tmp_path / "model", "LlamaForSequenceClassification", {"model_max_length": 300}, **SHORT)
    assert Bundled(tmp_path / "model", tmp_path).info.default_ranges["sequence"].max == 300


def test_a_tagger_gives_each_word_the_logits_that_it_has_with_no_padding(tmp_path):
    labels = {"id2label": {0: "O", 1: "B-PER", 2: "I-PER"}}
    model = save(tmp_path / "model", "BertForTokenClassification", LEFT, **labels, **SHORT)
    bundled, tokens = Bundled(tmp_path / "model", tmp_path), tokenizer()(TEXTS[2]).input_ids
    (window,) = bundled.task.encode(TEXTS[2], lambda _: None)
    firsts = [first for first, *_ in window.about["words"]]
    with torch.no_grad():
        expected = model(torch.tensor([tokens])).logits[0, 1:-1]
    np.testing.assert_allclose(bundled.outputs(TEXTS[2])["logits"][0, firsts], expected, atol=1e-4)


def test_by_default_each_text_is_validated_whole_and_cut_from_its_tokenizers_side(project):
    options, folder = LEFT | {"truncation_side": "left"}, project.folder / "data"
    model = save(folder / "model", "BertModel", options, **SHORT)
    texts = [*TEXTS, *(" ".join(TEXTS[at:] + TEXTS[-1:] * 2) for at in range(3))]
    write_table(folder / "texts.csv", ["text", "id"], [(t, at) for at, t in enumerate(texts)])
    project.model(source="hf:data/model", data="data/texts.csv").until("reference")
    main = project.read("dataset/net/dataset.json")["sets"][0]
    samples = list(SampleSet(project.folder / "models/reference/net" / main))
    assert len(samples) == len(texts)
    for sample in samples:
        cut = {"truncation": True, "max_length": 160, "return_tensors": "pt"}
        with torch.no_grad():
            tokens = model(**tokenizer(**options)(texts[int(sample.id)], **cut)).last_hidden_state
        np.testing.assert_allclose(sample.arrays["embedding"], tokens.mean(1), atol=1e-5)


def test_a_graph_that_reads_its_first_token_overrules_a_tokenizer_that_pads_left(project):
    text = """(int64[batch, sequence] input_ids) => (float[batch, 4] y) {
        first = Gather<axis=1>(input_ids, zero)
        y = Gather(table, first) }"""
    project.give(graph(text, zero=np.array(0), table=normal(len(TOKENS), 4)))
    tokenizer(**LEFT).save_pretrained(project.folder / "data/tokenizer")
    (project.folder / "data/texts.txt").write_text("\n".join(TEXTS * 2))
    project.model(data="data/texts.txt", tokenizer="hf:data/tokenizer", shapes={"sequence": 16})
    rules = project.until("dataset").read("dataset/net/preprocessing/preprocessing.json")["text"]
    assert rules["padding_side"] == "right"


def test_an_older_bundle_pads_as_its_tokenizers_config_says(tmp_path):
    tokenizer(**LEFT).save_pretrained(tmp_path)
    stored = {"schema": 3, "kind": "text", "inputs": ["input_ids"]}
    encoder = TextEncoder(Preprocessing.parse(json.dumps(stored).encode(), "old"), tmp_path)
    assert encoder.arrays(encoder.tokens("one"), 5)["input_ids"].tolist() == [[0, 0, 2, 5, 3]]


def test_a_side_that_is_the_default_of_a_tokenizers_class_is_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.BertTokenizer, "truncation_side", "left")
    tokenizer().save_pretrained(tmp_path)
    preprocessing = Preprocessing(kind="text", inputs=[], text=text_rules(tokenizer()))
    found = TextEncoder(preprocessing, tmp_path).cut(TEXTS[-1], None, 9, lambda _: None)
    assert found.ids == tokenizer()(TEXTS[-1], truncation=True, max_length=9).input_ids
