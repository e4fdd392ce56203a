import pytest
from projects import ROOT

from trtforge import TrtforgeError
from trtforge.core.config.budgets import Budget, limits_for
from trtforge.project.params.load import load_params
from trtforge.project.params.schema import Params

CLEAN = """\
models:
  net:
    source: data/my net.onnx
    data: sample:photos
    accuracy: {relative_error: 0.001}
precisions: [fp16]
batch_sizes: [1, 8]
"""


def load(tmp_path, text, encoding="utf-8"):
    (tmp_path / "params.yaml").write_bytes(text.encode(encoding))
    return load_params(tmp_path / "params.yaml")


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("0.001", "1e-3"),
        CLEAN.replace("[1, 8]", '["1", 8]'),
        CLEAN + "build:\n  # profile: dynamic\nlower: {calibration: MAX}\n",
    ],
)
def test_a_file_as_people_save_it_equals_the_clean_one(tmp_path, text):
    assert load(tmp_path, text) == load(tmp_path, CLEAN)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("accuracy", "acuracy", 'models.net.acuracy: unknown key. Did you mean "accuracy"?'),
        (
            "relative_error",
            "rel_error",
            'models.net.accuracy.rel_error: unknown key. Did you mean "relative_error"?',
        ),
        ("batch_sizes", "batchsizes", 'batchsizes: unknown key. Did you mean "batch_sizes"?'),
        ("accuracy", "imgsz", 'models.net.imgsz: unknown key. Did you mean "shapes"?'),
        ("    data:", "    postprocess: {conf: 0.4}\n    data:", 'Did you mean "min_score"?'),
        ("    data:", "    task: segment\n    data:", 'Did you mean "instance-segmentation"?'),
        ("    data:", "    task: super_resolution\n    data:", 'Did you mean "image-to-image"?'),
        ("    data:", "    task: text-classification\n    data:", 'Did you mean "classification"?'),
        ("[fp16]", "[pf16]", '"pf16" is not a precision'),
        ("[fp16]", "[fp16, FP16]", "precisions: fp16 is listed twice"),
        ("[fp16]", "[]", "precisions: it is empty"),
        ("[fp16]", "fp16", "precisions: it must be a list. Write [fp16]"),
        ("[1, 8]", "[1, 8, 8]", "batch_sizes: 8 is listed twice"),
        ("[1, 8]", "[1; 8]", "'1; 8' is not a whole number"),
        ("[1, 8]", "[8.0]", "8.0 is not a whole number"),
        ("[1, 8]", "[0]", "batch_sizes.0: it must be greater than 0"),
        ("[1, 8]", str(list(range(1, 1002))), "1,001 cells, and the limit is 1,000"),
        ("net:", "my.net:", "models.my.net: a model's name becomes a folder"),
        ("net:", "a;rm -rf b:", "a model's name becomes a folder"),
        ("    data: sample:photos\n", "", "models.net.data: this key is required"),
        ("0.001", "'0,001'", "relative_error: it must be a valid number"),
        (
            "[1, 8]\n",
            "[1]\ngate: {min_top1: 0.95}",
            "min_top1: it is in percent. For 95%, write 95",
        ),
        ("    source", "\tsource", "cannot read"),
    ],
)
def test_a_mistake_is_named_with_its_path(tmp_path, old, new, message):
    with pytest.raises(TrtforgeError) as raised:
        load(tmp_path, CLEAN.replace(old, new))
    assert message in str(raised.value)


def test_utf16_is_refused_with_the_way_out(tmp_path):
    with pytest.raises(TrtforgeError, match="UTF-8"):
        load(tmp_path, CLEAN, "utf-16")


def test_the_template_shows_the_real_defaults():
    shown = load_params(ROOT / "params.yaml")
    assert shown == Params(
        models=shown.models, precisions=shown.precisions, batch_sizes=shown.batch_sizes
    )


def test_a_later_budget_wins_and_the_worst_case_limits_follow_it():
    limits = limits_for(
        "int8", Budget(relative_error=0.2, min_agreement=0.9), Budget(relative_error=0.01)
    )
    assert (limits.relative_error, limits.worst_sample_error, limits.min_agreement) == (
        0.01,
        0.04,
        0.9,
    )
