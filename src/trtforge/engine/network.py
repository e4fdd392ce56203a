"""ONNX to a strongly typed TensorRT network, with parser errors in plain words."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from trtforge.engine import runtime
from trtforge.engine.settings import Runtime, Target
from trtforge.errors import NoRuntimeError, UnsupportedError
from trtforge.graph import edit, files
from trtforge.graph.batch_axes import DATA_DEPENDENT
from trtforge.graph.walk import describe, nodes

CUT_BEFORE = (
    "the size of its output depends on the data. Cut the graph before this node and do that step "
    "on the host, or use classic TensorRT."
)
Dims = Sequence[int | str | None]


def parse(file: Path, target: Target, dims: Mapping[str, Dims]) -> tuple[Any, Any, Any]:
    """The builder, network and parser for a graph whose inputs are given these sizes."""
    tensorrt = runtime.load(target.runtime.name)
    tensorrt.load_plugins(target.plugins)
    api = tensorrt.api
    model = files.load(file, weights=False)
    edit.forget_shapes(model)
    for value in model.graph.input:
        if value.name in dims:
            edit.set_dims(value, dims[value.name])
    try:
        builder = api.Builder(tensorrt.logger)
    except TypeError:  # How pybind11 says that classic TensorRT found no GPU that it can use.
        said = str(tensorrt.failure(f"{target.runtime} does not start."))
        raise NoRuntimeError(said, "`trtforge doctor` shows what this machine can run.") from None
    flag = getattr(api.NetworkDefinitionCreationFlag, "STRONGLY_TYPED", None)
    network = builder.create_network(0 if flag is None else 1 << int(flag))
    parser = api.OnnxParser(network, tensorrt.logger)
    if not parser.parse(model.SerializeToString(), str(file.resolve())):
        if not parser.num_errors:
            raise tensorrt.failure(f"{target.runtime} cannot read the graph.")
        errors = [parser.get_error(index) for index in range(parser.num_errors)]
        tensorrt.errors.clear()
        raise UnsupportedError(*_refusal(errors, target))
    return builder, network, parser


def shape_inputs(file: Path, target: Target, dims: Mapping[str, Dims]) -> list[str]:
    """The inputs whose values set a shape. Raises if TensorRT cannot import the graph."""
    _builder, network, _parser = parse(file, target, dims)
    inputs = map(network.get_input, range(network.num_inputs))
    return [tensor.name for tensor in inputs if tensor.is_shape_tensor]


def suspects(file: Path) -> list[str]:
    """What is known to stop a build after the parser has accepted it."""
    found = (n for n in nodes(files.load(file, weights=False).graph) if n.op_type in DATA_DEPENDENT)
    return [f"A likely cause is node {describe(node)}: {CUT_BEFORE}" for node in found][:1]


def _refusal(errors: list[Any], target: Target) -> list[str]:
    # After the first refusal of each operator, the rest are repeats or consequences.
    first = {error.node_operator(): error for error in reversed(errors)}
    lines = []
    for operator, error in list(reversed(first.items()))[:5]:
        cause = _cause(operator, error.desc(), target.runtime)
        subject = f'node "{error.node_name()}" ({operator})' if operator else "the graph"
        lines.append(f"{target.runtime} cannot import {subject}: {cause}")
    return lines


def _cause(operator: str, said: str, using: Runtime) -> str:
    if runtime.lacks(using, operator):
        return "it has that only from {}.{}. Upgrade it.".format(*runtime.CLASSIC_SINCE[operator])
    said = runtime.plain(" ".join(said.split()))
    if operator in DATA_DEPENDENT:
        return CUT_BEFORE
    if "zero point" in said.lower():
        return (
            "it quantises with a zero point other than 0. Give trtforge the float model, or "
            "quantise symmetrically to int8."
        )
    if said == "false" or "plugin" in said.lower():
        return (
            "it has no such operator. Rewrite that step with other operators, cut the graph "
            "before it, or name a library that provides it under `plugins`."
        )
    return f"{said[:400].rstrip('.')}. Rewrite that step, or cut the graph before it."
