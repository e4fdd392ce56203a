"""Validation by emulation, done once for all the batch sizes of a graph."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from pathlib import Path

from onnx import ModelProto

from trtforge.compiler.graph import files
from trtforge.compiler.graph.parts import part_graph
from trtforge.compiler.graph.walk import declared
from trtforge.compiler.precision.emulate import emulator
from trtforge.core import cache
from trtforge.core.batching import Part
from trtforge.core.inputs import files_under
from trtforge.core.samples import Infer
from trtforge.core.stored import sha256
from trtforge.core.tensors import Arrays
from trtforge.evaluate.validate.consistency import same_at_both_sizes
from trtforge.evaluate.validate.findings import Accuracy
from trtforge.evaluate.validate.seeded_check import make_self_check
from trtforge.evaluate.validate.settings import ValidateSettings
from trtforge.evaluate.validate.validator import Validator
from trtforge.evaluate.validate.witnesses import emulated_witness
from trtforge.runtime.backends.base import Graph
from trtforge.runtime.backends.built import BuiltBackend
from trtforge.runtime.checks.self_check import SelfCheck
from trtforge.runtime.drivers import make_driver
from trtforge.runtime.manifest import Manifest
from trtforge.runtime.program import Program

SHARED_BATCH = 4


@dataclasses.dataclass
class EmulatedBackend(BuiltBackend):
    """The host's parts as they ship, around an emulation of each engine."""

    lowered: ModelProto
    operators: Sequence[str] = ()
    """The libraries of ONNX Runtime's custom operators."""
    observe: Callable[[int, Arrays], None] = lambda number, feed: None
    """Is given the number of a graph and its inputs, each time that an engine would run."""

    def load_engine(self, number: int, part: Part | None) -> Graph:
        """What passes to another part has the type that the engine would give it."""
        piece, observe = part_graph(self.lowered, part), self.observe
        session = emulator(piece, self.manifest.tf32, self.operators)
        types = {value.name: declared(value).dtype for value in piece.graph.output}

        def run(feed: Arrays, _: int | None) -> Arrays:
            observe(number, feed)
            found = session(feed)
            return {n: a.astype(types[n]) for n, a in found.items()} if part else found

        return Graph([value.name for value in piece.graph.input], run)

    def program(self) -> Program:
        """The model on this backend."""
        return Program(self.manifest.interface, self)


class Emulation:
    """A cell's lowered graph on the CPU, in place of its engine."""

    def __init__(
        self,
        validator: Validator,
        lowered: Path,
        engine: Path,
        settings: ValidateSettings,
        manifest: Manifest | None = None,
    ) -> None:
        """A `manifest` is for a graph with no engine yet. `engine` then gives the host's parts."""
        self._validator, self._lowered, self._engine = validator, lowered, engine
        self._manifest, self._settings = manifest or Manifest.load(engine), settings

    def judge(self) -> Accuracy:
        """Every check of validation.

        Unlike an engine, an emulated graph gives a sample the same outputs in a batch of any size.
        So all the samples run at one size. A cell checks that its own gives the same, and otherwise
        runs them itself.
        """
        validator, manifest, interface = self._validator, self._manifest, self._validator.interface

        def infer(feed: Arrays) -> Arrays:
            return self.part(None)(interface.typed(feed))

        witness = emulated_witness(self._graph, manifest.tf32, self._settings.onnxruntime_ops)
        # A host part depends on the batch size, and trying a second size costs a loop too much.
        if interface.has_host_parts or make_driver(interface.driver).steps > 1:
            return dataclasses.replace(validator, pads=interface.has_host_parts).judge(
                infer, witness=witness
            )
        first, sizes = validator.samples.first(validator.batch), (validator.batch, SHARED_BATCH)
        if (
            interface.only_batch
            or not interface.separable
            or not same_at_both_sizes(infer, first, interface, sizes, validator.tolerance)
        ):
            return validator.judge(infer, witness=witness)
        key = verdict_key(validator, self._settings, manifest)
        with cache.turn("emulation", key):
            if not (stored := cache.read("emulation", key)):
                shared = dataclasses.replace(validator, batch=SHARED_BATCH, pads=False)
                stored = shared.judge(infer, witness=witness).model_dump_json().encode()
                cache.write("emulation", key, stored)
        return Accuracy.model_validate_json(stored)

    def self_check(self) -> SelfCheck | None:
        """The one that the cell's bundle would carry."""
        prepared = self._validator.prepared
        return make_self_check(self._manifest, prepared, self.part) if prepared else None

    def part(self, number: int | None) -> Infer:
        """What runs one engine of a split model or, for None, the whole model."""
        return self._program.part(number)

    @functools.cached_property
    def _program(self) -> Program:
        graph, libraries = self._graph(), self._settings.onnxruntime_ops
        return EmulatedBackend(self._engine, self._manifest, graph, libraries).program()

    def _graph(self) -> ModelProto:
        return files.load(self._lowered / files.MODEL)


def verdict_key(validator: Validator, settings: ValidateSettings, manifest: Manifest) -> object:
    """All that a verdict depends on but the batch size, for work that cells share."""
    read = [file for at in (validator.dataset, validator.reference) for file in files_under(at)]
    return [settings.model_dump(), manifest.input_sha256, manifest.tf32, list(map(sha256, read))]
