"""A model of sentence-transformers gives that library's answers, whatever its configs say."""

import json
import shutil
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import pytest
import torch
from huggingface_hub.errors import LocalEntryNotFoundError
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from text_models import TEXTS, Bundled, save

from trtforge import TrtforgeError
from trtforge.ingest.sources import hf_loading
from trtforge.ingest.sources.export import export
from trtforge.ingest.sources.settings import ExportSettings

PAIRS = list(zip(TEXTS, reversed(TEXTS), strict=True))


def write(folder, file, content):
    (folder / file).parent.mkdir(exist_ok=True)
    (folder / file).write_text(json.dumps(content))


def name_modules(folder, *kinds, first=""):
    paths = [first, *(f"{at}_{kind}" for at, kind in enumerate(kinds[1:], 1))]
    listed = [
        {"idx": at, "name": str(at), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for at, (kind, path) in enumerate(zip(kinds, paths, strict=True))
    ]
    write(folder, "modules.json", listed)


def old_embedder(folder, architecture="BertModel", mode="cls_token", first="", **config):
    """In the files of version 2, with a tokenizer that keeps case and pads on the left."""
    save(folder / first, architecture, {"do_lower_case": False, "padding_side": "left"}, **config)
    name_modules(folder, "Transformer", "Pooling", "Normalize", first=first)
    own = {"max_seq_length": 24, "do_lower_case": True}
    write(folder / first, "sentence_bert_config.json", own)
    pooling = {"word_embedding_dimension": 32, f"pooling_mode_{mode}": True}
    write(folder, "1_Pooling/config.json", pooling)
    return folder


def check_embedder(folder, scratch, traced=False):
    bundled = Bundled(folder, scratch, traced)
    library = SentenceTransformer(str(folder), device="cpu")
    for text in (*TEXTS, "  ada\n"):
        np.testing.assert_allclose(bundled.answer(text), library.encode(text), atol=2e-5)
    return bundled


def test_every_pooling_and_module_with_a_prompt_that_is_left_out(tmp_path):
    save(tmp_path / "base", "BertModel", max_position_embeddings=64)
    parts = [
        modules.Transformer(str(tmp_path / "base"), max_seq_length=40),
        modules.Pooling(32, modules.Pooling.POOLING_MODES, include_prompt=False),
        modules.Dense(6 * 32, 24),
        modules.LayerNorm(24),
        modules.Dropout(0.5),
        modules.Normalize(),
    ]
    prompts = {"prompts": {"query": "old river boat "}, "default_prompt_name": "query"}
    library = SentenceTransformer(modules=parts, truncate_dim=10, device="cpu", **prompts)
    library.save(str(tmp_path / "model"), create_model_card=False)
    bundled = check_embedder(tmp_path / "model", tmp_path, traced=True)
    assert bundled.info.default_ranges["sequence"].max == 40
    names = [node.name for node in bundled.graph.graph.node]
    assert any(name.startswith("encoder.layer.0.") for name in names)


def test_old_files_with_lower_case_and_a_transformer_in_a_folder_of_its_own(tmp_path):
    folder = old_embedder(tmp_path / "model", first="0_Transformer", max_position_embeddings=64)
    bundled = check_embedder(folder, tmp_path)
    assert bundled.info.size_limits == {"sequence": 64}
    assert bundled.info.default_ranges["sequence"].max == 24


def test_a_decoder_whose_class_generates_is_an_embedder(tmp_path):
    sizes = {"num_key_value_heads": 2, "head_dim": 16}
    check_embedder(
        old_embedder(tmp_path / "model", "Qwen3ForCausalLM", "lasttoken", **sizes), tmp_path
    )


@pytest.mark.parametrize("activation", [None, "torch.nn.modules.activation.Tanh"])
def test_a_cross_encoder_has_its_activation_and_its_length(tmp_path, activation):
    folder, sizes = tmp_path / "model", {"num_labels": 1, "max_position_embeddings": 64}
    marks = {"sbert_ce_default_activation_function": activation} if activation else {}
    save(folder, "BertForSequenceClassification", **sizes, **marks)
    if not activation:
        prompts = {"prompts": {"query": "old river "}, "default_prompt_name": "query"}
        saved = CrossEncoder(str(folder), max_length=20, device="cpu", **prompts)
        saved.save(str(folder := tmp_path / "saved"), create_model_card=False)
    bundled, library = Bundled(folder, tmp_path), CrossEncoder(str(folder), device="cpu")
    assert isinstance(library.activation_fn, torch.nn.Tanh if activation else torch.nn.Sigmoid)
    for pair in PAIRS:
        assert bundled.answer(pair) == pytest.approx(library.predict(pair), abs=2e-5)


@pytest.mark.parametrize(
    ("file", "content", "words"),
    [
        ("config_sentence_transformers.json", {"model_type": "SparseEncoder"}, "a SparseEncoder"),
        ("modules.json", [{"type": "a.StaticEmbedding", "path": ""}], "with a StaticEmbedding"),
        (
            "sentence_bert_config.json",
            {"processing_kwargs": {"text": {"add_special_tokens": False}}},
            "options of its own",
        ),
    ],
)
def test_what_a_bundle_cannot_do_is_refused(tmp_path, file, content, words):
    write(old_embedder(tmp_path), file, content)
    with pytest.raises(TrtforgeError, match=words):
        export(ExportSettings(source=f"hf:{tmp_path}"))


def test_a_chat_template_is_refused(tmp_path):
    template = {"chat_template": "one {{ messages[0].content }} two"}
    save(tmp_path / "base", "BertModel", template)
    library = SentenceTransformer(str(tmp_path / "base"), device="cpu")
    library.save(str(tmp_path / "model"), create_model_card=False)
    with pytest.raises(TrtforgeError, match="puts each text into a chat template"):
        export(ExportSettings(source=f"hf:{tmp_path}/model"))


def test_weights_that_the_library_would_leave_random_are_refused(tmp_path):
    config = json.loads((old_embedder(tmp_path) / "config.json").read_text())
    write(tmp_path, "config.json", config | {"num_hidden_layers": 2})
    with pytest.raises(TrtforgeError, match=r"encoder\.layer\.1.*left random"):
        export(ExportSettings(source=f"hf:{tmp_path}"))


@pytest.fixture
def snapshot(tmp_path, monkeypatch):
    """The embedder `me/tiny` in the hub's cache, with the hub out of reach."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    repository, commit = tmp_path / "models--me--tiny", "a" * 40
    folder = old_embedder(repository / "snapshots" / commit)
    write(folder, "config_sentence_transformers.json", {})
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    return folder


@pytest.mark.parametrize(
    "lost",
    ["modules.json", "1_Pooling", "sentence_bert_config.json", "config_sentence_transformers.json"],
)
def test_a_model_that_is_cached_in_part_is_refused_with_no_network(snapshot, tmp_path, lost):
    settings = ExportSettings(source="hf:me/tiny")
    assert hf_loading.load_sentence_transformer(settings).max_seq_length == 24
    shutil.move(snapshot / lost, tmp_path / "lost")
    with pytest.raises(TrtforgeError, match=f"{lost}.* is not cached, and the hub cannot"):
        export(settings)


def test_a_file_that_a_mirror_does_not_have_is_known_to_be_absent(snapshot, monkeypatch):
    def not_found(*_, **__):
        cause = OSError()
        cause.response = SimpleNamespace(status_code=404)
        raise LocalEntryNotFoundError("") from cause

    (snapshot / "modules.json").unlink()
    with monkeypatch.context() as online:
        online.setattr(huggingface_hub, "hf_hub_download", not_found)
        assert not hf_loading.is_sentence_transformer(ExportSettings(source="hf:me/tiny"))
    assert not hf_loading.is_sentence_transformer(ExportSettings(source="hf:me/tiny"))
