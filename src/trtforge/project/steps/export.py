"""A source to ONNX, checked against its framework."""

from pathlib import Path

from trtforge.compiler.graph import files
from trtforge.compiler.graph.conversions import declare_domains, name_outputs_apart
from trtforge.compiler.graph.noise import with_noise_inputs
from trtforge.core.logs import log
from trtforge.ingest.sources.export import export
from trtforge.ingest.sources.exported import PROCESSOR
from trtforge.ingest.sources.settings import ExportSettings


def run(settings: ExportSettings, *, out: Path) -> None:
    """Write the ONNX graph, with its processor and class names if it has any."""
    exported = export(settings)
    declare_domains(exported.model)
    exported.info.notes += name_outputs_apart(exported.model)
    exported.model, exported.info.noise, notes = with_noise_inputs(exported.model)
    exported.info.notes += notes
    exported.model.ir_version = min(exported.model.ir_version, files.NEWEST_IR)
    files.save(exported.model, out)
    if exported.processor is not None:
        exported.processor.save_pretrained(out / PROCESSOR)
    exported.info.save(out)
    if (error := exported.info.framework_error) is not None:
        log.info(f"The export matches its framework to a relative error of {error:.1e}.")
