import independent
import onnx
import pytest
from onnx import helper
from planting import assert_parts_at, plant, unmask_padding
from task_projects import assert_ruined, fixtures
from tiny_tasks import write_table

from trtforge import TrtforgeError
from trtforge.core.samples import SampleSet

example, project = fixtures("ranking")


def test_the_scores_are_those_of_transformers_and_scikit_learn(example):
    assert example.reported == example.independent(independent.ranking)


def test_an_engine_that_ranks_backwards_fails(example):
    def backwards(outputs, feed):
        outputs["logits"] *= -1

    assert_ruined(example.judged(backwards), "ndcg")


def test_a_model_that_ranks_backwards_closes_the_gate(project):
    model = onnx.load(project.folder / "models/export/net/model.onnx")
    next(node for node in model.graph.node if "logits" in node.output).output[0] = "forwards"
    model.graph.node.append(helper.make_node("Neg", ["forwards"], ["logits"]))
    project.give(model).model(source="data/net.onnx", task="ranking", tokenizer="data/model")
    assert project.params["models"]["net"]["scores"] == {"ndcg": {"at_least": 0.9}}
    with pytest.raises(TrtforgeError, match=r"The model is at fault.*reference's ndcg is 0\.[45]"):
        project.until("package")
    assert not (project.folder / "models/package").exists()
    assert not project.rows()["fp16", 2]["recommended"]


def test_calibration_parts_no_group_and_takes_none_from_fp16(example):
    held = [each.group for each in SampleSet(example.folder / "models/dataset/net/calibration")]
    assert [held.count(group) for group in set(held)] == [4, 4]
    assert example.rows()["fp16", 2]["accuracy"]["samples"] == 32


def test_rows_may_come_in_any_order_under_other_headings(project, example):
    rows = sorted(independent.table(project.data / "pairs.csv"), key=lambda row: row["text_pair"])
    lines = [(f"{row['label']}.0", row["text_pair"], row["text"]) for row in rows]
    write_table(project.data / "pairs.csv", ["Relevance", "Passage", "Query"], lines)
    project.configure(dataset={"calibration_samples": 0})
    assert project.scores() == pytest.approx(example.reported)


def test_a_label_that_is_no_number_is_named(project):
    rows = [("ada", "bo", 1), ("ada", "oslo", "high")]
    write_table(project.data / "pairs.csv", ["text", "text_pair", "label"], rows)
    project.refuses('line 3 of data/pairs.csv has the label "high"')


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"scores": {"ncdg": {"at_least": 0.9}}}, 'Did you mean "ndcg"'),
        ({"scores": {"ndcg": {"at_least": 90}}}, "For 90%, write 0.9"),
        ({"metric": "own:broken"}, "own:broken failed"),
    ],
)
def test_a_mistake_stops_the_score_stage(project, keys, message):
    (project.folder / "own.py").write_text("def broken(samples):\n    return next(samples)['x']\n")
    with pytest.raises(TrtforgeError, match=message):
        project.model(**keys).until("score", "score")


def test_unmasked_padding_parts_it_from_its_library(project, monkeypatch):
    unmask_padding(monkeypatch)
    assert_parts_at(project, "padding")


def test_a_wrong_activation_parts_it_from_its_library(project):
    assert_parts_at(plant(project, "metadata", sigmoid=False), "activation")
