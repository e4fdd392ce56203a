"""The stored outcome of validating one cell, and whose fault a failure is."""

from typing import ClassVar, Literal

from trtforge.core.records.dataset import DatasetInfo
from trtforge.core.records.load_test import LoadTest
from trtforge.core.records.lowered import Shares
from trtforge.core.records.search import Trial
from trtforge.core.stored import Document
from trtforge.evaluate.validate.findings import Accuracy, GpuDecoding
from trtforge.runtime.manifest import Manifest

Status = Literal["passed", "failed", "unsupported"]
Fault = Literal["precision", "tensorrt"]
# An engine and its emulation round in different places, so their errors differ this much.
COMPARABLE = 3.0
FEW_MISMATCHES = 0.02


class Validation(Document):
    """The verdict on one cell, with all that the report says of it."""

    FILE: ClassVar[str] = "validation.json"

    status: Status
    reason: str | None = None
    validated_on: Literal["engine", "emulation"] | None = None
    gpu: str | None = None
    """The one that ran the engine."""
    fault: Fault | None = None
    accuracy: Accuracy | None = None
    emulation: Accuracy | None = None
    """What emulation gave, where it ran beside the engine."""
    load_test: LoadTest | None = None
    workaround: str | None = None
    """What was changed, where the engine was rebuilt around a fault of TensorRT's."""
    repaired: list[str] = []
    """The layers that were kept in fp32, where the cell passed only so."""
    fp32_sums: bool = False
    """Whether repair made its matmuls add up in fp32."""
    gpu_decoding: GpuDecoding | None = None
    manifest: Manifest
    shares: Shares
    dataset: DatasetInfo
    model_notes: list[str] = []
    notes: list[str] = []
    trials: list[Trial] = []
    source_sha256: str = ""

    @property
    def is_repaired(self) -> bool:
        """Whether the cell passed only with something kept in fp32."""
        return bool(self.repaired) or self.fp32_sums


def whose_fault(engine: Accuracy, emulation: Accuracy) -> Fault:
    """The precision's, if emulation goes about as wrong as the engine does."""
    if emulation.broken:
        return "precision"
    only_engine = not emulation.problems and (engine.inconsistent or engine.fails_at_an_end)
    if engine.broken or only_engine:
        return "tensorrt"
    both_fail = bool(emulation.problems)
    pairs = zip(_errors(engine, both_fail), _errors(emulation, both_fail), strict=True)
    return "tensorrt" if any(ours > COMPARABLE * theirs for ours, theirs in pairs) else "precision"


def _errors(accuracy: Accuracy, overall_only: bool) -> list[float]:
    """Worst cases are too noisy to compare where both runs fail anyway."""
    errors = []
    for output in accuracy.outputs.values():
        errors.append(output.relative_error or 0)
        if output.agreement is not None:
            errors.append(max(1 - output.agreement, FEW_MISMATCHES))
        if not overall_only:
            worst = (
                output.worst_sample_error,
                output.worst_channel_error,
                output.worst_element_error,
            )
            errors += [error or 0 for error in worst]
    return errors
