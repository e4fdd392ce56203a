import math
import shutil

import numpy as np
import onnx
import pytest
import sacrebleu
import tiny_generators as tiny
import torch
from looping import LoopProject, greedy_texts
from planting import assert_parts_at

from trtforge import Predictor, TrtforgeError
from trtforge.compiler.build.carried_state import engine_graphs
from trtforge.compiler.build.one_token import MANY_KEYS
from trtforge.compiler.graph import files
from trtforge.compiler.graph.session import Session
from trtforge.core.records.graph import Goal
from trtforge.evaluate.validate.held_out import hold_out
from trtforge.project import Cell
from trtforge.runtime.drivers.loop import record as names
from trtforge.runtime.drivers.loop.sampling import Sampling
from trtforge.runtime.manifest import Manifest
from trtforge.tasks.generated import Written
from trtforge.tasks.generation import Generation

OUTPUT = 105
PROMPTS = tiny.prompts()


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    model = tiny.generator("llama", repetition_penalty=1.2)
    shapes = {"prompt": 16, "output": OUTPUT}
    return LoopProject.made(model, tmp_path_factory.mktemp("decoder"), shapes)


@pytest.fixture(scope="module")
def expected(example):
    return greedy_texts(example.data / "model", PROMPTS, OUTPUT)


@pytest.fixture
def project(example, tmp_path):
    return example.copy(tmp_path)


def test_unmasked_padding_parts_it_from_its_library(project, monkeypatch):
    encode = Generation.encode

    def wrong(*given):
        windows = encode(*given)
        windows[0].arrays[names.MASK][:] = 1
        return windows

    monkeypatch.setattr(Generation, "encode", wrong)
    assert_parts_at(project, "padding")


def test_a_batch_of_mixed_lengths_gets_the_texts_of_transformers(example, expected):
    assert len({len(text.split()) for text in expected}) > 3
    assert example.rows()["fp16", 2]["status"] == "passed"
    with Predictor.load(example.bundle, device="cpu") as predictor:
        assert predictor(PROMPTS) == [{"text": text} for text in expected]
        pieces = list(predictor.stream_text(PROMPTS[0]))
    assert "".join(pieces) == expected[0]
    assert len(pieces) == len(expected[0].split())


@pytest.mark.gpu
def test_the_engine_gets_the_texts_of_transformers(project, expected):
    project.configure(precisions=["fp32"]).until("package", "support")
    assert project.rows()["fp32", 2]["loop"]["tokens_per_second"] > 0
    script = "import sys, trtforge\nprint(trtforge.Predictor.load(sys.argv[1])(sys.argv[2:]))"
    done = project.command("python", "-c", script, project.bundle, *PROMPTS)
    assert done.stdout.strip() == str([{"text": text} for text in expected])


@pytest.mark.gpu
def test_the_engine_streams_its_text_and_samples_by_its_seed(example):
    def drawn(seed):
        with Predictor.load(example.bundle, temperature=2.0, seed=seed) as predictor:
            return predictor(PROMPTS[:1])

    with Predictor.load(example.bundle) as predictor:
        greedy = predictor(PROMPTS[:1])
        assert "".join(predictor.stream_text(PROMPTS[0])) == greedy[0]["text"]
    assert drawn(1) == drawn(1) != greedy


def test_perplexity_is_that_of_the_references_answers(example, expected):
    model, words = tiny.generator("llama"), tiny.tokenizer()
    model.generation_config.repetition_penalty, losses = 1.2, []
    for prompt in PROMPTS:
        ids = words(prompt, return_tensors="pt")["input_ids"]
        whole = model.generate(ids, max_new_tokens=OUTPUT)
        logits = model(whole).logits[0, ids.shape[1] - 1 : -1]
        answer = whole[0, ids.shape[1] :]
        losses += torch.nn.functional.cross_entropy(logits, answer, reduction="none").tolist()
    assert example.reported == pytest.approx({"perplexity": math.exp(np.mean(losses))}, rel=1e-4)


def test_targets_are_scored_by_chrf(project, expected):
    targets = [" ".join(text.split()[::2]) for text in expected]
    tiny.write_table(project.data / "texts.csv", Prompt=PROMPTS, Target=targets)
    chrf = sacrebleu.corpus_chrf(expected, [targets]).score / 100
    assert 0.2 < chrf < 0.9
    assert project.scores() == pytest.approx({"chrf": chrf})


def test_an_accent_counts_the_same_however_a_target_spells_it(example):
    task, answer = example._validator().task, Written("d\u00e9j\u00e0 vu", [], [], [])
    assert task.score(task.tally(answer, "de\u0301ja\u0300 vu")[None]) == {"chrf": 1}


def test_a_prompt_that_is_too_long_is_named(project):
    tiny.write_table(project.data / "texts.csv", text=[*PROMPTS, "w40 " * 17])
    project.refuses(r"line 10 of data/texts.csv: the prompt has more than the 16 tokens")


def test_more_positions_than_the_model_has_are_refused(project):
    with pytest.raises(TrtforgeError, match="need 2100 positions, and the model has 2048"):
        project.model(shapes={"prompt": 2000, "output": 100}).until("export")


@pytest.mark.parametrize("key", ["sequence", "input_ids:1", "forced:1"])
def test_shapes_takes_only_the_prompt_and_the_output(project, key):
    with pytest.raises(TrtforgeError, match=f'no "{key}" to set.\nIt has "prompt", "output"'):
        project.model(shapes={"prompt": 16, key: 8}).until("check")


def test_the_engine_keeps_its_cache_in_fp16_and_takes_no_forced_tokens(example):
    manifest = Manifest.load(example.bundle)
    lowered = files.load(example.folder / "models/lowered/net/fp16" / files.MODEL)
    (step,) = engine_graphs(lowered, manifest.interface)
    caches = [each for each in (*step.graph.input, *step.graph.output) if "cache" in each.name]
    assert [each.type.tensor_type.elem_type for each in caches] == [onnx.TensorProto.FLOAT16] * 8
    assert list(manifest.interface.inputs) == [names.IDS, names.MASK]
    assert "Tile" not in {node.op_type for node in step.graph.node}  # TensorRT drops a mask's.


def test_joining_a_layers_cache_writes_changes_no_value(example):
    interface = Manifest.load(example.bundle).interface
    generator, model = example.generator(), files.load(example.prepared_graph)
    feed = {
        name: a for name, a in example._validator().first_feed().items() if name != names.FORCED
    }
    plain = generator.run(feed)[names.TOKENS]
    (step,) = engine_graphs(model, interface)
    added = [node.op_type for node in step.graph.node if "/joined/" in node.name]
    assert (added.count("And"), added.count("Mul")) == (2, 2)
    session = Session(step)
    generator.steps.step.run = lambda state, _: session(state)
    assert np.array_equal(generator.run(feed)[names.TOKENS], plain)


def test_the_forms_for_one_token_change_no_logit(example):
    interface = Manifest.load(example.bundle).interface
    generator, model = example.generator(), files.load(example.prepared_graph)
    feed = example._validator().first_feed()
    feed[names.FORCED] = feed[names.FORCED][:, :8]
    plain = generator.run(feed)[names.LOGITS]
    (step,) = engine_graphs(model, interface, one_row=True)
    assert [node.op_type for node in step.graph.node].count("ReduceSum") == 2 * 5
    session = Session(step)
    generator.steps.step.run = lambda state, _: session(state)
    np.testing.assert_allclose(generator.run(feed)[names.LOGITS], plain, atol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["llama", "gpt2", "t5"])
def test_one_row_with_a_long_cache_gets_the_texts_of_transformers(kind, tmp_path):
    shapes = {"prompt": MANY_KEYS, "output": 16}
    settings = {"batch_sizes": [1], "precisions": ["fp32"]}
    project = LoopProject.made(tiny.generator(kind), tmp_path, shapes, **settings)
    script = "import sys, trtforge\nprint(trtforge.Predictor.load(sys.argv[1])(sys.argv[2:]))"
    done = project.command("python", "-c", script, project.bundle, *PROMPTS)
    texts = greedy_texts(project.data / "model", PROMPTS, 16)
    assert done.stdout.strip() == str([{"text": text} for text in texts])


def test_stacked_heads_become_grouped_attention_and_pass(project):
    recipe = {"rewrites": ["attention", "groups"]}
    project.configure(precisions=["auto"]).model(recipes={2: recipe}).until("report", "support")
    row = project.rows()["auto", 2]
    assert row["status"] == "passed", row["reason"]
    assert not any("changed nothing" in note for note in row["notes"])


@pytest.mark.parametrize("precision", ["bf16", "int8", "int4", "auto"])
def test_every_kind_of_precision_builds_and_is_judged(project, precision):
    sampling = {"calibration_samples": 2, "evaluation_samples": 6}
    project.configure(precisions=[precision], dataset=sampling).until("report", "dataset")
    row = project.rows()[precision, 2]
    assert row["engine"]
    assert 1e-4 < row["accuracy"]["relative_error"] < 0.3


def test_a_search_reads_texts_with_only_the_calibration_samples_at_hand(example, tmp_path):
    """A worker is sent no more. On a GPU, a trial's own free runs are decoded."""
    calibration = shutil.copytree(example.folder / Cell("net").calibration, tmp_path / "sent/few")
    whole, graph = example._validator(), example.prepared_graph
    held = hold_out(
        graph, whole.interface, calibration, Goal(tolerance=whole.tolerance), 2, tmp_path
    )
    for validator in (held.all, held.unseen):
        assert validator.judge(example.generator().run).problems == []


def one_place_late(feed, found, run):
    return (
        run(feed | {names.SLOTS: feed[names.SLOTS] + 1}) if len(feed[names.SLOTS]) == 1 else found
    )


def leaking_padding(feed, found, run):
    return run(feed | {names.PADS: np.maximum(feed[names.PADS] - 1, 0)})


def forgetting_after_token_100(feed, found, run):
    if feed[names.SLOTS][0] < 16 + 100:
        return found
    return run(feed | {"cache/1/values": feed["cache/1/values"] * 0})


def choosing_the_second_best(feed, found, run):
    return found | {names.CHOICE: np.argsort(found[names.SCORES])[:, -2]}


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (one_place_late, "logits#step"),
        (leaking_padding, "logits#step 1"),
        (forgetting_after_token_100, "logits#step 105"),
        (choosing_the_second_best, "The answers agree with the reference's to 0"),
    ],
)
def test_a_planted_fault_fails(example, fault, message):
    generator = example.generator()
    step = generator.steps.step
    sound = step.run

    def run(feed, _):
        found = sound(feed, None)
        slots = {names.following(names.SLOTS): found[names.following(names.SLOTS)]}
        known = feed | {names.HISTORY: np.maximum(feed[names.HISTORY], 0)}
        faulty = fault(known, found, lambda changed: sound(changed, None))
        history = names.following(names.HISTORY)
        return faulty | slots | {history: found[history]}

    step.run = run
    assert message in " ".join(example.verdict(generator).problems)


def test_a_cache_left_over_from_the_last_item_fails(example):
    generator, left = example.generator(), {}
    step = generator.steps.step
    sound = step.run
    assert example.verdict(generator).problems == []

    def run(feed, _):
        found, name = sound(feed, None), names.following("cache/0/keys")
        if len(feed[names.SLOTS]) > 1:
            found[name], left[name] = left.get(name, found[name]), found[name]
        return found

    step.run = run
    assert "left over from an earlier run" in " ".join(example.verdict(generator).problems)


def test_one_free_run_that_strays_is_no_tie(example):
    generator = example.generator()
    sound, first = generator.run, example._validator().samples.first(6)[-1][names.IDS]

    def run(feed):
        found = sound(feed)
        found[names.TOKENS][(feed[names.IDS] == first).all(1), 0] += 1
        return found

    generator.run = run
    (problem,) = example.verdict(generator).problems
    assert problem.startswith("At step 1 of ")


def test_sampling_follows_the_seed_and_not_the_batch(example, expected):
    def sampled(items, **options):
        with Predictor.load(example.bundle, device="cpu", **options) as predictor:
            return [answer["text"] for answer in predictor(items)]

    first = sampled(PROMPTS[:3], temperature=0.8, top_p=0.9, seed=1)
    assert first != expected[:3]
    assert sampled(PROMPTS[2::-1], temperature=0.8, top_p=0.9, seed=1) == first[::-1]
    assert sampled(PROMPTS[:3], temperature=0.8, top_p=0.9, seed=2) != first
    assert sampled(PROMPTS[:3], top_p=1e-6) == expected[:3]


def test_tokens_are_drawn_by_their_chances_within_the_top():
    rows, chances = 4000, np.array([0.05, 0.5, 0.15, 0.3])
    draw = Sampling(2, 0.9).drawing({"item": np.arange(rows)}, rows)
    shares = np.bincount(draw(np.tile(2 * np.log(chances), (rows, 1)))) / rows
    assert shares == pytest.approx([0, 0.5 / 0.95, 0.15 / 0.95, 0.3 / 0.95], abs=0.025)
    assert shares[0] == 0
