import contextlib
import json
import re

import numpy as np
import onnx
import pytest
from graphs import graph, normal
from projects import NO_REPAIR
from ruamel.yaml import YAML

from trtforge import TrtforgeError
from trtforge.cli.diagnose import diagnose
from trtforge.compiler.precision.emulate import emulator
from trtforge.compiler.precision.lower import open_lowering
from trtforge.compiler.precision.quantizers import quantized_nodes
from trtforge.core.logs import show_progress
from trtforge.evaluate.search.diagnose import diagnose_engine
from trtforge.project import Cell
from trtforge.project.steps.validate import open_validator


def chain(planted, **weights):
    """Five products, with `planted` lines that turn h2 into p before the third."""
    text = f"""(float[batch, 32] x) => (float[batch, 32] y) {{
        h1 = MatMul(x, w1)
        h2 = MatMul(h1, w2)
        {planted}
        h3 = MatMul(p, w3)
        h4 = MatMul(h3, w4)
        y = MatMul(h4, w5)
    }}"""
    return graph(
        text, **{f"w{n}": normal(32, 32, seed=n, scale=0.18) for n in range(1, 6)} | weights
    )


def paste_and_rerun(project, precision, capsys, reduce=None):
    project.configure(precisions=[precision], lower=NO_REPAIR)
    assert project.run()[precision, 4]["status"] == "failed"
    capsys.readouterr()
    show_progress()
    with contextlib.chdir(project.folder):
        diagnose("net", precision.upper(), reduce)
    printed, progress = capsys.readouterr()
    assert re.search(r"Ranking the layers; up to about \d+ s left", progress)
    assert re.search(r"Trying with the worst .* kept; up to about \d+ s left", progress)
    lines = YAML(typ="safe").load(printed.split("in params.yaml:\n")[1])
    assert project.model(**lines).run()[precision, 4]["status"] == "passed"
    return printed, lines


def test_an_outlier_channel_is_traced_to_the_layer_that_quantises_it(project, capsys, tmp_path):
    gain = np.r_[300, np.ones(31)].astype("f")
    model = chain("p = Mul(h2, gain)", gain=gain, w3=normal(32, 32, scale=0.18) / gain[:, None])
    printed, lines = paste_and_rerun(
        project.give(model, x=normal(200, 32)), "int8", capsys, tmp_path / "bug"
    )
    assert lines == {"keep_16bit": ["h3_node"]}
    assert printed.split("-\n")[1].startswith("h3_node")
    reduced = onnx.load(tmp_path / "bug/model.onnx")
    onnx.checker.check_model(reduced)
    assert [node.name for node in reduced.graph.node if node.op_type == "MatMul"] == ["h3_node"]
    assert all(
        np.isfinite(a).all()
        for a in emulator(reduced)(dict(np.load(tmp_path / "bug/inputs.npz"))).values()
    )
    assert len(json.loads((tmp_path / "bug/inputs.json").read_text())) == 1


def test_cancellation_is_kept_in_fp32_with_what_reads_it(project, capsys):
    model = chain(
        "up = Add(h2, big)\n same = Identity(up)\n p = Sub(same, big)", big=np.float32(2000)
    )
    _, lines = paste_and_rerun(project.give(model, x=normal(40, 32)), "fp16", capsys)
    assert lines == {"keep_fp32": ["up_node", "same_node", "p_node"]}


def test_overflow_that_calibration_never_saw_is_named(project, capsys):
    model = chain("up = Mul(h2, big)\n p = Div(up, big)", big=np.float32(1000))
    np.save(project.folder / "data/calm.npy", normal(16, 32))
    project.model(calibration_data="data/calm.npy").give(model, x=normal(40, 32, scale=50))
    printed, lines = paste_and_rerun(project, "fp16", capsys)
    assert 'The first layer to overflow is "up_node"' in printed
    assert lines == {"keep_fp32": ["up_node", "p_node"]}


def test_it_needs_a_report(tmp_path):
    with contextlib.chdir(tmp_path), pytest.raises(TrtforgeError, match="dvc repro"):
        diagnose("net", "fp16", None)


def test_a_layer_that_runs_wrongly_in_8_bits_is_found_and_kept(project):
    project.configure(precisions=["int8"]).give(chain("p = Relu(h2)"), x=normal(200, 32)).run()

    def spoiled(model):
        broken = "h3_node" in {node.name for node in quantized_nodes(model)}
        run = emulator(model)
        return lambda feed: {
            name: array * (2 if broken else 1) for name, array in run(feed).items()
        }

    with contextlib.chdir(project.folder):
        cell = Cell("net", "int8", 4)
        lowering = open_lowering(
            cell.settings("lower"), cell.prepared, cell.calibration, cell.support
        )
        validator = open_validator(
            cell.settings("validate"), 4, cell.dataset, cell.prepared, cell.reference
        )
        failed = validator.judge(spoiled(lowering.lower().model))
        found = diagnose_engine(
            lowering,
            validator,
            failed,
            lambda pieces: [piece.error(spoiled(piece.model)(piece.feed)) for piece in pieces],
            lambda m: validator.judge(spoiled(m)),
        )
    assert (found.repaired, found.keep_16bit) == (True, ["h3_node"])
    assert 0 < found.share_left < 1
