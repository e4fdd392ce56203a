"""Validation by emulation, done once for all the batch sizes of a graph."""

import dataclasses
import functools
from pathlib import Path

from onnx import ModelProto

from trtforge import cache
from trtforge.engine.manifest import Manifest
from trtforge.engine.program import Program, Step, open_program
from trtforge.generation.generator import Generator
from trtforge.graph import files
from trtforge.graph.parts import part_graph
from trtforge.graph.walk import declared
from trtforge.inputs import files_under
from trtforge.precision.emulate import emulator
from trtforge.stored import sha256
from trtforge.tensors import Arrays
from trtforge.validate.consistency import same_at_both_sizes
from trtforge.validate.findings import Accuracy
from trtforge.validate.settings import ValidateSettings
from trtforge.validate.validator import Validator

SHARED_BATCH = 4


def emulated_program(lowered: ModelProto, folder: Path, manifest: Manifest) -> Program | Generator:
    """The host's parts as they ship, around an emulation of each engine."""
    libraries = [str(folder / name) for name in manifest.host_libraries]

    def open_engine(number: int) -> Step:
        piece = part_graph(lowered, manifest.interface.parts[number])
        session = emulator(piece, manifest.tf32, libraries)
        types = {value.name: declared(value).dtype for value in piece.graph.output}
        return Step(
            [value.name for value in piece.graph.input],
            lambda feed, _: {name: a.astype(types[name]) for name, a in session(feed).items()},
        )

    return open_program(folder, manifest, open_engine)


def emulate(
    validator: Validator,
    lowered: Path,
    engine: Path,
    manifest: Manifest,
    settings: ValidateSettings,
) -> Accuracy:
    """Unlike an engine, an emulated graph gives a sample the same outputs in a batch of any size.

    So all the samples run at one size. A cell checks that its own gives the same, and otherwise
    runs them itself.
    """
    interface = validator.interface
    if interface.parts:
        program = emulated_program(files.load(lowered / files.MODEL), engine, manifest)
        validator = dataclasses.replace(validator, pads=not interface.loop)
        return validator.judge(lambda feed: program.run(interface.typed(feed)))
    session = functools.cache(
        lambda: emulator(files.load(lowered / files.MODEL), manifest.tf32, settings.onnxruntime_ops)
    )

    def infer(feed: Arrays) -> Arrays:
        return session()(interface.typed(feed))

    first, sizes = validator.samples.first(validator.batch), (validator.batch, SHARED_BATCH)
    if (
        interface.only_batch
        or not interface.separable
        or not same_at_both_sizes(infer, first, interface, sizes, validator.tolerance)
    ):
        return validator.judge(infer)
    read = [file for at in (validator.dataset, validator.reference) for file in files_under(at)]
    key = [settings.model_dump(), manifest.input_sha256, manifest.tf32, list(map(sha256, read))]
    with cache.turn("emulation", key):
        if not (stored := cache.read("emulation", key)):
            accuracy = dataclasses.replace(validator, batch=SHARED_BATCH, pads=False).judge(infer)
            cache.write("emulation", key, stored := accuracy.model_dump_json().encode())
    return Accuracy.model_validate_json(stored)
