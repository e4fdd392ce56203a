"""Stop, before any data is read, with every reason why the model cannot be built as it is asked."""

import tempfile
from pathlib import Path

from trtforge.compiler.build.network import RefusedError, shape_inputs
from trtforge.compiler.graph import files
from trtforge.compiler.graph.blockers import Named, blockers
from trtforge.compiler.graph.normalize import normalized
from trtforge.compiler.graph.split import known_refusals
from trtforge.compiler.graph.walk import declared_inputs
from trtforge.core.config.fields import Settings
from trtforge.core.errors import TrtforgeError
from trtforge.core.isolation import isolated
from trtforge.core.records.graph import CheckInfo
from trtforge.core.records.hardware import Target
from trtforge.ingest.sources.exported import ExportInfo
from trtforge.runtime.drivers import make_driver
from trtforge.runtime.gpu.lock import HANG_S


class CheckSettings(Settings):
    """The TensorRT to check against, and the names that `params.yaml` expects in the graph."""

    target: Target
    named: Named


def run(settings: CheckSettings, *, export: Path, out: Path) -> None:
    """Parse the graph. Note whether TensorRT takes it whole, and the inputs that set a shape."""
    model = normalized(files.load(export / files.MODEL))[0]
    driver = make_driver(ExportInfo.load(export).driver)
    driver.check_shapes(settings.named.shapes, declared_inputs(model))
    if found := list(blockers(model, settings.named)):
        heading = f"{len(found)} things must change." if found[1:] else ""
        raise TrtforgeError(heading, *(f"  {line}" if heading else line for line in found))
    ports, info = declared_inputs(model), CheckInfo(shape_inputs=[])
    if not driver.exposes_engine:  # Its graphs cannot be split, and the build checks them.
        return info.save(out)
    info.refused = bool(known_refusals(model))
    # Where an input's rank is not declared, only the data can tell it, and the build checks.
    if not info.refused and all(port.dims is not None for port in ports.values()):
        # With no names, no two open axes are taken to be equal.
        dims = {
            name: [dim if isinstance(dim, int) else None for dim in port.dims or ()]
            for name, port in ports.items()
        }
        with tempfile.TemporaryDirectory() as scratch:
            job = files.save(model, Path(scratch)), settings.target, dims
            del model
            try:
                info.shape_inputs = isolated(
                    "TensorRT's parser", shape_inputs, *job, seconds=HANG_S
                )
            except RefusedError:
                info.refused = True
    info.save(out)
