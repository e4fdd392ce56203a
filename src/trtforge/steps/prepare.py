"""The export to a plain fp32 graph with a dynamic batch axis, proved to compute the same."""

import functools
from pathlib import Path

from onnx import ModelProto

from trtforge.batching import Interface
from trtforge.datasets.description import CalibrationInfo
from trtforge.engine.build_parts import parser_refusals
from trtforge.engine.settings import Target
from trtforge.generation.graph import interface_of
from trtforge.graph import files
from trtforge.graph.normalize import normalized
from trtforge.graph.prepare import Prepared, native_batch, prepare
from trtforge.graph.proof import PROOF_SAMPLES
from trtforge.graph.ragged import trace_flow
from trtforge.graph.records import CheckInfo, GraphSettings, PreparedInfo
from trtforge.graph.split import MOST_OBSERVED, Splitter
from trtforge.logs import log
from trtforge.samples import SampleSet
from trtforge.sources.exported import ExportInfo


class PrepareSettings(GraphSettings):
    target: Target
    max_host_share: float


def run(
    settings: PrepareSettings, *, export: Path, check: Path, calibration: Path, out: Path
) -> None:
    """Write the graph that every engine is made from, and its interface."""
    source, inputs = files.load(export / files.MODEL), CalibrationInfo.load(calibration).inputs
    checked, libraries = CheckInfo.load(check), settings.onnxruntime_ops
    samples = SampleSet(calibration).first(max(PROOF_SAMPLES, native_batch(source, inputs) or 1))

    def split(model: ModelProto, interface: Interface) -> list[str]:
        if not (checked.refused or trace_flow(model).selectors):
            return []
        splitter = Splitter(
            model, interface, SampleSet(calibration).first(MOST_OBSERVED), libraries
        )
        refusals = functools.partial(parser_refusals, settings.target)
        return splitter.split(refusals, settings.max_host_share)

    if loop := ExportInfo.load(export).loop:
        # The reference stage runs the source, so validation shows any change in this graph.
        model, notes = normalized(source)
        prepared = Prepared(model, interface_of(loop, inputs), notes)
    else:
        prepared = prepare(source, inputs, samples, checked.shape_inputs, libraries, split)
    files.save(prepared.model, out)
    PreparedInfo(interface=prepared.interface, notes=prepared.notes).save(out)
    for note in prepared.notes:
        log.info(note)
