"""All that is known to stop a model from its graph and `params.yaml`, before data is read."""

import fnmatch
from collections.abc import Iterator, Mapping

from onnx import ModelProto
from onnxruntime.capi import _pybind_state as onnxruntime_registry

from trtforge.compiler.graph.expansions.registry import MMDEPLOY, TENSORRT
from trtforge.compiler.graph.normalize import random_nodes
from trtforge.compiler.graph.walk import Declared, declared, describe, is_standard, nodes
from trtforge.core.config.fields import Settings
from trtforge.core.errors import TrtforgeError, nearest


class Named(Settings):
    """The settings in `params.yaml` that refer to parts of the graph by name."""

    shapes: list[str] = []
    batch_axis: list[str] = []
    outputs: list[str] = []
    keep_fp32: list[str] = []
    keep_16bit: list[str] = []
    has_operator_libraries: bool = False


def axis_keys(inputs: Mapping[str, Declared]) -> dict[str, list[tuple[str, int]]]:
    """Return the dynamic axes by each key that names them: the graph's name, and INPUT:AXIS.

    The sides of a model's only image are also `height` and `width`, whatever the graph calls them.
    """
    keys: dict[str, list[tuple[str, int]]] = {}
    for name, port in inputs.items():
        for axis, dim in enumerate(port.dims or ()):
            if not isinstance(dim, int):
                for key in {dim or f"{name}:{axis}", f"{name}:{axis}"}:
                    keys.setdefault(key, []).append((name, axis))
    return dict(sorted((_side_keys(inputs) | keys).items()))


def _side_keys(inputs: Mapping[str, Declared]) -> dict[str, list[tuple[str, int]]]:
    if len(inputs) != 1:
        return {}
    ((name, port),) = inputs.items()
    dims = port.dims or ()
    if len(dims) != 4 or not {dims[1], dims[3]} & {1, 3}:
        return {}
    sides = zip(("height", "width"), (2, 3) if dims[1] in (1, 3) else (1, 2), strict=True)
    return {side: [(name, axis)] for side, axis in sides if not isinstance(dims[axis], int)}


def blockers(model: ModelProto, named: Named) -> Iterator[str]:
    """Yield a line for each problem that stops a normalised graph, with its way out."""
    graph, ports = model.graph, {}
    for value in (*graph.input, *graph.output):
        try:
            ports[value.name] = declared(value)
        except TrtforgeError as error:
            yield " ".join(str(error).splitlines())
    for node in random_nodes(model):
        yield (
            f"node {describe(node)} draws random numbers that cannot be made an input. Export "
            "the model in evaluation mode, or draw them outside its loops and branches."
        )
    if not named.has_operator_libraries:
        known = {
            (each.domain, each.name) for each in onnxruntime_registry.get_all_operator_schema()
        }
        unknown = {
            (node.domain, node.op_type): node for node in nodes(graph) if not is_standard(node)
        }
        for node in (node for key, node in unknown.items() if key not in known):
            way_out = "Name a library that provides it under `onnxruntime_ops`."
            if node.domain in (TENSORRT, MMDEPLOY) or node.op_type.endswith("_TRT"):
                way_out = (
                    "It is a TensorRT plugin that trtforge cannot write out. Export the model for "
                    "ONNX Runtime, or name a library that provides it under `onnxruntime_ops`."
                )
            cause = f"ONNX Runtime, the reference, has no operator for node {describe(node)}."
            yield f"{cause} {way_out}"
    inputs = {value.name: ports[value.name] for value in graph.input if value.name in ports}
    axes, outputs = axis_keys(inputs), [value.name for value in graph.output]
    for key in (key for key in named.shapes if key not in axes):
        advice = nearest(key, axes) if axes else "Export the model with that axis dynamic."
        yield f'shapes: the model has no dynamic axis "{key}". {advice}'
    for name in (name for name in named.batch_axis if name not in inputs):
        yield f'batch_axis: there is no input "{name}". {nearest(name, inputs)}'
    for name in (name for name in named.outputs if name not in outputs):
        yield f'outputs: the model has no output "{name}". {nearest(name, outputs)}'
    layers = [node.name for node in nodes(graph)]
    for key, patterns in (("keep_fp32", named.keep_fp32), ("keep_16bit", named.keep_16bit)):
        for pattern in (p for p in patterns if p not in layers and not fnmatch.filter(layers, p)):
            yield f'{key}: no node is named "{pattern}". {nearest(pattern, layers)}'
