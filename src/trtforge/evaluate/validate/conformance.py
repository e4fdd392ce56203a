"""ONNX's own single-operator tests, through the path that builds and runs every engine."""

import contextlib
import json
import signal
import tempfile
import warnings
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import ml_dtypes
import numpy as np
from onnx import ModelProto, TensorProto, numpy_helper
from onnx.reference import ReferenceEvaluator
from pydantic import BaseModel

from trtforge.compiler.build.engine import build
from trtforge.compiler.build.network import shape_inputs
from trtforge.compiler.graph import edit, files
from trtforge.compiler.graph.normalize import normalized, random_nodes
from trtforge.compiler.graph.session import Session
from trtforge.compiler.graph.split import known_refusals
from trtforge.compiler.graph.walk import declared, declared_inputs, describe
from trtforge.compiler.graph.widen import HALVES, float_types, widened
from trtforge.core.errors import GraphError, TrtforgeError, UnsupportedError, brief
from trtforge.core.isolation import isolated
from trtforge.core.records.hardware import BuildSettings, Target
from trtforge.core.tensors import Array, Arrays, is_float, portable
from trtforge.runtime.gpu import cuda
from trtforge.runtime.tensorrt import library
from trtforge.runtime.tensorrt.plan import Plan
from trtforge.runtime.tensorrt.runner import Runner

Verdict = Literal["right", "wrong", "disputed", "builds", "will not build"]
SECONDS_PER_CASE = 30
# Beside each test's own relative tolerance: the fp32 limit, as a share of the largest value.
OF_PEAK = 1e-4


@dataclass
class Case:
    """One of ONNX's tests of a single operator."""

    name: str
    operator: str
    model: ModelProto
    feed: Arrays
    expected: Arrays
    rtol: float = 1e-3


class Outcome(BaseModel):
    """What an engine made of one such test."""

    name: str
    operator: str
    verdict: Verdict
    """`builds` is as far as a machine with no GPU can tell. `disputed` is a result that the test
    calls wrong, and that another runtime gives for the untouched graph."""
    detail: str = ""


def node_cases(operators: Collection[str] | None = None) -> list[Case]:
    """The tests of one node, on tensors, with no randomness."""
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        from onnx.backend.test.case.node import collect_testcases

        tests = collect_testcases(None)
    cases = []
    for test in tests:
        model = test.model
        if (
            model is None
            or not test.data_sets
            or len(model.graph.node) != 1
            or "_expanded" in test.name
        ):
            continue
        graph, (inputs, outputs) = model.graph, test.data_sets[0]
        if operators is not None and graph.node[0].op_type not in operators:
            continue
        try:
            feed, expected = _named(graph.input, inputs), _named(graph.output, outputs)
        except TrtforgeError:
            continue
        if random_nodes(_with_constants(model, feed, list(feed))):
            continue
        cases.append(Case(test.name, graph.node[0].op_type, model, feed, expected, test.rtol))
    return cases


def run_cases(cases: Sequence[Case], target: Target, has_gpu: bool, jobs: int) -> list[Outcome]:
    """Each case's outcome, from `jobs` processes."""
    shares = [cases[index::jobs] for index in range(jobs)]
    with ThreadPoolExecutor(jobs) as pool:
        done = pool.map(lambda share: list(_surviving(share, target, has_gpu)), shares)
        return sorted((o for share in done for o in share), key=lambda o: (o.operator, o.name))


def _surviving(cases: Sequence[Case], target: Target, has_gpu: bool) -> Iterator[Outcome]:
    """One process takes case after case. If it dies, that case is charged and another goes on."""
    while cases:
        with tempfile.NamedTemporaryFile("r") as log:
            crash = None
            try:
                isolated("TensorRT", _work, cases, target, has_gpu, Path(log.name))
            except TrtforgeError as error:
                crash = " ".join(str(error).split())
            outcomes = [Outcome(**json.loads(line)) for line in log]
        if crash and len(outcomes) < len(cases):
            case = cases[len(outcomes)]
            outcomes.append(
                Outcome(
                    name=case.name, operator=case.operator, verdict="will not build", detail=crash
                )
            )
        yield from outcomes
        cases = cases[len(outcomes) :]


def _work(cases: Sequence[Case], target: Target, has_gpu: bool, log: Path) -> None:
    library.commit_process(target.runtime, tf32=False)
    for case in cases:
        signal.alarm(SECONDS_PER_CASE)
        try:
            verdict, detail = _try(case, target, has_gpu)
        except cuda.CudaError:  # The context is spoiled for the cases after it too.
            raise
        except Exception as error:
            said = str(error) if isinstance(error, TrtforgeError) else brief(error)
            verdict, detail = "will not build", " ".join(said.split())
        outcome = Outcome(name=case.name, operator=case.operator, verdict=verdict, detail=detail)
        with log.open("a") as file:
            file.write(outcome.model_dump_json() + "\n")


def _try(case: Case, target: Target, has_gpu: bool) -> tuple[Verdict, str]:
    try:
        model, serialized = _built(case, [], target)
    except TrtforgeError:
        if len(case.feed) < 2:
            raise
        # In a real model these are weights and settings, and TensorRT wants them constant.
        model, serialized = _built(case, list(case.feed)[1:], target)
    if not has_gpu:
        return "builds", ""
    feed = _typed(case.feed, model)
    actual = Runner(Plan(serialized, target.runtime, tf32=False)).run(feed, poison=0xFF)
    if not (difference := _difference(actual, case)):
        return "right", ""
    if who := disputed_by(case, actual):
        return "disputed", f"{difference} {who} gives what TensorRT does."
    return "wrong", f"{difference} {second_opinion(case, model)}"


def disputed_by(case: Case, actual: Arrays) -> str | None:
    """Who else gives `actual` for the untouched graph in fp32, against what the test expects."""
    model = widened(case.model)
    model.ir_version = min(model.ir_version, files.NEWEST_IR)
    try:
        who, found = "ONNX Runtime", Session(model)(case.feed)
    except GraphError:
        # The reference implementation made the test's answer, rounding after every step.
        if not float_types(case.model).intersection(HALVES):
            return None
        who, found = "ONNX's reference implementation, in fp32,", _evaluated(model, case.feed)
    typed = {name: each.astype(case.expected[name].dtype) for name, each in found.items()}
    return who if typed and not _difference(actual, replace(case, expected=typed)) else None


def _evaluated(model: ModelProto, feed: Arrays) -> Arrays:
    """By ONNX's reference implementation. Empty where that fails, which it does in many ways."""
    with contextlib.suppress(Exception):
        evaluator: Any = ReferenceEvaluator(model)
        found = evaluator.run(None, _typed(feed, model))
        return dict(zip(evaluator.output_names, found, strict=True))
    return {}


def _typed(feed: Arrays, model: ModelProto) -> Arrays:
    return {name: feed[name].astype(port.dtype) for name, port in declared_inputs(model).items()}


def _built(case: Case, constants: list[str], target: Target) -> tuple[ModelProto, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        model = normalized(_with_constants(case.model, case.feed, constants))[0]
        if refused := known_refusals(model):
            node = next(node for node in model.graph.node if node.name in refused)
            raise UnsupportedError(f"Node {describe(node)} runs only on the host.")
        file = files.save(model, Path(scratch))
        if frozen := shape_inputs(file, target, {}):
            return _built(case, constants + frozen, target)
        shapes = {name: (case.feed[name].shape,) * 3 for name in declared_inputs(model)}
        return model, build(file, shapes, BuildSettings(target=target), tf32=False)


def second_opinion(case: Case, converted: ModelProto) -> str:
    """Run the graph that TensorRT was given elsewhere, to show where a wrong result arose."""
    model = edit.copy(converted)
    model.ir_version = min(model.ir_version, files.NEWEST_IR)
    with contextlib.suppress(GraphError):
        if not _difference(Session(widened(model))(_typed(case.feed, model)), case):
            return "ONNX Runtime gets it right from the same graph."
    if (found := _evaluated(converted, case.feed)) and not _difference(found, case):
        return "ONNX's reference implementation gets it right from the same graph."
    return "Nothing else gets it right from the same graph, so trtforge may have changed it."


def _difference(actual: Arrays, case: Case) -> str:
    for name, expected in case.expected.items():
        got, want = portable(actual[name]), portable(expected)
        if got.shape != want.shape:
            return f'"{name}" has shape {list(got.shape)}, not {list(want.shape)}.'
        close = got == want
        if is_float(expected.dtype):
            rtol = max(
                case.rtol, float(ml_dtypes.finfo(expected.dtype).eps) * (expected.itemsize > 1)
            )
            atol = OF_PEAK * np.abs(want[np.isfinite(want)]).max(initial=0)
            close = np.isclose(got.astype("d"), want.astype("d"), rtol, atol, equal_nan=True)
        if not close.all():
            first = np.flatnonzero(~close)[0]
            count = f"{(~close).sum()} of {close.size} values are off"
            return f'"{name}" has {got.flat[first]} for {want.flat[first]}, and {count}.'
    return ""


def _named(values: Sequence[Any], arrays: Sequence[Any]) -> Arrays:
    def as_array(value: Any, item: Any) -> Array:
        declared(value)  # Refuses what is not a tensor of numbers.
        return numpy_helper.to_array(item) if isinstance(item, TensorProto) else np.asarray(item)

    return {v.name: as_array(v, item) for v, item in zip(values, arrays, strict=True)}


def _with_constants(model: ModelProto, feed: Arrays, names: Collection[str]) -> ModelProto:
    model = edit.copy(model)
    edit.freeze(model.graph, {name: feed[name] for name in names})
    return model
