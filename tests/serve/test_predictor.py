"""`trtforge.Predictor` and `trtforge predict`, on the CPU."""

import contextlib
import gc
import io
import itertools
import json
import os
import shutil
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from conftest import no_gpu_reason
from graphs import graph, ints, mlp, normal
from PIL import Image
from projects import ROOT, Project
from served import BUNDLE, TASKS, like, packaged, scored

from trtforge import Engine, Predictor, TrtforgeError
from trtforge.cli.predict import predict
from trtforge.compiler.graph.session import Session
from trtforge.core.logs import log
from trtforge.runtime.checks import integrity


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    return packaged(tmp_path_factory, "classification")


@pytest.fixture
def predictor(classifier):
    with Predictor.load(classifier / BUNDLE, device="cpu") as loaded:
        yield loaded


@pytest.fixture
def warnings(monkeypatch):
    said = []
    monkeypatch.setattr(log, "warning", said.append)
    return said


def test_an_image_may_be_a_path_bytes_pixels_or_a_picture(classifier, predictor):
    (file, *_), (expected, *_) = scored(classifier)
    forms = [file, str(file), file.read_bytes(), np.asarray(Image.open(file)), Image.open(file)]
    assert predictor(forms) == [like(expected)] * 5
    assert predictor([]) == []


def test_a_bad_item_is_named_and_costs_no_other(classifier, predictor, tmp_path):
    files, expected = scored(classifier)
    (cut := tmp_path / "cut.jpg").write_bytes(files[0].read_bytes()[:700])
    items = [files[0], cut, b"no image", files[1], "missing.jpg", 7, files[2]]
    found = predictor(items, errors="return")
    assert found[::3] == like(expected[:3])
    for number, words in {1: "cut.jpg", 2: "8 bytes", 4: "does not exist", 5: "given int"}.items():
        assert isinstance(found[number], TrtforgeError)
        assert str(found[number]).startswith(f"item {number}")
        assert words in str(found[number])
    stream = predictor.stream(items)
    assert next(stream) == like(expected[0])
    with pytest.raises(TrtforgeError, match=r"item 1 .*cut.jpg"):
        next(stream)
    assert predictor(files) == like(expected)


def test_an_error_that_is_kept_holds_no_item(classifier, predictor):
    items = [np.zeros((40, 40, 3), "u1"), np.zeros((2, 2, 9), "f"), b"no image"]
    alive = [weakref.ref(item) for item in items[:2]]
    found = predictor(items, errors="return")
    predictor.close()
    del items
    assert [isinstance(answer, TrtforgeError) for answer in found] == [False, True, True]
    assert [reference() for reference in alive] == [None, None]


def test_a_stream_keeps_its_order_reads_little_ahead_and_copies_a_reused_array(
    classifier, predictor
):
    pictures = [Image.open(file).resize((40, 40)) for file in scored(classifier)[0]]
    expected, frame, read = predictor(pictures), np.zeros((40, 40, 3), "u1"), itertools.count()

    def camera():
        for number in read:
            frame[:] = pictures[number % len(pictures)]
            yield frame

    found = list(itertools.islice(predictor.stream(camera()), 10 * len(pictures)))
    assert found == like(expected * 10)
    assert next(read) < len(found) + 200


def test_a_source_that_fails_first_gives_the_answers_before_it(classifier, predictor):
    (files, expected), found = scored(classifier), []

    def source():
        yield from files[:5]
        raise KeyError("the source")

    with pytest.raises(KeyError, match="the source"):
        found.extend(predictor.stream(source()))
    assert found == like(expected[:5])


def test_each_of_many_threads_gets_its_own_answer(classifier, predictor):
    files, expected = scored(classifier)
    with ThreadPoolExecutor(32) as pool:
        found = list(pool.map(lambda file: predictor([file])[0], files * 8))
    assert found == like(expected * 8)


@pytest.mark.parametrize("given", ["cat.jpg", b"bytes", np.zeros((9, 9, 3), "u1"), {"text": ""}, 3])
def test_one_item_is_not_taken_for_a_list(predictor, given):
    with pytest.raises(TrtforgeError, match=r"write predictor\(\[item\]\)"):
        predictor(given)


def test_an_image_with_no_pixels_is_named(predictor):
    with pytest.raises(TrtforgeError, match=r"item 0.*no pixels"):
        predictor([np.zeros((0, 0, 3), np.uint8)])


def test_bad_arguments_are_refused(classifier, predictor):
    with pytest.raises(TrtforgeError, match='"raise" or "return"'):
        predictor([], errors="skip")
    for options, words in (({"device": "tpu"}, "no device 'tpu'"), ({"max_wait_ms": -1}, "0 or")):
        with pytest.raises(TrtforgeError, match=words):
            Predictor.load(classifier / BUNDLE, **options)
    with pytest.raises(TrtforgeError, match="not a bundle"):
        Predictor.load(classifier / "models/engines/net/fp16/4", device="cpu")
    with pytest.raises(TrtforgeError, match="no graph for the CPU"):
        Predictor.load(ROOT / "tests/data/schema1/bundle", device="cpu")
    if no_gpu_reason():
        with pytest.raises(TrtforgeError, match="needs an NVIDIA GPU"):
            Predictor.load(classifier / BUNDLE)


def test_its_threads_end_with_it_and_a_fork_is_refused(classifier):
    files, before = scored(classifier)[0], set(threading.enumerate())
    closed, dropped = (Predictor.load(classifier / BUNDLE, device="cpu") for _ in range(2))
    assert closed(files) == like(dropped(files))
    if not (child := os.fork()):
        try:
            closed(files)
        except TrtforgeError as error:
            os._exit(7 * ("after the fork" in str(error)))
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
    started = set(threading.enumerate()) - before
    closed.close()
    del dropped
    gc.collect()
    for thread in started:
        thread.join(30)
    assert started
    assert not any(thread.is_alive() for thread in started)
    with pytest.raises(TrtforgeError, match="closed"):
        closed(files)


def test_a_text_that_is_cut_is_warned_of(tmp_path_factory, warnings):
    with Predictor.load(packaged(tmp_path_factory, "embedding") / BUNDLE, device="cpu") as loaded:
        loaded(["ada"] + ["bo " * 99] * 12)
    assert len(warnings) == 2
    assert any(said.startswith("The text was cut to 64 tokens in item ") for said in warnings)
    assert "The text was cut to 64 tokens in 10 items so far." in warnings


@pytest.mark.parametrize("task", ["classification", "embedding"])
def test_the_preprocessing_of_an_earlier_release_is_filled_in(tmp_path_factory, tmp_path, task):
    project = packaged(tmp_path_factory, task)
    old = shutil.copytree(project / BUNDLE, tmp_path / "old")
    stored = json.loads((file := old / "preprocessing/preprocessing.json").read_text())
    known = ("schema", "kind", "inputs", "image", "channels", "channels_last")
    file.write_text(json.dumps({key: stored[key] for key in known}))
    (old / integrity.CHECKSUMS).unlink()
    integrity.write_checksums(old)
    items, expected = scored(project)
    with Predictor.load(old, device="cpu") as loaded:
        assert loaded(items) == like(expected)


def test_a_uint8_bundle_gives_the_answers_of_the_model_as_exported(project):
    TASKS["classification"](project).model(task="classification", input_type="uint8")
    project.configure(precisions=["auto"], package={"allow_emulated": True})
    items, expected = scored(project.model(recipes={4: {}}).until("package").folder)
    with Predictor.load(project.folder / BUNDLE, device="cpu") as loaded:
        assert loaded(items) == like(expected)


def test_arrays_are_items_and_one_that_breaks_its_batch_fails_alone(project):
    text = """(int64[batch, 3] ids, float[batch, 4] x) => (float[batch, 4] y) {
        rows = Gather(table, ids)  total = ReduceSum<keepdims=0>(rows, one)
        root = Sqrt(x)  y = Add(total, root) }"""
    xs = abs(normal(20, 4))
    model, ids = graph(text, table=normal(9, 4), one=ints(1)), np.arange(60).reshape(20, 3) % 9
    project.configure(package={"allow_emulated": True}).give(model, ids=ids, x=xs)
    project.model(task="embedding").until("package")
    items = [{"ids": row, "x": x} for row, x in zip(ids, xs, strict=True)]
    items[1]["ids"], items[2]["x"], items[3]["x"] = ints(0, 1, 99), -xs[2], xs[:1]
    with Predictor.load(project.folder / BUNDLE, device="cpu") as loaded:
        first, outside, nan, batched, *others = loaded(items, errors="return")
    expected = Session(model)({"ids": ids, "x": xs})["y"].tolist()
    assert [first, *others] == like(expected[:1] + expected[4:])
    assert "item 1: the model failed on the CPU" in str(outside)
    assert 'item 2: the model gave NaN or infinity in "y"' in str(nan)
    assert "with no batch axis" in str(batched)


def test_package_cpu_decides_whether_an_engine_loads_on_the_cpu(project):
    project.configure(package={"allow_emulated": True}).give(mlp(), x=normal(20, 16))
    bundle, x = project.until("package").folder / BUNDLE, normal(9, 16)
    found = Engine.load(bundle, device="cpu").run(x)["y"]
    np.testing.assert_allclose(found, Session(mlp())({"x": x})["y"], atol=1e-5)
    project.configure(package={"allow_emulated": True, "cpu": False}).until("package", "report")
    with pytest.raises(TrtforgeError, match=r"leave package\.cpu on"):
        Engine.load(bundle, device="cpu")


def printed(folder, *arguments, as_json=True):
    with contextlib.chdir(folder), contextlib.redirect_stdout(io.StringIO()) as out:
        predict(*arguments, top=2, as_json=as_json, device="cpu")
    return json.loads(out.getvalue())["predictions"] if as_json else out.getvalue()


@pytest.mark.parametrize("form", ["net", BUNDLE])
def test_the_command_gives_a_classifiers_numbers_and_another_tasks_answers(
    tmp_path_factory, classifier, form
):
    files, expected = scored(classifier)
    top = [
        {
            "class": "abcdeé".index(each["label"]),
            "label": each["label"],
            "confidence": each["score"],
        }
        for each in expected[0][:2]
    ]
    assert printed(classifier, form, [str(files[0])]) == like(
        [{"input": str(files[0]), "top": top}]
    )
    project = packaged(tmp_path_factory, "question-answering")
    pairs, expected = scored(project)
    inline, *rows = printed(project, form, [json.dumps(pairs[0]), "data/rows.jsonl"])
    assert (inline["answer"], len(rows)) == (like(expected[0]), 24)
    said = printed(project, form, [json.dumps(pairs[0])], as_json=False)
    assert f"  answer: {expected[0]['answer']}  score: " in said


def test_the_command_answers_for_the_good_files_and_fails_for_the_bad(classifier, tmp_path):
    (tmp_path / "bad.jpg").write_text("no image")
    words = (classifier / BUNDLE, "bad.jpg", scored(classifier)[0][0], "--device", "cpu")
    done = Project(tmp_path).command("trtforge", "predict", *words)
    assert done.returncode == 1
    assert done.stdout.count("%") == 5
    assert "error: item 0 (bad.jpg): cannot read the image" in done.stdout
    assert "Traceback" not in done.stdout
