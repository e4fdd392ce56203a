"""The export to a plain fp32 graph with a dynamic batch axis, proved to compute the same."""

import functools
from pathlib import Path

from onnx import ModelProto

from trtforge.compiler.build.program import parser_refusals
from trtforge.compiler.graph import files
from trtforge.compiler.graph.normalize import normalized
from trtforge.compiler.graph.prepare import Prepared, native_batch, prepare
from trtforge.compiler.graph.proof import PROOF_SAMPLES
from trtforge.compiler.graph.ragged import trace_flow
from trtforge.compiler.graph.split import MOST_OBSERVED, Splitter
from trtforge.core.batching import Interface
from trtforge.core.logs import log
from trtforge.core.records.dataset import CalibrationInfo
from trtforge.core.records.graph import CheckInfo, GraphSettings, PreparedInfo
from trtforge.core.records.hardware import Target
from trtforge.core.samples import SampleSet
from trtforge.ingest.sources.exported import ExportInfo
from trtforge.runtime.drivers import make_driver


class PrepareSettings(GraphSettings):
    """The TensorRT to prepare the graph for, and the share of work that may stay on the host."""

    target: Target
    max_host_share: float


def run(
    settings: PrepareSettings, *, export: Path, check: Path, calibration: Path, out: Path
) -> None:
    """Write the graph that every engine is made from, and its interface."""
    source, inputs = files.load(export / files.MODEL), CalibrationInfo.load(calibration).inputs
    checked, libraries = CheckInfo.load(check), settings.onnxruntime_ops
    driver = make_driver(record := ExportInfo.load(export).driver)
    samples = SampleSet(calibration).first(max(PROOF_SAMPLES, native_batch(source, inputs) or 1))

    def split(model: ModelProto, interface: Interface) -> list[str]:
        interface.driver = record
        if not driver.exposes_engine or not (checked.refused or trace_flow(model).selectors):
            return []
        splitter = Splitter(
            model, interface, SampleSet(calibration).first(MOST_OBSERVED), libraries
        )
        refusals = functools.partial(parser_refusals, settings.target)
        return splitter.split(refusals, settings.max_host_share)

    if interface := driver.own_interface(inputs):
        # The reference stage runs the source, so validation shows any change in this graph.
        model, notes = normalized(source)
        prepared = Prepared(model, interface, notes)
    else:
        prepared = prepare(source, inputs, samples, checked.shape_inputs, libraries, split)
    files.save(prepared.model, out)
    PreparedInfo(interface=prepared.interface, notes=prepared.notes).save(out)
    for note in prepared.notes:
        log.info(note)
