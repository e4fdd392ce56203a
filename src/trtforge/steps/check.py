"""Stop, before any data is read, if TensorRT cannot import the model."""

import tempfile
from pathlib import Path

from trtforge import tensors
from trtforge.engine.lock import HANG_S
from trtforge.engine.network import shape_inputs
from trtforge.engine.settings import Target
from trtforge.errors import TrtforgeError
from trtforge.graph import files
from trtforge.graph.normalize import normalized
from trtforge.graph.records import CheckInfo
from trtforge.graph.walk import declared, declared_inputs
from trtforge.isolation import isolated


def run(target: Target, *, export: Path, out: Path) -> None:
    """Parse the graph, and note the inputs whose values set a shape."""
    model = normalized(files.load(export / files.MODEL))[0]
    ports = declared_inputs(model)
    for name, port in (ports | {v.name: declared(v) for v in model.graph.output}).items():
        if not tensors.exists_in_tensorrt(port.dtype):
            raise TrtforgeError(
                f'"{name}" is {port.dtype}, and TensorRT has no such type.',
                "Export the model with that input or output as int32, uint8 or a float.",
            )
    found = []
    # Where an input's rank is not declared, only the data can tell it, and the build checks.
    if all(port.dims is not None for port in ports.values()):
        # With no names, no two open axes are taken to be equal.
        dims = {
            name: [dim if isinstance(dim, int) else None for dim in port.dims or ()]
            for name, port in ports.items()
        }
        with tempfile.TemporaryDirectory() as scratch:
            file = files.save(model, Path(scratch))
            del model
            found = isolated("TensorRT's parser", shape_inputs, file, target, dims, seconds=HANG_S)
    CheckInfo(shape_inputs=found).save(out)
