"""Rebuilding a cell's engine around a fault of TensorRT's own, on the GPU."""

import dataclasses
import functools
import shutil
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from onnx import ModelProto

from trtforge.compiler.build.program import build_model
from trtforge.compiler.graph import files
from trtforge.compiler.graph.multiply_adds import count_multiply_adds
from trtforge.compiler.graph.parts import part_graph
from trtforge.compiler.graph.widen import widened
from trtforge.compiler.precision.shares import measure_shares
from trtforge.core import cache, resources
from trtforge.core.errors import UnsupportedError
from trtforge.core.logs import log
from trtforge.core.records.hardware import Gpu
from trtforge.core.records.lowered import Shares
from trtforge.core.tensors import Arrays
from trtforge.evaluate.search import on_gpu
from trtforge.evaluate.search.bisect import Cutter
from trtforge.evaluate.search.width import builds_at_once
from trtforge.evaluate.search.workaround import Workaround, WorkaroundSearch
from trtforge.evaluate.validate.emulation import EmulatedBackend
from trtforge.evaluate.validate.engine import EngineFindings, validate_engine
from trtforge.evaluate.validate.findings import Accuracy
from trtforge.evaluate.validate.settings import ValidateSettings
from trtforge.evaluate.validate.validator import Validator
from trtforge.runtime.manifest import ENGINE, Manifest


@dataclass
class Rebuilt:
    """An engine that passed, and the folder that holds it."""

    folder: Path
    findings: EngineFindings


@dataclass
class FailedCell:
    """A cell whose engine is wrong, where the emulation of its graph is right."""

    validator: Validator
    accuracy: Accuracy
    lowered: Path
    engine: Path
    settings: ValidateSettings
    gpu: Gpu

    def work_around(self, out: Path) -> Workaround[Rebuilt]:
        """Look for an equivalent graph whose engine passes, and put that engine into `out`."""
        manifest, seconds = Manifest.load(self.engine), self.settings.workaround_seconds
        build = manifest.settings, manifest.tf32, seconds, manifest.kernel_cache_name(ENGINE)
        # One search takes every core, so those of several cells take turns.
        with cache.turn("workaround", None), tempfile.TemporaryDirectory() as scratch:
            search = WorkaroundSearch(
                cutters=functools.partial(self.cutters, manifest),
                measure=lambda pieces: on_gpu.piece_errors(pieces, *build),
                validate=functools.partial(self._validate, Path(scratch)),
                tolerance=self.validator.tolerance.default.relative_error,
                width=builds_at_once(self.lowered / files.WEIGHTS, self.gpu, resources.all_cores()),
                deadline=time.monotonic() + seconds,
                say=log.info,
            )
            found = search.run(files.load(self.lowered / files.MODEL))
            if found.passed:
                shutil.copytree(found.passed.folder, out, dirs_exist_ok=True)
        return found

    def cutters(self, manifest: Manifest, model: ModelProto) -> list[Cutter]:
        """One for each engine, with what it is fed. A loop's has its prefill and its last step."""
        feed, parts = self.validator.worst_feed(self.accuracy), manifest.interface.graphs
        libraries = self.settings.onnxruntime_ops
        calls: dict[tuple[int, str], Arrays] = {}

        def observe(number: int, own: Arrays) -> None:
            calls[number, str([array.shape for array in own.values()])] = own

        EmulatedBackend(self.engine, manifest, model, libraries, observe).program().run(feed)
        return [
            Cutter(part_graph(model, parts[number]), own, manifest.tf32, libraries)
            for (number, _), own in calls.items()
        ]

    def shares(self, model: ModelProto, before: Shares) -> Shares:
        """Those of a changed graph, which may have some layers in a wider type."""
        feed, libraries = self.validator.first_feed(), self.settings.onnxruntime_ops
        costs = count_multiply_adds(widened(model), feed, libraries)
        on_host = [name for name, kind in before.products.items() if kind == "host"]
        tf32 = Manifest.load(self.engine).tf32
        shares = measure_shares(model, costs, self.validator.batch, tf32, on_host)
        return shares.model_copy(update={"work": before.work})

    def _validate(self, scratch: Path, model: ModelProto) -> Rebuilt | None:
        folder = Path(tempfile.mkdtemp(dir=scratch))
        graph, out, settings = files.save(model, folder), folder / "engine", self.settings
        try:
            build_again(Manifest.load(self.engine), graph, out, settings.onnxruntime_ops)
            found = validate_over_range(
                self.validator, out, self.gpu, settings.runs_under_load, graph
            )
        except UnsupportedError:
            return None
        return None if found.accuracy.problems else Rebuilt(out, found)


def build_again(manifest: Manifest, graph: Path, out: Path, libraries: Sequence[str]) -> None:
    """Build another graph as a manifest says, into a new folder."""
    out.mkdir()
    built = build_model(graph, manifest, out)
    manifest = manifest.model_copy(update={"racing_norms": built.racing_norms})
    manifest.build_seconds, manifest.outputs = built.seconds, built.outputs
    manifest.seal(out, libraries)
    manifest.save(out)


def validate_over_range(
    validator: Validator, engine: Path, gpu: Gpu, runs: int, graph: Path
) -> EngineFindings:
    """No other cell validates a rebuilt file, so a dynamic one is tried at both ends of its range.

    Returns the findings of the first batch size that fails, or else those of the cell's own.
    """
    findings = []
    for batch in dict.fromkeys([validator.batch, *Manifest.load(engine).batch_range]):
        own = dataclasses.replace(validator, batch=batch)
        findings.append(validate_engine(own, engine, gpu, runs, graph))
        if findings[-1].accuracy.problems:
            return findings[-1]
    return findings[0]
