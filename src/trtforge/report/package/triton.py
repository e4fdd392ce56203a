"""A bundle as models of a Triton repository: one that takes tensors, and one that takes items.

Triton's TensorRT backend loads only classic TensorRT's engines, and lets their kernels overlap.
So it gets an engine only where validation found no overlap. Any other model goes through the
Python backend, and `trtforge.Engine`.
"""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from google.protobuf.text_encoding import CEscape

from trtforge.core.errors import UnsupportedError
from trtforge.core.records.preprocessing import Preprocessing
from trtforge.runtime.checks.integrity import read_record
from trtforge.runtime.manifest import ENGINE, Manifest, Tensor
from trtforge.runtime.program import takes_device_memory
from trtforge.serve.bundle import PREPROCESSING

TYPES = {
    "bool": "BOOL", "uint8": "UINT8", "int8": "INT8", "int32": "INT32", "int64": "INT64",
    "float16": "FP16", "float32": "FP32", "bfloat16": "BF16",
}  # fmt: skip
TENSORS, ITEMS = (
    Path(__file__).parent / f"templates/triton_{kind}.py" for kind in ("model", "items")
)
JOINING = "dynamic_batching { max_queue_delay_microseconds: 1000 }"
INSTANCES = "instance_group { kind: KIND_GPU gpus: [0] }"
# Triton hands over one group of requests at a time, so it must keep every context and core busy.
ITEM_BATCHES, LEAST_ITEMS = 8, 64


def write_model(bundle: Path, out: Path) -> None:
    """Write the folder of the model that takes tensors."""
    manifest, version = Manifest.load(bundle), out / "1"
    manifest.interface = manifest.interface.served
    load_test = read_record(bundle)["result"].get("load_test") or {}
    native = runs_natively(manifest, load_test.get("programmatic_edges"))
    text = config(manifest, out.name, native)
    version.mkdir(parents=True)
    (out / "config.pbtxt").write_text(text)
    if native:
        shutil.copyfile(bundle / ENGINE, version / "model.plan")
        for plugin in manifest.plugins(bundle):
            shutil.copyfile(plugin, version / plugin.name)
    else:
        _add_python(bundle, TENSORS, version)


def write_items_model(bundle: Path, out: Path) -> None:
    """Write the folder of the model that takes files or texts, and gives answers as JSON."""
    manifest, preprocessing = Manifest.load(bundle), Preprocessing.load(bundle / PREPROCESSING)
    if not manifest.interface.served.separable and manifest.batch_range[0] > 1:
        raise UnsupportedError("its outputs cannot be split by item. Use batch size 1.")
    string = "data_type: TYPE_STRING dims: [1]"
    lines = [
        f"name: {_quoted(out.name)}",
        'backend: "python"',
        f"max_batch_size: {max(LEAST_ITEMS, ITEM_BATCHES * manifest.batch_range[1])}",
        f'input {{ name: "item" {string} }}',
        *[f'input {{ name: "pair" {string} optional: true }}'] * (preprocessing.kind == "text"),
        f'output {{ name: "answer" {string} }}',
    ]
    (out / "1").mkdir(parents=True)
    (out / "config.pbtxt").write_text("\n".join([*lines, JOINING, INSTANCES, ""]))
    _add_python(bundle, ITEMS, out / "1")


def runs_natively(manifest: Manifest, programmatic_edges: int | None) -> bool:
    """Whether Triton's TensorRT backend can load an engine, and its plain launch is safe."""
    is_classic = manifest.settings.target.runtime.name == "tensorrt"
    return is_classic and takes_device_memory(manifest.interface) and programmatic_edges == 0


def config(manifest: Manifest, name: str, native: bool) -> str:
    """The text of `config.pbtxt`, for the TensorRT backend if `native` and else for Python's."""
    interface, (least, most) = manifest.interface, manifest.batch_range
    outputs = interface.outputs.values()
    axes = [port.batch_axis for port in interface.given.values()]
    axes += [port.batch_axis for port in outputs]
    # Triton joins requests along axis 0, a row for each sample, up to the largest batch size.
    joinable = set(axes) == {0} and all(port.rows == 1 for port in outputs)
    any_size = least == 1 < most and not any(port.squeezed for port in outputs)
    batches = joinable and (any_size or not native)
    lines = [
        f"name: {_quoted(name)}",
        f'backend: "{"tensorrt" if native else "python"}"',
        f"max_batch_size: {most if batches else 0}",
    ]
    for (kind, port, tensor), axis in zip(_ports(manifest, native), axes, strict=True):
        # trtforge.Engine takes any number of samples.
        dims = [-1 if i == axis and not native else n for i, n in enumerate(tensor.shape)]
        # The Python backend hands over NumPy arrays, and NumPy has no bf16.
        dtype = "float32" if tensor.dtype == "bfloat16" and not native else tensor.dtype
        if dtype not in TYPES or not dims:
            what = dtype if dims else "a scalar"
            raise UnsupportedError(f'{kind} "{port}" is {what}, which Triton cannot pass.')
        dims = dims[1:] if batches else dims
        size = f"dims: {dims}" if dims else "dims: [1] reshape { shape: [] }"
        typed = f"name: {_quoted(port)} data_type: TYPE_{TYPES[dtype]}"
        lines.append(f"{kind} {{ {typed} {size} }}")
    if batches:
        lines.append("dynamic_batching {}" if native else JOINING)
    return "\n".join([*lines, INSTANCES, ""])


def _add_python(bundle: Path, script: Path, version: Path) -> None:
    shutil.copytree(bundle, version / "bundle", copy_function=_link)
    shutil.copyfile(script, version / "model.py")


def _link(source: str, target: str) -> None:
    """A file takes its space once, where the file system allows."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)


def _ports(manifest: Manifest, native: bool) -> Iterator[tuple[str, str, Tensor]]:
    for name, port in manifest.interface.given.items():
        low, _, high = manifest.shapes[name]
        shape = tuple(a if a == b else -1 for a, b in zip(low, high, strict=True))
        yield "input", name, Tensor(dtype=port.dtype, shape=shape)
    restores = manifest.batch_range == (1, 1) and not native
    for name, output in manifest.interface.outputs.items():
        dims = list(manifest.outputs[name].shape)
        if restores and output.squeezed:  # trtforge.Engine puts the batch axis back.
            dims.insert(output.batch_axis or 0, 1)
        yield "output", name, Tensor(dtype=manifest.outputs[name].dtype, shape=tuple(dims))


def _quoted(text: str) -> str:
    return f'"{CEscape(text.encode(), as_utf8=False)}"'
