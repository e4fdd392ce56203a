"""Our calls into NVIDIA ModelOpt, each kept quiet and in a folder of its own."""

import contextlib
import io
import logging
import re
import tempfile
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from onnx import ModelProto, TensorProto, helper, numpy_helper

from trtforge.errors import UnsupportedError, explained
from trtforge.graph import edit, files
from trtforge.graph.walk import attribute, is_standard, nodes, reads
from trtforge.tensors import Arrays

VEIL = "Foreign_"
HALF_TYPES = {"fp16": TensorProto.FLOAT16, "bf16": TensorProto.BFLOAT16}
Feeds = Callable[[], Iterator[Arrays]]


def to_half(model: ModelProto, precision: str, keep: Collection[str]) -> ModelProto:
    """fp16 or bf16 in every node but those named. The inputs and outputs keep their types."""
    with sandbox(f"ModelOpt cannot convert the graph to {precision}."):
        from modelopt.onnx.autocast import convert_to_f16

        exact = [f"{re.escape(name)}$" for name in keep]
        bare, weights = _weights_as_inputs(model)
        converted = _unveiled(convert_to_f16(_veiled(bare), precision, nodes_to_exclude=exact))
    return _with_weights(converted, weights, HALF_TYPES[precision])


def to_eight_bits(model: ModelProto, precision: str, method: str, feeds: Feeds) -> ModelProto:
    """The fp32 graph with calibrated QuantizeLinear and DequantizeLinear nodes."""
    with sandbox(f"ModelOpt cannot quantise the graph to {precision}.") as folder:
        from modelopt.onnx.quantization import quantize

        source, result = files.save(model, folder), folder / "quantized.onnx"
        quantize(
            str(source),
            quantize_mode=precision,
            calibration_data_reader=Reader(feeds),
            calibration_method=method,
            calibration_eps=["cpu"],
            high_precision_dtype="fp32",
            disable_mha_qdq=True,
            use_external_data_format=(folder / files.WEIGHTS).stat().st_size > 2**30,
            output_path=str(result),
        )
        return files.load(result)


def _weights_as_inputs(model: ModelProto) -> tuple[ModelProto, dict[str, TensorProto]]:
    """ModelOpt copies a graph a dozen times, so it gets one without the large float weights."""
    bare, large = files.skeleton(model)
    outputs, graph = {output.name for output in model.graph.output}, bare.graph
    weights = {
        name: tensor
        for name, tensor in large.items()
        if tensor.data_type == TensorProto.FLOAT and name not in outputs
    }
    for index in reversed(range(len(graph.initializer))):
        if (stub := graph.initializer[index]).name in weights:
            graph.input.append(helper.make_tensor_value_info(stub.name, stub.data_type, stub.dims))
            del graph.initializer[index]
    return files.with_weights(bare, large), weights


def _with_weights(model: ModelProto, weights: dict[str, TensorProto], half: int) -> ModelProto:
    """Put them back, each in the types in which it is read."""
    graph, rest = model.graph, []
    for node in graph.node:
        if node.op_type == "Cast" and node.input[0] in weights and attribute(node, "to") == half:
            values = numpy_helper.to_array(weights[node.input[0]])
            narrow = values.astype(helper.tensor_dtype_to_np_dtype(half))
            graph.initializer.add().CopyFrom(numpy_helper.from_array(narrow, node.output[0]))
        else:
            rest.append(node)
    edit.set_nodes(graph, rest)
    read = {name for node in graph.node for name in reads(node)}
    for value in [value for value in graph.input if value.name in weights]:
        if value.name in read:
            graph.initializer.add().CopyFrom(weights[value.name])
        graph.input.remove(value)
    return model


def _veiled(model: ModelProto) -> ModelProto:
    """A copy. ModelOpt would swap another domain's operator for a standard one of that name."""
    veiled = edit.copy(model)
    for node in nodes(veiled.graph):
        if not is_standard(node):
            node.op_type = VEIL + node.op_type
    return veiled


def _unveiled(model: ModelProto) -> ModelProto:
    for node in nodes(model.graph):
        node.op_type = node.op_type.removeprefix(VEIL)
    return model


class Reader:
    """ONNX Runtime's CalibrationDataReader, with the methods that ModelOpt adds."""

    def __init__(self, feeds: Feeds) -> None:
        self._feeds = feeds
        self.rewind()

    def rewind(self) -> None:
        self._iterator = self._feeds()

    def get_next(self) -> Arrays | None:
        return next(self._iterator, None)

    def get_first(self) -> Arrays:
        return next(self._feeds())


@contextlib.contextmanager
def sandbox(failure: str) -> Iterator[Path]:
    """ModelOpt writes files of fixed names into the working folder."""
    with (
        tempfile.TemporaryDirectory() as scratch,
        contextlib.chdir(scratch),
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()),
        explained(failure, "Try another precision.", UnsupportedError),
    ):
        logging.disable(logging.CRITICAL)
        try:
            yield Path(scratch)
        finally:
            logging.disable(logging.NOTSET)
