"""The export to a plain fp32 graph with a dynamic batch axis, proved to compute the same."""

from pathlib import Path

from trtforge.datasets.description import CalibrationInfo
from trtforge.graph import files
from trtforge.graph.prepare import PROOF_SAMPLES, native_batch, prepare
from trtforge.graph.records import CheckInfo, GraphSettings, PreparedInfo
from trtforge.logs import log
from trtforge.samples import SampleSet


def run(
    settings: GraphSettings, *, export: Path, check: Path, calibration: Path, out: Path
) -> None:
    """Write the graph that every engine is made from, and its interface."""
    source, inputs = files.load(export / files.MODEL), CalibrationInfo.load(calibration).inputs
    samples = SampleSet(calibration).first(max(PROOF_SAMPLES, native_batch(source, inputs) or 1))
    frozen = CheckInfo.load(check).shape_inputs
    prepared = prepare(source, inputs, samples, frozen, settings.onnxruntime_ops)
    files.save(prepared.model, out)
    PreparedInfo(interface=prepared.interface, notes=prepared.notes).save(out)
    for note in prepared.notes:
        log.info(note)
