"""Each of timm's names finds its weights. The hub's cache is made here, with no network."""

import json
import sys

import huggingface_hub
import pytest
import timm
import torch
from safetensors.torch import save_file

from trtforge.ingest.sources import find_source
from trtforge.ingest.sources.from_timm import load_timm
from trtforge.ingest.sources.settings import ExportSettings

COMMIT, NAME = "b" * 40, "test_resnet.r160_in1k"


@pytest.fixture
def cached(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    def snapshot(repository):
        folder = tmp_path / f"models--{repository.replace('/', '--')}"
        for part in ("refs", f"snapshots/{COMMIT}"):
            (folder / part).mkdir(parents=True)
        (folder / "refs/main").write_text(COMMIT)
        return folder / "snapshots" / COMMIT

    return snapshot


def check(source, module):
    found = load_timm(ExportSettings(source=source))
    torch.testing.assert_close(found.state_dict(), module.state_dict())
    return found


def test_weights_in_another_repository_are_found_again_without_timm(cached, monkeypatch):
    config = timm.get_pretrained_cfg(NAME)
    for key, value in {
        "hf_hub_id": "me/own",
        "hf_hub_filename": "w.bin",
        "custom_load": True,
    }.items():
        monkeypatch.setattr(config, key, value)
    monkeypatch.setitem(timm.models._registry._model_pretrained_cfgs, NAME, config)
    module = timm.create_model(NAME)
    torch.save(module.state_dict(), cached("me/own") / "w.bin")
    check(f"timm:{NAME}", module)
    monkeypatch.setitem(sys.modules, "timm", None)
    assert find_source(f"timm:{NAME}").commit(None) == COMMIT


def test_a_model_that_is_not_on_the_hub_has_no_commit(cached):
    name = next(n for n in timm.list_pretrained() if not timm.get_pretrained_cfg(n).hf_hub_id)
    assert find_source(f"timm:{name}").commit(None) is None


def test_a_model_with_a_config_of_its_own_on_the_hub_or_in_a_folder(cached):
    module, folder = timm.create_model(NAME, num_classes=2), cached("me/tuned")
    config = {"architecture": "test_resnet", "num_classes": 2, "label_names": ["cat", "dog"]}
    (folder / "config.json").write_text(
        json.dumps(config | {"pretrained_cfg": module.pretrained_cfg})
    )
    save_file(module.state_dict(), folder / "model.safetensors")
    assert check("timm:hf-hub:me/tuned", module).pretrained_cfg["label_names"] == ["cat", "dog"]
    assert find_source("timm:hf-hub:me/tuned").commit(None) == COMMIT
    check(f"timm:local-dir:{folder}", module)
    assert find_source(f"timm:local-dir:{folder}").files() == [folder]
