"""The tasks that read one vector for each item, from their labels to a bundle's answers."""

import contextlib
import json

import numpy as np
import pytest
from graphs import graph, normal
from projects import Project
from sklearn.metrics import f1_score, mean_absolute_error

from trtforge import Predictor, TrtforgeError
from trtforge.cli.predict import predict
from trtforge.core.samples import SampleSet
from trtforge.tasks.classification import Classification
from trtforge.tasks.readers.label_sets import read_label_sets
from trtforge.tasks.readers.numbers import numbers_in

X, W = normal(40, 6), normal(6, 3, seed=1)
LOGITS = X @ W
TRUE = (LOGITS + normal(40, 3, seed=2)) > 0
NAMES = ["cat", "hot dog", "owl"]
BUNDLE = "models/package/bundles/net_batch_4"
MULTI = "multi-label-classification"


def linear(weights=W, tail="Identity"):
    ports = f"(float[batch, 6] x) => (float[batch, {weights.shape[1]}] y)"
    return graph(f"{ports} {{ z = MatMul(x, w) y = {tail}(z) }}", w=weights)


def labels(project):
    project.stage("probe")
    for stage in ("export", "dataset"):
        project.stage(stage, "net")
    samples = SampleSet(project.folder / "models/dataset/net/evaluation")
    return [sample.label for sample in sorted(samples, key=lambda sample: sample.number)]


@pytest.fixture(scope="module")
def tagger(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("tagger"), package={"allow_emulated": True})
    return (
        project.give(linear(), x=X, labels=TRUE).model(task=MULTI, classes=NAMES).until("package")
    )


@pytest.mark.slow
def test_every_class_gets_its_own_sigmoid_and_f1_is_scikit_learns(tagger, capsys):
    f1 = tagger.rows()["fp16", 4]["scores"]["f1"]["reference"]
    assert 0.5 < f1 == pytest.approx(f1_score(TRUE, LOGITS > 0, average="micro")) and f1 < 1
    with Predictor.load(tagger.folder / BUNDLE, device="cpu") as predictor:
        answers, (likely,) = predictor(list(X)), predictor([X[0]], min_score=0.5)
    for answer, logits in zip(answers, LOGITS, strict=True):
        assert [each["label"] for each in answer] == [NAMES[n] for n in np.argsort(-logits)]
        wanted = 1 / (1 + np.exp(np.sort(-logits)))
        assert [each["score"] for each in answer] == pytest.approx(wanted, abs=1e-5)
    assert len(likely) == (LOGITS[0] > 0).sum()
    capsys.readouterr()
    for model in (BUNDLE, "net"):
        with contextlib.chdir(tagger.folder):
            predict(model, ["data/samples.npz", str(X[1].tolist())], 5, True, "cpu")
        printed = [each["answer"] for each in json.loads(capsys.readouterr().out)["predictions"]]
        assert [own[0]["label"] for own in printed] == [
            a[0]["label"] for a in [*answers, answers[1]]
        ]


@pytest.mark.parametrize("count", [1, 3])
def test_a_regressor_gives_its_values_and_mae_is_scikit_learns(project, count):
    values = LOGITS[:, :count].squeeze()
    targets = values + normal(*values.shape, seed=3, scale=0.1)
    project.configure(package={"allow_emulated": True}).give(linear(W[:, :count]), x=X, y=targets)
    row = project.model(task="regression").until("package").rows()["fp16", 4]
    assert row["scores"]["mae"]["reference"] == pytest.approx(
        mean_absolute_error(targets, values), 1e-4
    )
    with Predictor.load(project.folder / BUNDLE, device="cpu") as predictor:
        answers = predictor(X.tolist())
        with pytest.raises(TrtforgeError, match="the task regression list none"):
            predictor(list(X), min_score=0.5)
    assert type(answers[0]) is (float if count == 1 else list)
    assert np.array(answers) == pytest.approx(values, abs=1e-5)


@pytest.mark.parametrize(
    "written",
    [
        ['["cat", "owl"]', "[]", "['hot dog']"],
        ["cat;owl", "", "Hot Dog"],
        ["owl, cat", "", "hot dog"],
        ["cat owl", "", "hot dog"],
        ["0 2", "", "1"],
        ["[0, 2]", "[]", "[1]"],
        ["[1. 0. 1.]", "[0, 0, 0]", "[False, True, False]"],
    ],
)
def test_label_sets_as_people_write_them(written):
    assert list(read_label_sets(written, NAMES, 3, print)[0].values()) == [[0, 2], [], [1]]


def test_a_model_with_one_score_takes_flags_or_two_names():
    assert read_label_sets(["0", "1"], ["spam"], 1, print)[0] == {"0": [], "1": [0]}
    assert read_label_sets(["ad", "ham"], ["ad"], 1, print)[0] == {"ad": [0], "ham": []}


@pytest.mark.parametrize(
    ("written", "message"),
    [(["cat;dog"], "no class called"), (["[3]"], "0 to 2"), (["[0, 1, 0, 0]"], "4 flags")],
)
def test_a_label_set_that_fits_no_class_is_refused(written, message):
    with pytest.raises(TrtforgeError, match=message):
        read_label_sets(written, NAMES, 3, print)


def test_a_comma_is_decimal_only_where_the_labels_show_it():
    assert numbers_in(["1,5", "1,250"]) == {"1,5": [1.5], "1,250": [1.25]}
    with pytest.raises(TrtforgeError, match='"1,250" is not a number'):
        numbers_in(["900", "1,250"])


def test_texts_and_images_take_a_column_for_each_class(tmp_path):
    import served

    flags = np.arange(24)[:, None] >> np.arange(8) & 1
    texts = served.embedding(Project(tmp_path / "texts"))
    texts.model(task=MULTI, classes=list("abcdefgh"), data="data/rows.csv")
    lines = [f"ada {'bo ' * n},{','.join(map(str, row))}" for n, row in enumerate(flags)]
    (texts.folder / "data/rows.csv").write_text("\n".join(["Text,A,b,c,d,e,f,g,h", *lines]))
    wanted = [np.flatnonzero(row).tolist() for row in flags]
    assert labels(texts) == wanted
    photos = served.classification(Project(tmp_path / "photos")).model(task=MULTI)
    lines = [f"{n:02}.jpg,{c}" for n, own in enumerate(wanted) for c in own or [""]]
    (photos.folder / "data/photos/metadata.csv").write_text("\n".join(["file_name,tags", *lines]))
    assert labels(photos) == wanted


@pytest.mark.parametrize(
    ("problem", "count", "takes", "task"),
    [
        (None, 3, "input_ids", "classification"),
        (None, 1, "input_ids", "ranking"),
        (None, 1, "pixel_values", MULTI),
        (None, 1, "input_values", "classification"),
        ("single_label_classification", 2, "pixel_values", "classification"),
        ("multi_label_classification", 3, "input_values", MULTI),
        ("multi_label_classification", 1, "input_ids", MULTI),
        ("regression", 1, "input_ids", "regression"),
        ("regression", 4, "pixel_values", "regression"),
    ],
)
def test_a_config_names_the_task_as_it_names_the_pipelines_activation(problem, count, takes, task):
    import transformers

    config = transformers.BertConfig(problem_type=problem, num_labels=count)
    assert Classification.of_head("classification", config, takes) == task
