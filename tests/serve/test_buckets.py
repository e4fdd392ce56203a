"""Lengths that are chosen from the data: validated, served, and the best that there are."""

import itertools

import numpy as np
import onnx
import pytest
from graphs import graph, ints, normal
from projects import Project
from served import BUNDLE, TASKS, TEXT, bucketed, like, scored
from tiny_tasks import save_text_model, sentences, write_table

from trtforge import Predictor, TrtforgeError
from trtforge.core.config.timing import Benchmark
from trtforge.core.records.preprocessing import Preprocessing
from trtforge.core.samples import SampleSet
from trtforge.evaluate.benchmark.items import time_items
from trtforge.ingest.datasets.buckets import choose
from trtforge.ingest.datasets.raw import read_raw
from trtforge.runtime.engine import find_model, open_contexts


def lengths_in(project, name="own_sizes"):
    samples = SampleSet(project.folder / "models/dataset/net" / name)
    return [each.arrays["input_ids"].shape[1] for each in samples]


@pytest.mark.parametrize("seed", range(10))
def test_no_other_buckets_leave_less_padding(seed):
    random = np.random.default_rng(seed)
    lengths, count = np.minimum(random.geometric(0.04, 50), 100), 2 + seed % 3

    def padded(buckets):
        return sum(min(each for each in buckets if each >= length) for length in lengths)

    chosen, rivals = choose(lengths, count, 16, 100), range(16, 100, 8)
    assert chosen == sorted({*chosen})
    assert (len(chosen), chosen[-1]) == (count, 100)
    assert chosen[0] >= 16
    best = min(padded([*each, 100]) for each in itertools.combinations(rivals, count - 1))
    assert padded(chosen) == best


def test_data_of_one_length_needs_no_more_buckets_than_that_and_the_limit():
    assert choose([20] * 9, 4, 1, 128) == [24, 128]
    assert choose([6, 14, 30], 4, 1, 8192) == [8, 16, 32, 8192]
    assert choose([128] * 9, 4, 1, 128) == [128]


@pytest.mark.parametrize("task", ["embedding", "token-classification", "ranking"])
def test_a_bundle_runs_each_item_at_the_length_at_which_it_was_validated(tmp_path, task):
    project = bucketed(tmp_path, task)
    buckets = Preprocessing.load(tmp_path / BUNDLE / "preprocessing").buckets
    assert len(buckets) == 3
    assert {*lengths_in(project), *lengths_in(project, "max")} == {*buckets}
    report = (tmp_path / "reports/report.md").read_text()
    assert ", ".join(map(str, buckets)) in report
    assert "Padding changes" not in report
    items, expected = scored(tmp_path)
    with Predictor.load(tmp_path / BUNDLE, device="cpu") as predictor:
        assert predictor(items) == like(expected)
        encode = predictor._flow.model.encode
        served = [w.arrays["input_ids"].shape[1] for item in items for w in encode(item, print)]
    assert sorted(served) == sorted(lengths_in(project))
    assert served != sorted(served)  # The items that are timed are a fair mix.


def test_texts_that_are_tokenized_together_keep_their_own_answers_and_errors(tmp_path):
    bucketed(tmp_path)
    texts, _ = scored(tmp_path)
    items = [*texts, (texts[0], texts[1]), texts[0], 7, "half a pair: \ud800", *texts] * 3
    with Predictor.load(tmp_path / BUNDLE, device="cpu") as predictor:
        alone = [predictor([item], errors="return")[0] for item in items]
        together = predictor(items, errors="return")
    assert sum(isinstance(answer, TrtforgeError) for answer in together) == 6
    for one, other in zip(alone, together, strict=True):
        assert (
            isinstance(other, TrtforgeError)
            if isinstance(one, TrtforgeError)
            else other == like(one)
        )


def test_the_gain_is_timed_against_padding_to_the_longest(tmp_path):
    bucketed(tmp_path)
    contexts, warnings, seen = open_contexts(*find_model(tmp_path / BUNDLE), "cpu"), [], []
    run = contexts.run
    contexts.run = lambda feed: seen.append(feed["input_ids"].shape[1]) or run(feed)
    items = tmp_path / "models/dataset/net/items"
    (rate,) = time_items(contexts, 4, items, Benchmark(), warnings)
    assert rate.without_buckets > 0
    assert not warnings
    assert len(read_raw(items)) == 24
    assert seen[0] < seen[-1] == 64


def test_a_hub_classifier_scores_the_same_with_buckets_as_at_its_fixed_length(tmp_path):
    source = save_text_model(tmp_path, "SequenceClassification", None, ["bad", "good"])
    texts = [" ".join(words) for words in sentences([2, 3, 5, 9, 20, 40] * 5)]
    rows = [(text, ["bad", "good"][len(text) % 2]) for text in texts]
    data = write_table(tmp_path / "texts.csv", ["text", "label"], rows)
    project = Project(tmp_path / "project").model(source=f"hf:{source}", data=str(data))
    plain, short = (project.model(buckets=count).run()["fp16", 4] for count in (None, 4))
    assert plain["status"] == short["status"] == "passed"
    assert short["scores"] == plain["scores"]
    assert short["accuracy"]["samples"] == 30
    assert len({*lengths_in(project)}) == 3
    assert set(lengths_in(project, "evaluation")) == {128}


def test_a_model_that_cannot_be_padded_is_refused(tmp_path):
    project = TASKS["speech-recognition"](Project(tmp_path))
    with pytest.raises(TrtforgeError, match="takes no mask"):
        project.model(task="speech-recognition", buckets=3).until("dataset")


def test_a_model_that_ignores_its_mask_is_noted(tmp_path):
    project = TASKS["embedding"](Project(tmp_path))
    model = onnx.load(tmp_path / "data/net.onnx")
    next(node for node in model.graph.node if "total" in node.output).input[0] = "vectors"
    project.give(model).model(buckets=3).until("dataset")
    notes = project.read("dataset/net/dataset.json")["notes"]
    assert 'Padding changes output "embedding"' in notes[-1]


def test_no_bucket_is_shorter_than_the_model_can_run_and_each_token_is_compared(tmp_path):
    """Its convolution needs 20 tokens, and it takes their mean with the padding."""
    project = TASKS["embedding"](Project(tmp_path))
    model = graph(
        f"""({TEXT}) => (float[batch, 8, n] y) {{
            found = Gather(table, input_ids) turned = Transpose<perm=[0, 2, 1]>(found)
            wide = Conv(turned, w) mean = ReduceMean(turned, last) y = Add(wide, mean) }}""",
        table=normal(17, 8),
        w=normal(8, 8, 20, scale=0.1),
        last=ints(-1),
    )
    project.give(model).model(shapes={"length": 64}, buckets=3).until("dataset")
    assert min(lengths_in(project)) == 24
    notes = " ".join(project.read("dataset/net/dataset.json")["notes"])
    assert 'Padding changes output "y"' in notes
    assert "as long as its item's bucket" in notes
