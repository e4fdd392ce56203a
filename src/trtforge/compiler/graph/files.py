"""ONNX files. Ours always keep their weights beside them, so size is no special case."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
from onnx import ModelProto, TensorProto, numpy_helper
from onnx.external_data_helper import set_external_data

from trtforge.compiler.graph.walk import graphs, nodes
from trtforge.core.errors import TrtforgeError, explained
from trtforge.core.tensors import Array

MODEL = "model.onnx"
WEIGHTS = "weights.bin"
INLINE_BYTES = 1024
ALIGNMENT = 64
LEAN_VALUES = 2**16
# New onnx releases stamp a version that ONNX Runtime does not know yet, whatever the graph holds.
NEWEST_IR = 11


def load(file: Path, weights: bool = True) -> ModelProto:
    """Read a model, with or without its external weights."""
    way_out = "The file is cut short or is not ONNX. Copy or export it again."
    with explained(f"cannot read {file} as an ONNX model.", way_out):
        model = onnx.load(file, format="protobuf", load_external_data=False)
    if not (model.graph.output and model.opset_import):
        raise TrtforgeError(f"{file} holds no complete ONNX graph.", way_out)
    if weights:
        with explained(f"cannot read the weights of {file}.", "Copy them again, beside it."):
            _load_weights(model, file.parent)
    return model


def load_lean(file: Path) -> ModelProto:
    """Read one of our own files, and leave its large fp32 weights on disk so that copies are cheap.

    Only `values` and `save` can read those weights.
    """
    model = load(file, weights=False)
    for tensor in model.graph.initializer:
        if tensor.data_type == TensorProto.FLOAT and math.prod(tensor.dims) > LEAN_VALUES:
            for entry in (entry for entry in tensor.external_data if entry.key == "location"):
                entry.value = str((file.parent / entry.value).absolute())
    _load_weights(model, file.parent, lean=True)
    return model


def values(tensor: TensorProto) -> Array:
    """Return a weight, whether it is in memory or was left on disk."""
    if (location := _left_at(tensor)) is None:
        return numpy_helper.to_array(tensor)
    return np.fromfile(location[0], np.float32, math.prod(tensor.dims), offset=location[1]).reshape(
        tensor.dims
    )


def _left_at(tensor: TensorProto) -> tuple[str, int] | None:
    entry = {item.key: item.value for item in tensor.external_data}
    is_left = Path(entry.get("location", "")).is_absolute()
    return (entry["location"], int(entry.get("offset", 0))) if is_left else None


def weight_files(file: Path) -> list[Path]:
    """Return the files that hold a model's external weights."""
    locations = {
        entry.value
        for tensor in tensors(load(file, weights=False))
        for entry in tensor.external_data
        if entry.key == "location"
    }
    return [file.parent / location for location in sorted(locations)]


def save(model: ModelProto, folder: Path) -> Path:
    """Write `model.onnx` and `weights.bin`. Unlike `onnx.save`, this leaves the model as it was."""
    folder.mkdir(parents=True, exist_ok=True)
    bare, large = skeleton(model)
    with (folder / WEIGHTS).open("wb") as file:
        for stub in bare.graph.initializer:
            if stub.name in large or _left_at(stub):
                file.write(bytes(-file.tell() % ALIGNMENT))
                offset, is_held = file.tell(), stub.name in large
                length = file.write(large[stub.name].raw_data if is_held else values(stub).data)
                stub.raw_data = b""
                set_external_data(stub, WEIGHTS, offset, length)
                stub.ClearField("raw_data")
    (folder / MODEL).write_bytes(bare.SerializeToString(deterministic=True))
    return folder / MODEL


def skeleton(model: ModelProto) -> tuple[ModelProto, dict[str, TensorProto]]:
    """Return a copy whose large weights have a type and shape but no values, and those weights."""
    bare, large = ModelProto(), {}
    _copy_fields(model, bare, skip="graph")
    _copy_fields(model.graph, bare.graph, skip="initializer")
    for tensor in model.graph.initializer:
        # Reading `raw_data` copies it, so the count of values is asked first.
        has_many = math.prod(tensor.dims) > 8 * INLINE_BYTES
        if tensor.HasField("raw_data") and (has_many or len(tensor.raw_data) > INLINE_BYTES):
            large[tensor.name] = tensor
            bare.graph.initializer.add(
                name=tensor.name,
                dims=tensor.dims,
                data_type=tensor.data_type,
                data_location=TensorProto.EXTERNAL,
            )
        else:
            bare.graph.initializer.add().CopyFrom(tensor)
    return bare, large


def mark_as_external(bare: ModelProto, large: dict[str, TensorProto]) -> None:
    """Give a skeleton's stubs a file name, without which onnx_ir does not read them."""
    for stub in bare.graph.initializer:
        if stub.name in large:
            stub.external_data.add(key="location", value=WEIGHTS)


def with_weights(bare: ModelProto, large: dict[str, TensorProto]) -> ModelProto:
    """Put the weights that `skeleton` took out back in."""
    for stub in bare.graph.initializer:
        if stub.name in large:
            stub.CopyFrom(large[stub.name])
    return bare


def tensors(model: ModelProto) -> Iterator[TensorProto]:
    """Yield every stored tensor: weights, and those in attributes."""
    for graph in graphs(model.graph):
        yield from graph.initializer
    for node in nodes(model.graph):
        yield from (attribute.t for attribute in node.attribute if attribute.HasField("t"))


def _load_weights(model: ModelProto, folder: Path, lean: bool = False) -> None:
    # onnx's own loader refuses linked files, which is what DVC and Hugging Face check out.
    for tensor in tensors(model):
        if tensor.data_location != TensorProto.EXTERNAL or (lean and _left_at(tensor)):
            continue
        entry = {item.key: item.value for item in tensor.external_data}
        location, length = Path(entry["location"]), int(entry.get("length", -1))
        if location.is_absolute() or ".." in location.parts:
            raise ValueError(f"{location} is outside the model's folder")
        with (folder / location).open("rb") as file:
            file.seek(int(entry.get("offset", 0)))
            content = file.read(length)
        if len(content) < length:
            raise ValueError(f"{location} is cut short")
        tensor.raw_data = content
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")


def _copy_fields(
    source: ModelProto | onnx.GraphProto, target: ModelProto | onnx.GraphProto, skip: str
) -> None:
    for field, value in source.ListFields():
        if field.name == skip:
            continue
        if isinstance(value, str | bytes | int):
            setattr(target, field.name, value)
        else:
            getattr(target, field.name).extend(value)
