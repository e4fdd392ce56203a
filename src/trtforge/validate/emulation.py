"""Validation by emulation, done once for all the batch sizes of a graph."""

import dataclasses
import functools
from pathlib import Path

from trtforge import cache
from trtforge.engine.manifest import Manifest
from trtforge.graph import files
from trtforge.inputs import files_under
from trtforge.precision.emulate import emulator
from trtforge.stored import sha256
from trtforge.tensors import Arrays
from trtforge.validate.consistency import same_at_both_sizes
from trtforge.validate.findings import Accuracy
from trtforge.validate.settings import ValidateSettings
from trtforge.validate.validator import Validator

SHARED_BATCH = 4


def emulate(
    validator: Validator, lowered: Path, manifest: Manifest, settings: ValidateSettings
) -> Accuracy:
    """Unlike an engine, an emulated graph gives a sample the same outputs in a batch of any size.

    So all the samples run at one size. A cell checks that its own gives the same, and otherwise
    runs them itself.
    """
    interface = validator.interface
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
            accuracy = dataclasses.replace(validator, batch=SHARED_BATCH).judge(infer)
            cache.write("emulation", key, stored := accuracy.model_dump_json().encode())
    return Accuracy.model_validate_json(stored)
