"""Giving a 16-bit cell that failed another engine, with some layers kept in fp32."""

import importlib
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from onnx import ModelProto

from trtforge.compiler.graph import files
from trtforge.compiler.precision.lower import Lowering
from trtforge.core import cache, resources
from trtforge.core.errors import GraphError, UnsupportedError, listed
from trtforge.core.logs import log
from trtforge.core.records.dataset import CALIBRATION
from trtforge.core.records.graph import PreparedInfo
from trtforge.core.records.lowered import Shares
from trtforge.core.samples import SampleSet
from trtforge.core.stored import checksums
from trtforge.evaluate.search.rebuild import build_again, validate_over_range
from trtforge.evaluate.search.repair_16_bit import Repair, find_repair
from trtforge.evaluate.search.width import HOST_COPIES
from trtforge.evaluate.validate.emulation import Emulation, verdict_key
from trtforge.evaluate.validate.engine import EngineFindings
from trtforge.evaluate.validate.findings import Accuracy
from trtforge.evaluate.validate.rebuilt import REPAIRED_GRAPH
from trtforge.evaluate.validate.settings import RepairSettings, ValidateSettings
from trtforge.evaluate.validate.validator import Validator
from trtforge.runtime.manifest import Manifest
from trtforge.runtime.tensorrt.library import environment_for

MOST_NAMED = 40


@dataclass
class Repaired:
    """An engine that passed, and what was kept in it."""

    repair: Repair
    findings: EngineFindings
    shares: Shares
    emulation: Accuracy | None
    """Where it was asked for beside the engine."""

    @property
    def note(self) -> str:
        """What the report says of it."""
        return f"Repaired, by keeping in fp32 {_kept(self.repair)}."


def _kept(repair: Repair) -> str:
    parts = ["the sums of its matmuls"] if repair.fp32_sums else []
    parts += [listed(repair.layers, MOST_NAMED)] if repair.layers else []
    return ", and ".join(parts) + ("" if repair.tf32 else ", with no TF32")


@dataclass
class CellRepair:
    """Repairs a cell on its engines or, where there is no GPU, by emulation."""

    validator: Validator
    failed: Accuracy
    prepared: Path
    engine: Path
    settings: ValidateSettings
    own: RepairSettings

    def run(self, out: Path) -> Repaired | str:
        """Put an engine that passes into `out`, or else return what was tried."""
        if HOST_COPIES * (self.prepared / files.WEIGHTS).stat().st_size > resources.free_memory():
            return "Repair was not tried, since this machine has too little free memory for it."
        try:
            repair, is_shared = self._shared_search()
            outcome = self._confirm(repair, out)
            if isinstance(outcome, str) and is_shared and repair.layers is not None:
                return self._confirm(self._search(), out)
        except (GraphError, UnsupportedError) as error:
            return f"Repair stopped: {' '.join(str(error).split())}"
        return outcome

    def _shared_search(self) -> tuple[Repair, bool]:
        """The cells of one graph take turns, so that one search serves every batch size."""
        key = verdict_key(self.validator, self.settings, self._manifest)
        with cache.turn("repair", key):
            if stored := cache.read("repair", key):
                return Repair.model_validate_json(stored), True
            repair = self._search()
            cache.write("repair", key, repair.model_dump_json().encode())
            return repair, False

    def _search(self) -> Repair:
        log.info(f"{self.failed.problems[0]} Repairing it, for about {self.own.seconds:g} s.")
        self._lowering.tf32, self._lowering.fp32_sums = True, False
        searching = self._lowering, self.validator, self.failed, self._try, self.own.seconds
        return find_repair(*searching, log.info)

    def _try(self, model: ModelProto) -> Accuracy:
        with self._saved(model) as (graph, manifest, engine):
            if not (gpu := self.settings.gpu):
                emulation = Emulation(self.validator, graph, self.engine, self.settings, manifest)
                return emulation.judge()
            build_again(manifest, graph / files.MODEL, engine, self.settings.onnxruntime_ops)
            return validate_over_range(self.validator, engine, gpu, 1, graph / files.MODEL).accuracy

    def _confirm(self, repair: Repair, out: Path) -> Repaired | str:
        if repair.layers is None:
            return repair.failure
        settings = self.settings
        self._lowering.tf32, self._lowering.fp32_sums = repair.tf32, repair.fp32_sums
        lowered = self._lowering.lower(repair.layers)
        with self._saved(lowered.model) as (graph, manifest, engine):
            build_again(manifest, graph / files.MODEL, engine, settings.onnxruntime_ops)
            emulation, beside = Emulation(self.validator, graph, engine, settings), None
            if gpu := settings.gpu:
                runs = settings.runs_under_load
                found = validate_over_range(self.validator, engine, gpu, runs, graph / files.MODEL)
                beside = emulation.judge() if settings.always_emulate else None
            else:
                found = EngineFindings("", emulation.judge(), self_check=emulation.self_check())
            if problems := found.accuracy.problems:
                kept = _kept(repair)
                return f"Repair kept in fp32 {kept}, and that engine fails too: {problems[0]}"
            shutil.copytree(engine, out)
            if not gpu:
                shutil.move(graph, out.with_name(REPAIRED_GRAPH))
        return Repaired(repair, found, lowered.shares, beside)

    @contextmanager
    def _saved(self, model: ModelProto) -> Iterator[tuple[Path, Manifest, Path]]:
        """The folder of a graph, the manifest for its engine, and a place to build that."""
        with tempfile.TemporaryDirectory() as scratch:
            graph, tf32 = Path(scratch, "graph"), self._lowering.tf32
            files.save(self._recipes.taking_input_type(model) if self._recipes else model, graph)
            changes = {
                "tf32": tf32,
                "environment": environment_for(self._manifest.settings.target.runtime, tf32),
                "input_sha256": checksums(graph),
            }
            yield graph, self._manifest.model_copy(update=changes), Path(scratch, "engine")

    @cached_property
    def _manifest(self) -> Manifest:
        return Manifest.load(self.engine)

    @cached_property
    def _plain(self) -> Lowering:
        source, interface = self.prepared / files.MODEL, PreparedInfo.load(self.prepared).interface
        calibration = SampleSet(self.validator.dataset / CALIBRATION)
        return Lowering(files.load(source), interface, calibration, self.own.lower, {})

    @cached_property
    def _recipes(self) -> Any:
        """Imported by name, so that only the cache keys of `auto` hold the rewrites."""
        if not self._manifest.recipe:
            return None
        recipes = importlib.import_module("trtforge.evaluate.search.recipes")
        batch = self._manifest.batch_range[1]
        return recipes.GraphFromRecipe(self._plain, {}, self.own.input_type, batch)

    @cached_property
    def _lowering(self) -> Lowering:
        return self._recipes.lowering(self._manifest.recipe) if self._recipes else self._plain
