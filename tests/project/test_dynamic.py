"""A dynamic profile's engine and search are each made once, by a stage."""

import json
from unittest.mock import Mock

import pytest
from graphs import detector, mlp, normal, two_stage

from trtforge.project.steps import build, search

DYNAMIC = {"batch_sizes": [1, 2, 4], "build": {"profile": "dynamic"}}
AUTO = {"precisions": ["auto"], "auto": {"precisions": ["fp16"]}}


@pytest.fixture
def made(monkeypatch):
    """Counts the searches and the builds."""
    spies = Mock(wraps=search.search), Mock(wraps=build.build_model)
    monkeypatch.setattr(search, "search", spies[0])
    monkeypatch.setattr(build, "build_model", spies[1])
    return lambda: tuple(spy.call_count for spy in spies)


def manifests(project):
    files = sorted(project.folder.glob("models/engines/net/*/*/manifest.json"))
    return [json.loads(file.read_text()) for file in files]


@pytest.mark.parametrize(
    ("model", "shape", "params", "expected"),
    [
        (mlp(), (20, 16), AUTO, (1, 1)),
        (two_stage(), (20, 12, 8), {}, (0, 1)),
    ],
    ids=["auto", "split"],
)
def test_every_batch_size_gets_the_same_files(project, made, model, shape, params, expected):
    project.configure(**DYNAMIC, **params).give(model, x=normal(*shape)).until("build")
    first, *others = manifests(project)
    assert (made(), others) == (expected, [first, first])
    assert (first["batch_range"], first["unsupported"]) == ([1, 4], None)


@pytest.mark.parametrize("only", [2, 4])
def test_a_model_with_one_batch_size_is_built_once_at_that_size(project, made, only):
    project.configure(**DYNAMIC, **AUTO).give(detector(batch=only), x=normal(40, 12, 8)).until(
        "build"
    )
    assert made() == (1, 1)
    for batch, manifest in zip(DYNAMIC["batch_sizes"], manifests(project), strict=True):
        assert manifest["batch_range"] == [batch, batch]
        refusal = f"The model cannot run at batch size {batch}."
        assert (
            manifest["unsupported"] is None if batch == only else refusal in manifest["unsupported"]
        )
