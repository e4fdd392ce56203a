"""Where an engine's time goes, and the least that its card could take."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

from trtforge.evaluate.benchmark.statistics import Card, Layer

# The first that fits a kernel's type and name. TensorRT-RTX names its own after their operators.
KINDS = {
    "attention": r" _gemm_mha",
    "products": r"^(gemm|correlation|deconv|runtime_fusion|\w*(Conv|Gemm|MatrixMultiply)\w*) ",
    "norms and pools": r"^\w*([Pp]ool|Norm|Reduce|Soft[Mm]ax)\w* |__myl_\w*(Mean|Sum|Maxr|[IG]nor)",
    "copies and casts": r"^(Reformat|Shuffle) |__myl_(Cast|Conc|Gath|Move|Repl|Resh|Slic|Tran)+_",
}
# Of one multiprocessor's tensor cores in a cycle, at 16 bits and with no sparsity.
MULTIPLY_ADDS = {
    "7.5": 512,
    "8.0": 1024,
    "8.6": 512,
    "8.9": 512,
    "9.0": 2048,
    "10.0": 4096,
    "12.0": 512,
}
CYCLES = {"tf32": 2, "fp16": 1, "bf16": 1, "int8": 0.5, "fp8": 0.5}


def kind_of(layer_type: str, name: str) -> str:
    """What a kernel mostly does."""
    text = f"{layer_type} {name}"
    return next((kind for kind, sign in KINDS.items() if re.search(sign, text)), "other")


def time_shares(layers: Sequence[Layer]) -> dict[str, float]:
    """Each kind's share of the layers' time, the largest first."""
    times = defaultdict[str, float](float)
    for layer in layers:
        if layer.kind and layer.ms:
            times[layer.kind] += layer.ms
    return {k: times[k] / sum(times.values()) for k in sorted(times, key=lambda k: -times[k])}


def least_ms(card: Card, work: Mapping[str, float], weight_bytes: float) -> dict[str, float]:
    """By arithmetic, for so many multiply-adds of each type, and by memory. Empty if not known."""
    at_once = MULTIPLY_ADDS.get(card.compute_capability, 0) * card.multiprocessors
    if not (at_once and card.clock_khz and work and work.keys() <= CYCLES.keys()):
        return {}
    cycles = sum(count * CYCLES[kind] for kind, count in work.items()) / at_once
    bytes_a_ms = 2 * card.memory_clock_khz * card.memory_bus_bits / 8
    # Weights that fit the cache stay there from one run to the next.
    read = max(0, weight_bytes - card.l2_bytes) / bytes_a_ms if bytes_a_ms else 0
    return {"arithmetic": cycles / card.clock_khz, "memory": read}
