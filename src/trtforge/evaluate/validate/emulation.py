"""Validation by emulation, done once for all the batch sizes of a graph."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path

from onnx import ModelProto

from trtforge.compiler.graph import files
from trtforge.compiler.graph.parts import part_graph
from trtforge.compiler.graph.session import Session
from trtforge.compiler.graph.walk import declared
from trtforge.compiler.precision.emulate import emulator
from trtforge.core import cache
from trtforge.core.inputs import files_under
from trtforge.core.samples import Infer
from trtforge.core.stored import sha256
from trtforge.core.tensors import Arrays
from trtforge.evaluate.validate.consistency import same_at_both_sizes
from trtforge.evaluate.validate.findings import Accuracy
from trtforge.evaluate.validate.seeded_check import make_self_check
from trtforge.evaluate.validate.settings import ValidateSettings
from trtforge.evaluate.validate.validator import Validator
from trtforge.runtime.checks.self_check import SelfCheck
from trtforge.runtime.generation.generator import Generator
from trtforge.runtime.manifest import Manifest
from trtforge.runtime.program import Program, Step, open_program

SHARED_BATCH = 4


def emulated_program(
    lowered: ModelProto,
    folder: Path,
    manifest: Manifest,
    observe: Callable[[int, Arrays], None] = lambda number, feed: None,
) -> Program | Generator:
    """The host's parts as they ship, around an emulation of each engine.

    `observe` is given the number of a part and its inputs, each time that an engine would run.
    """
    libraries = [str(folder / name) for name in manifest.host_libraries]

    def open_engine(number: int) -> Step:
        piece = part_graph(lowered, manifest.interface.parts[number])
        session = emulator(piece, manifest.tf32, libraries)
        types = {value.name: declared(value).dtype for value in piece.graph.output}

        def run(feed: Arrays, _: int | None) -> Arrays:
            observe(number, feed)
            return {name: array.astype(types[name]) for name, array in session(feed).items()}

        return Step([value.name for value in piece.graph.input], run)

    return open_program(folder, manifest, open_engine)


class Emulation:
    """A cell's lowered graph on the CPU, in place of its engine."""

    def __init__(
        self, validator: Validator, lowered: Path, engine: Path, settings: ValidateSettings
    ) -> None:
        self._validator, self._lowered, self._engine = validator, lowered, engine
        self._manifest, self._settings = Manifest.load(engine), settings

    def judge(self) -> Accuracy:
        """Every check of validation.

        Unlike an engine, an emulated graph gives a sample the same outputs in a batch of any size.
        So all the samples run at one size. A cell checks that its own gives the same, and otherwise
        runs them itself.
        """
        validator, manifest, interface = self._validator, self._manifest, self._validator.interface

        def infer(feed: Arrays) -> Arrays:
            return self.part(None)(interface.typed(feed))

        if interface.parts:
            return dataclasses.replace(validator, pads=not interface.loop).judge(infer)
        first, sizes = validator.samples.first(validator.batch), (validator.batch, SHARED_BATCH)
        if (
            interface.only_batch
            or not interface.separable
            or not same_at_both_sizes(infer, first, interface, sizes, validator.tolerance)
        ):
            return validator.judge(infer)
        read = [file for at in (validator.dataset, validator.reference) for file in files_under(at)]
        settings = self._settings.model_dump()
        key = [settings, manifest.input_sha256, manifest.tf32, list(map(sha256, read))]
        with cache.turn("emulation", key):
            if not (stored := cache.read("emulation", key)):
                shared = dataclasses.replace(validator, batch=SHARED_BATCH, pads=False)
                stored = shared.judge(infer).model_dump_json().encode()
                cache.write("emulation", key, stored)
        return Accuracy.model_validate_json(stored)

    def self_check(self) -> SelfCheck | None:
        """The one that the cell's bundle would carry."""
        prepared = self._validator.prepared
        return make_self_check(self._manifest, prepared, self.part) if prepared else None

    def part(self, number: int | None) -> Infer:
        """What runs one engine of a split model or, for None, the whole model."""
        model = self._model
        if number is not None and isinstance(model, Program):
            return lambda feed: model.steps[number].run(feed, None)
        return model if isinstance(model, Session) else model.run

    @functools.cached_property
    def _model(self) -> Program | Generator | Session:
        graph, manifest = files.load(self._lowered / files.MODEL), self._manifest
        if not manifest.interface.parts:
            return emulator(graph, manifest.tf32, self._settings.onnxruntime_ops)
        return emulated_program(graph, self._engine, manifest)
