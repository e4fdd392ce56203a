"""ONNX to a strongly typed TensorRT network, with parser errors in plain words."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from onnx import ModelProto, TensorProto, helper

from trtforge.compiler.graph import edit, files
from trtforge.compiler.graph.editor import edited
from trtforge.compiler.graph.per_sample.copies import EACH_SAMPLE, unroll_samples
from trtforge.compiler.graph.ragged import SELECTORS, with_bodies
from trtforge.compiler.graph.unfused import unfused_tensors
from trtforge.compiler.graph.walk import nodes
from trtforge.core.errors import NoRuntimeError, UnsupportedError
from trtforge.core.records.hardware import Runtime, Target
from trtforge.runtime.tensorrt import library

# The parser looks for a plugin wherever it knows no operator. Any other error is the plugin's own.
NO_SUCH_PLUGIN = "Plugin not found"
Dims = Sequence[int | str | None]


class RefusedError(UnsupportedError):
    """The error raised when TensorRT's parser does not take the graph."""

    nodes: list[str]


def parse(file: Path, target: Target, dims: Mapping[str, Dims]) -> tuple[Any, Any, Any]:
    """Return the builder, network and parser for a graph whose inputs are given these sizes."""
    tensorrt = library.load(target.runtime.name)
    tensorrt.load_plugins(target.plugins)
    api = tensorrt.api
    model = files.load(file, weights=False)
    edit.size_inputs(model, dims)
    for node in nodes(model.graph):
        if node.op_type == "Attention":  # Or it builds only where there is a fused kernel for it.
            node.attribute.append(helper.make_attribute("TRT_decomposable", 1))
    if any(node.name.startswith(EACH_SAMPLE) for node in model.graph.node):
        model = edited(model, unroll_samples)
    _name_squeezed_axes(model)
    try:
        builder = api.Builder(tensorrt.logger)
    except TypeError:  # How pybind11 says that classic TensorRT found no GPU that it can use.
        said = tensorrt.failure(f"{target.runtime} does not start.")
        way_out = "`trtforge doctor` shows what this machine can run."
        raise NoRuntimeError(said.summary, said.cause, way_out, cause=said.cause) from None
    flag = getattr(api.NetworkDefinitionCreationFlag, "STRONGLY_TYPED", None)
    network = builder.create_network(0 if flag is None else 1 << int(flag))
    parser = api.OnnxParser(network, tensorrt.logger)
    if not parser.parse(model.SerializeToString(), str(file.resolve())):
        if not parser.num_errors:
            raise tensorrt.failure(f"{target.runtime} cannot read the graph.")
        errors = [parser.get_error(index) for index in range(parser.num_errors)]
        tensorrt.errors.clear()
        refusal, first = RefusedError(*_refusal(errors, target)), errors[0]
        alike = {e.node_name() for e in errors if e.desc() == first.desc()}
        refusal.nodes = [
            node.name
            for node in model.graph.node
            if any(each.name in alike for each in with_bodies(node))
        ]
        raise refusal
    _keep_unfused(network, unfused_tensors(model) - {value.name for value in model.graph.output})
    return builder, network, parser


def _keep_unfused(network: Any, names: set[str]) -> None:
    """They become outputs, since TensorRT-RTX fuses across one that is marked for debugging."""
    for layer in map(network.get_layer, range(network.num_layers if names else 0)):
        for tensor in map(layer.get_output, range(layer.num_outputs)):
            if tensor is not None and tensor.name in names:
                network.mark_output(tensor)


def shape_inputs(file: Path, target: Target, dims: Mapping[str, Dims]) -> list[str]:
    """Return the inputs whose values set a shape. Raise if TensorRT cannot import the graph."""
    _builder, network, _parser = parse(file, target, dims)
    inputs = map(network.get_input, range(network.num_inputs))
    return [tensor.name for tensor in inputs if tensor.is_shape_tensor]


def refused_nodes(file: Path, target: Target, dims: Mapping[str, Dims]) -> list[str]:
    """Return the first node that the parser refuses, and others refused for the same reason.

    Later errors may follow from the first, so they are left out.
    """
    try:
        parse(file, target, dims)
    except RefusedError as refusal:
        if not refusal.nodes:
            raise
        return refusal.nodes
    return []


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
    if library.lacks(using, operator):
        return "it has that only from {}.{}. Upgrade it.".format(*library.CLASSIC_SINCE[operator])
    said = library.plain(" ".join(said.split()))
    if operator in SELECTORS:
        return "the size of its output depends on the data."
    if said == "false" or NO_SUCH_PLUGIN in said:
        return "it has no such operator."
    return f"{said[:400].rstrip('.')}."


def _name_squeezed_axes(model: ModelProto) -> None:
    """The parser wants a Squeeze's axes where a size can vary. The batch's size then stays."""
    bare = [n for n in model.graph.node if n.op_type == "Squeeze" and not any(n.input[1:])]
    known = edit.inferred(model) if bare else {}
    for node in (node for node in bare if node.input[0] in known):
        sizes = [dim.dim_value for dim in known[node.input[0]].type.tensor_type.shape.dim]
        if sizes.count(0) != 1:
            continue
        del node.input[1:]
        if axes := [axis for axis, size in enumerate(sizes) if size == 1]:
            node.input.append(f"{node.output[0]}/axes")
            model.graph.initializer.append(
                helper.make_tensor(node.input[1], TensorProto.INT64, [len(axes)], axes)
            )
        else:
            node.op_type = "Identity"
