"""`trtforge conformance`."""

import json
from collections import Counter
from pathlib import Path

from tabulate import tabulate

from trtforge.compiler.build.machine import find_machine
from trtforge.compiler.graph import files
from trtforge.compiler.graph.walk import nodes
from trtforge.core.errors import TrtforgeError, listed
from trtforge.core.inputs import existing_file
from trtforge.evaluate.validate.conformance import node_cases, run_cases
from trtforge.project.cell import Cell
from trtforge.project.current import check_export_is_current


def conformance(
    model: str | None, operators: list[str], runtime: str, jobs: int, as_json: bool
) -> int:
    """Print how TensorRT does on ONNX's operator tests, and return how many results are wrong."""
    wanted = {*operators, *(_operators_of(model) if model else ())} or None
    machine = find_machine(runtime)
    cases = node_cases(wanted)
    untested = sorted((wanted or set()) - {case.operator for case in cases})
    if not cases:
        raise TrtforgeError(
            f"ONNX has no node test for {listed(untested)}.", "Names are as in ONNX, such as Relu."
        )
    outcomes = run_cases(cases, machine.target(), machine.gpu is not None, min(jobs, len(cases)))
    totals: Counter[str] = Counter(outcome.verdict for outcome in outcomes)
    if as_json:
        tests = [outcome.model_dump() for outcome in outcomes]
        print(
            json.dumps(
                {"schema": 1, "machine": machine.model_dump(), "totals": totals, "tests": tests},
                indent=1,
            )
        )
        return totals["wrong"]
    columns = (
        ("right", "wrong", "disputed", "will not build")
        if machine.gpu
        else ("builds", "will not build")
    )
    counts: Counter[tuple[str, str]] = Counter(
        (outcome.operator, outcome.verdict) for outcome in outcomes
    )
    lines = [
        [op, *(counts[op, column] for column in columns)]
        for op in dict.fromkeys(o.operator for o in outcomes)
    ]
    print(
        tabulate([*lines, ["All", *(totals[column] for column in columns)]], ["Operator", *columns])
    )
    for outcome in outcomes:
        if outcome.verdict in ("wrong", "disputed") or (wanted and outcome.detail):
            print(f"{outcome.name}: {outcome.detail}")
    if untested:
        print(f"ONNX has no node test for {listed(untested)}.")
    print(
        f"{machine.runtime} on {machine.gpu.name}."
        if machine.gpu
        else f"Built with {machine.runtime}, and not run: {machine.no_gpu_reason}"
    )
    return totals["wrong"]


def _operators_of(model: str) -> set[str]:
    if model.lower().endswith(".onnx"):
        file = existing_file(model, "the model")
    elif not (file := Cell(model).export / files.MODEL).exists():
        raise TrtforgeError(
            f'there is no exported model "{model}" here.', "Run `dvc repro`, or name an .onnx file."
        )
    else:
        check_export_is_current(model)
    return {node.op_type for node in nodes(files.load(Path(file), weights=False).graph)}
