"""Bundles on a machine that has only `trtforge-serving`, from its sdist, with NumPy 1.26."""

import json
import shutil
import sys

import numpy as np
import pytest
import tiny_generators as tiny
import triton_server
from graphs import normal
from looping import LoopProject
from projects import ROOT, command
from served import BUNDLE, TASKS, like, once, packaged, scored
from triton_server import ask, column, counts

from trtforge import Engine
from trtforge.ingest.datasets.raw import read_raw

ANSWER = """import importlib.util, json, pathlib, sys, numpy, trtforge, trtforge.runtime.gpu.dlpack
import trtforge.serve.gpu_images
assert numpy.__version__.startswith("1.26") and trtforge.__file__.startswith(sys.prefix)
assert not any(map(importlib.util.find_spec, ["torch", "transformers", "onnx", "dvc"]))
import pkgutil, trtforge.serve.command
held = {each.name for each in pkgutil.iter_modules(trtforge.__path__)}
assert held == {"core", "runtime", "serve", "tasks"}
jobs = json.loads(pathlib.Path("jobs.json").read_text())
found = [trtforge.Predictor.load(bundle, device="cpu")(items) for bundle, items in jobs]
pathlib.Path("answers.json").write_text(json.dumps(found, default=numpy.ndarray.tolist))
"""


def succeed(*words, **options):
    done = command(*words, **options)
    assert done.returncode == 0, done.stdout


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    """The variables that put that environment in place of this one."""

    def make(folder):
        succeed("uv", "venv", "--python", sys.executable, folder)
        succeed("uv", "build", "--sdist", "--out-dir", folder, ROOT / "serving")
        wanted = f"{next(folder.glob('*.tar.gz'))}[images,text,audio,host]"
        succeed("uv", "pip", "install", "--python", folder, wanted, "numpy==1.26.4")

    folder = once(tmp_path_factory, "environment", make)
    return {"PATH": f"{folder}/bin:/usr/bin:/bin", "PYTHONPATH": ""}


def test_every_task_gives_the_answers_that_validation_scored(machine, tmp_path_factory, tmp_path):
    projects = [packaged(tmp_path_factory, task) for task in TASKS]
    items, expected = zip(*map(scored, projects), strict=True)
    jobs = [(project / BUNDLE, own) for project, own in zip(projects, items, strict=True)]
    (tmp_path / "jobs.json").write_text(json.dumps(jobs, default=str))
    succeed("python", "-I", "-c", ANSWER, cwd=tmp_path, **machine)
    found = json.loads((tmp_path / "answers.json").read_text())
    for task, own, wanted in zip(TASKS, found, expected, strict=True):
        assert own == like(json.loads(json.dumps(wanted, default=np.ndarray.tolist))), task


@pytest.mark.parametrize("kind", ["gpt2", "whisper"])
def test_a_model_that_generates_gives_the_texts_that_validation_scored(machine, tmp_path, kind):
    project = LoopProject.made(tiny.generator(kind), tmp_path / kind, {"output": 8})
    items = list(read_raw(project.folder / "models/dataset/net/items").values())
    (tmp_path / "jobs.json").write_text(json.dumps([(project.bundle, items)], default=str))
    succeed("python", "-I", "-c", ANSWER, cwd=tmp_path, **machine)
    (found,) = json.loads((tmp_path / "answers.json").read_text())
    expected = [answer["text"] for answer in project.answers()]
    assert len(set(expected)) > 2
    assert sorted(answer["text"] for answer in found) == sorted(expected)


def test_a_real_triton_server_answers_and_joins_requests(machine, tmp_path_factory, tmp_path):
    site, repository = tmp_path / "site", tmp_path / "repository"
    wheel = ("--no-deps", "--link-mode=copy", "--target", site, triton_server.WHEEL)
    succeed("uv", "pip", "install", "--python", sys.executable, *wheel)
    photos, ranker = (packaged(tmp_path_factory, task) for task in ("classification", "ranking"))
    shutil.copytree(photos / "models/package/triton", repository)
    shutil.copytree(ranker / "models/package/triton/net_batch_4_items", repository / "ranker")
    for file in repository.glob("*/config.pbtxt"):
        text = file.read_text().replace("KIND_GPU gpus: [0]", "KIND_CPU").partition("\n")[2]
        file.write_text(text.replace(": 1000 }", ": 100000 }"))  # However busy this machine is.
    home = triton_server.prepare(site)
    with triton_server.serving(home, repository, tmp_path / "log", **machine) as address:
        images = normal(17, 3, 32, 32)
        parts = [images[:1], images[1:3], images[3:4], images[4:8], *images[8:, None]]
        found = ask(address, "net_batch_4", [{"image": part} for part in parts])
        with Engine.load(photos / BUNDLE, device="cpu") as engine:
            for part, result in zip(parts, found, strict=True):
                assert result.as_numpy("logits").tolist() == like(
                    engine.run(part)["logits"].tolist()
                )
        samples, runs = counts(address, "net_batch_4")
        assert (samples, runs < len(parts)) == (17, True)

        files, expected = scored(photos)
        contents = [file.read_bytes() for file in files]
        sent = [column(each) for each in contents] + [column(*contents[:3])]
        sent += [column(contents[0], b"no image"), column(str(files[0]))]
        *good, bad, path = ask(address, "net_batch_4_items", [{"item": each} for each in sent])
        answers = [json.loads(text) for each in good for (text,) in each.as_numpy("answer")]
        assert answers == like(expected + expected[:3])
        assert "item 1: cannot read the image of 8 bytes" in str(bad)
        assert "item 0: cannot read the image of" in str(path)
        assert counts(address, "net_batch_4_items")[1] < len(files) / 2
        first = [{"item": sent[0]}]
        (none,) = ask(address, "net_batch_4_items", first, {"min_score": "1.0"})
        assert json.loads(none.as_numpy("answer")[0, 0]) == []
        (refused,) = ask(address, "net_batch_4_items", first, {"min_score": "most"})
        assert "a number from 0 to 1" in str(refused)

        pairs, expected = scored(ranker)
        feeds = [{"item": column(query), "pair": column(text)} for query, text in pairs]
        *good, lone, bad = ask(
            address, "ranker", [*feeds, {"item": column("a")}, {"item": column(b"\xff")}]
        )
        assert [json.loads(each.as_numpy("answer")[0, 0]) for each in good] == like(expected)
        assert ("takes two texts" in str(lone), "not UTF-8" in str(bad)) == (True, True)
