"""Stop, before any data is read, if TensorRT cannot import the model."""

import tempfile
from pathlib import Path

from trtforge.config.settings import Target
from trtforge.engine.network import shape_inputs
from trtforge.graph import files
from trtforge.graph.normalize import normalized
from trtforge.graph.walk import declared_inputs
from trtforge.isolation import isolated
from trtforge.steps.records import CheckInfo


def run(target: Target, *, export: Path, out: Path) -> None:
    model = normalized(files.load(export / files.MODEL))[0]
    # With no names, no two open axes are taken to be equal.
    dims = {
        name: [dim if isinstance(dim, int) else None for dim in port.dims]
        for name, port in declared_inputs(model).items()
        if port.dims is not None
    }
    with tempfile.TemporaryDirectory() as scratch:
        file = files.save(model, Path(scratch))
        del model
        found = isolated("TensorRT's parser", shape_inputs, file, target, dims)
    CheckInfo(shape_inputs=found).save(out)
