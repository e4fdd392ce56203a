"""How often `trtforge diagnose` ranks a planted layer of ResNet-18 first, and repairs the cell.

    python benchmarks/diagnose_trials.py

Each plant leaves the fp32 function as it was. For int8, one input channel of a convolution is
made 500 times larger and its weights as much smaller. For fp16, a large number is added to a
convolution's bias and taken off after it. No GPU is needed.
"""

import contextlib
import io
import tempfile
from pathlib import Path

import numpy as np
from common import Project
from onnx import ModelProto, helper, numpy_helper
from ruamel.yaml import YAML

from trtforge.cli.diagnose import diagnose
from trtforge.compiler.graph import edit, files

TRIALS = 10


def plant(model: ModelProto, precision: str, random: np.random.Generator) -> str:
    nodes = list(model.graph.node)
    weights = {tensor.name: tensor for tensor in model.graph.initializer}
    index = random.choice([i for i, node in enumerate(nodes) if node.op_type == "Conv"][1:])
    conv = nodes[index]
    tensor = weights[conv.input[1 if precision == "int8" else 2]]
    values = numpy_helper.to_array(tensor)
    if precision == "int8":
        constant = np.ones((values.shape[1], 1, 1), "f")
        constant[random.integers(len(constant), size=4)] = 500
        values = values / constant
        nodes.insert(index, helper.make_node("Mul", [conv.input[0], "plant"], ["planted"], "gain"))
        conv.input[0] = "planted"
    else:
        constant = np.array(2000, "f")
        values = values + constant
        nodes.insert(index + 1, helper.make_node("Sub", ["planted", "plant"], conv.output, "shift"))
        conv.output[0] = "planted"
    tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    model.graph.initializer.append(numpy_helper.from_array(constant, "plant"))
    edit.set_nodes(model.graph, nodes)
    return conv.name


def trial(project: Project, export: Path, seed: int) -> tuple[bool, bool, str]:
    precision, model = ("int8", "fp16")[seed % 2], files.load(export)
    layer = plant(model, precision, np.random.default_rng(seed))
    project.model(source="data/net.onnx", keep_fp32=[], keep_16bit=[]).give(model)
    before = project.configure(precisions=[precision]).run()[precision, 4]["status"]
    with contextlib.redirect_stdout(printed := io.StringIO()), contextlib.chdir(project.folder):
        diagnose("net", precision, None)
    first = printed.getvalue().split("-\n")[1].split()[0]
    lines = YAML(typ="safe").load(printed.getvalue().partition("in params.yaml:\n")[2]) or {}
    after = project.model(**lines).run()[precision, 4]["status"]
    kept = sum(map(len, lines.values()))
    line = f"{precision}: planted {layer}, ranked {first}, kept {kept}: {before}, then {after}"
    return first == layer, (before, after) == ("failed", "passed"), line


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        project = Project(folder, dataset={"calibration_samples": 16, "evaluation_samples": 32})
        project.model(source="timm:resnet18.a1_in1k", data="sample:photos").until("export")
        export = files.save(
            files.load(Path(folder, "models/export/net", files.MODEL)), Path(folder, "source")
        )
        outcomes = []
        for seed in range(TRIALS):
            with contextlib.redirect_stdout(io.StringIO()):
                outcomes.append(trial(project, export, seed))
            print(outcomes[-1][2], flush=True)
    ranked, repaired = (sum(outcome[part] is True for outcome in outcomes) for part in (0, 1))
    print(f"Ranked first in {ranked} of {TRIALS}; pasting the lines repaired {repaired}.")


if __name__ == "__main__":
    main()
