"""Why a cell fails, and the fewest layers to keep at higher precision so that it passes."""

import time
from collections.abc import Collection
from dataclasses import dataclass, field

from onnx import ModelProto

from trtforge.compiler.precision.emulate import emulator
from trtforge.compiler.precision.lower import Lowering
from trtforge.compiler.precision.quantizers import quantized_types
from trtforge.core.errors import UnsupportedError
from trtforge.core.precisions import FULL_WIDTH, QUANTIZED
from trtforge.evaluate.search.bisect import Cutter, Measure, Piece
from trtforge.evaluate.search.kept_layers import Judge, fewest_to_keep
from trtforge.evaluate.search.pace import Pace, Say, silent
from trtforge.evaluate.search.probes import evaluation_peaks, worst_feeds
from trtforge.evaluate.search.sensitivity import RANKED, TRY_ALL, Sensitivity
from trtforge.evaluate.validate.findings import Accuracy
from trtforge.evaluate.validate.validator import Validator
from trtforge.evaluate.validate.witnesses import emulated_witness

LARGEST = {"fp16": 65504.0, "bf16": 3.38e38}
QUIET_S = 15


@dataclass
class Diagnosis:
    """The layers that make a cell fail, and those to keep at a higher precision."""

    problems: list[str]
    overflow: tuple[str, float] | None = None
    """The first layer whose values the 16-bit type cannot hold, and how large they get."""
    ranking: list[tuple[str, float]] = field(default_factory=list)
    keep_fp32: list[str] = field(default_factory=list)
    keep_16bit: list[str] = field(default_factory=list)
    repaired: bool = False
    """Validation was run with those layers kept, and passed."""
    share_left: float | None = None
    unrepaired: list[str] = field(default_factory=list)
    """What was still wrong with the last engine in which layers were kept."""
    piece: Piece | None = None


class _Ranker(Sensitivity):
    """Says now and then how long it has left."""

    def ranked(self, say: Say) -> list[tuple[str, float]]:
        self._say, self._pace, self._quiet_until = say, Pace(), 0.0
        splits = (max(0, len(self.layers) - 1) // TRY_ALL).bit_length()
        self._most = min(len(self.layers), TRY_ALL) + 2 * RANKED * splits
        return self.ranking()

    def error(self, lowered: Collection[str]) -> float:
        left = self._pace.left(self._most - self._pace.trials)
        if left and time.monotonic() > self._quiet_until:
            self._say(f"Ranking the layers{left} of that.")
            self._quiet_until = time.monotonic() + QUIET_S
        return super().error(lowered)


def diagnose_precision(lowering: Lowering, validator: Validator, say: Say = silent) -> Diagnosis:
    """For a graph that is inaccurate even when emulated."""
    libraries = lowering.settings.onnxruntime_ops

    def judge(model: ModelProto) -> Accuracy:
        witness = emulated_witness(lambda: model, lowering.tf32, libraries)
        return validator.judge(emulator(model, lowering.tf32, libraries), witness=witness)

    say("Validating the whole graph.")
    started, lowered = time.monotonic(), lowering.lower().model
    before = judge(lowered)
    found, seconds = Diagnosis(before.problems), time.monotonic() - started
    if not _adjustable(lowering):
        return found
    say("Looking for overflow.")
    found.overflow, found.keep_fp32 = _overflows(lowering, validator)
    feeds = worst_feeds(validator, before)
    kept = {*found.keep_fp32, *lowering.kept_fp32, *lowering.kept_16bit}
    found.ranking = _Ranker(lowering, feeds, kept).ranked(say)
    order = [layer for layer, _ in found.ranking]
    if found.problems and (
        fix := fewest_to_keep(lowering, judge, order, found.keep_fp32, say, seconds)
    ):
        found.keep_fp32, found.keep_16bit = fix.fp32, fix.half
        found.repaired, found.share_left = True, fix.share_left
    culprit = found.overflow[0] if found.overflow else next(iter(found.ranking), ("",))[0]
    cutter = Cutter(lowered, feeds[0], libraries=libraries)
    if culprit in (names := [node.name for node in cutter.layers]):
        (found.piece,) = cutter.pieces([(names.index(culprit), names.index(culprit) + 1)])
    return found


def diagnose_engine(
    lowering: Lowering,
    validator: Validator,
    failed: Accuracy,
    measure: Measure,
    judge: Judge,
    width: int = 1,
    say: Say = silent,
) -> Diagnosis:
    """For an engine that is worse than its emulation. Each culprit may hide another."""
    found = Diagnosis(failed.problems)
    feed = validator.worst_feed(failed)
    tolerance = validator.tolerance.default.relative_error
    while True:
        try:
            lowered = lowering.lower(found.keep_fp32, found.keep_16bit)
        except UnsupportedError:
            break
        if found.piece:
            say(f"Trying with {', '.join([*found.keep_fp32, *found.keep_16bit])} kept.")
            found.unrepaired = judge(lowered.model).problems
            if not found.unrepaired:
                found.repaired = True
                found.share_left = lowered.shares.multiply_adds.get(lowering.precision)
                break
        cutter = Cutter(lowered.model, feed, lowering.tf32, lowering.settings.onnxruntime_ops)
        piece = cutter.smallest_wrong_piece(measure, tolerance, width, say)
        found.piece = found.piece or piece
        keep = found.keep_16bit if lowering.precision in QUANTIZED else found.keep_fp32
        new = [layer for layer in (piece.layers if piece else ()) if layer not in keep]
        if not (new and _adjustable(lowering)):
            break
        keep += new
    return found


def _adjustable(lowering: Lowering) -> bool:
    return lowering.precision not in FULL_WIDTH and not quantized_types(lowering.source)


def _overflows(
    lowering: Lowering, validator: Validator
) -> tuple[tuple[str, float] | None, list[str]]:
    """Lowering saw only the calibration samples, and the others may go higher."""
    model, found = lowering.unmasked[0], evaluation_peaks(lowering, validator)
    kept = {*lowering.out_of_range, *lowering.kept_fp32}
    highest = {
        node.name: max(found.get(name, 0.0) for name in (*node.input, *node.output))
        for node in model.graph.node
        if node.name not in kept
    }
    over = [name for name, peak in highest.items() if peak > LARGEST[lowering.half]]
    return ((over[0], highest[over[0]]) if over else None), over
