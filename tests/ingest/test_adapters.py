"""An adapter folder of peft gives the answers of its base with the adapter on."""

import json

import numpy as np
import peft
import pytest
import torch
import transformers
from text_models import TEXTS, TOKENS, Bundled, save, tokenizer

from trtforge import TrtforgeError
from trtforge.ingest.sources import hf_loading
from trtforge.ingest.sources.settings import ExportSettings

IDS = tokenizer()(TEXTS[3], return_tensors="pt").input_ids


def trained(model, folder, **options):
    """Every weight that training would change is changed."""
    adapted = peft.get_peft_model(model, peft.LoraConfig(**options))
    for weight in adapted.parameters():
        if weight.requires_grad:
            weight.data.normal_(0, 0.3)
    adapted.eval().save_pretrained(
        folder, save_embedding_layers=len(TOKENS) != model.config.vocab_size
    )
    return adapted


def loaded(folder):
    return hf_loading.load_model(ExportSettings(source=f"hf:{folder}"))


@pytest.fixture
def classifier(tmp_path):
    """Its base has a head of two classes, and the adapter has its own of three."""
    save(tmp_path / "base", "BertForSequenceClassification", max_position_embeddings=96)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        tmp_path / "base", num_labels=3, ignore_mismatched_sizes=True
    )
    return trained(model, tmp_path / "adapter", task_type="SEQ_CLS")


def test_a_classifier_has_its_own_head_and_its_bases_tokenizer(classifier, tmp_path):
    bundled = Bundled(tmp_path / "adapter", tmp_path)
    assert (bundled.info.task, len(bundled.info.classes)) == ("classification", 3)
    assert not any("lora" in name for name, _ in bundled.module.named_parameters())
    expected = classifier(IDS).logits.detach()
    np.testing.assert_allclose(bundled.outputs(TEXTS[3])["logits"], expected, atol=1e-4)


@pytest.mark.parametrize("task", ["CAUSAL_LM", None])
def test_a_decoder_with_further_tokens_whose_head_shares_its_embeddings(tmp_path, task):
    save(tmp_path / "base", "LlamaForCausalLM", tie_word_embeddings=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    model.resize_token_embeddings(len(TOKENS) + 2, mean_resizing=False)
    options = {"task_type": task, "target_modules": ["q_proj", "embed_tokens"]}
    adapted = trained(model, tmp_path / "adapter", **options)
    found = loaded(tmp_path / "adapter")(IDS).logits
    torch.testing.assert_close(found, adapted(IDS).logits, atol=1e-4, rtol=0)


def test_a_head_that_the_adapter_did_not_save_is_refused(tmp_path):
    save(tmp_path / "base", "BertModel")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "base")
    trained(model, tmp_path / "adapter")
    with pytest.raises(TrtforgeError, match=r"classifier\.weight.*left random"):
        loaded(tmp_path / "adapter")


def test_an_adapter_of_another_model_is_refused(classifier, tmp_path):
    save(tmp_path / "base", "BertForSequenceClassification", num_hidden_layers=2)
    with pytest.raises(TrtforgeError, match=r"does not fit.*layer\.1"):
        loaded(tmp_path / "adapter")


def test_the_base_is_in_the_key_and_one_that_is_gone_is_named(classifier, project, tmp_path):
    def key():
        project.stage("probe")
        return next(project.folder.glob("models/**/export-net.json")).read_text()

    (project.folder / "data/texts.txt").write_text("\n".join(TEXTS))
    project.model(source=f"hf:{tmp_path}/adapter", data="data/texts.txt")
    before = key()
    save(tmp_path / "base", "BertForSequenceClassification", initializer_range=0.1)
    assert key() != before
    file = tmp_path / "adapter/adapter_config.json"
    moved = {"base_model_name_or_path": str(tmp_path / "gone")}
    file.write_text(json.dumps(json.loads(file.read_text()) | moved))
    with pytest.raises(TrtforgeError, match="Set base_model_name_or_path"):
        key()
