"""The precisions that `params.yaml` may list."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Precision:
    """A precision's width, and its default limits."""

    bits: int | None
    """None where a search chooses."""
    relative_error: float
    min_agreement: float
    rank: int
    """Its place, from the likeliest to be fastest, for a run in which nothing is timed."""


# The 16-bit errors are 13 to 20 units of rounding. 16 bits are reliably faster than 32, and 8 bits
# often are not.
PRECISIONS = {
    "fp32": Precision(bits=32, relative_error=1e-4, min_agreement=0.999, rank=5),
    "tf32": Precision(bits=32, relative_error=1e-2, min_agreement=0.99, rank=4),
    "fp16": Precision(bits=16, relative_error=1e-2, min_agreement=0.99, rank=1),
    "bf16": Precision(bits=16, relative_error=5e-2, min_agreement=0.97, rank=3),
    "int8": Precision(bits=8, relative_error=1e-1, min_agreement=0.95, rank=6),
    "fp8": Precision(bits=8, relative_error=1e-1, min_agreement=0.95, rank=7),
    "int4": Precision(bits=4, relative_error=1e-1, min_agreement=0.95, rank=8),
    "auto": Precision(bits=None, relative_error=5e-2, min_agreement=0.97, rank=2),
}
FULL_WIDTH, SIXTEEN_BIT, CALIBRATED, QUANTIZED = (
    tuple(name for name, precision in PRECISIONS.items() if precision.bits in bits)
    for bits in ([32], [16], [8], [8, 4])
)


def calibrates(precision: str) -> bool:
    """Whether it rests on the calibration samples, which then cannot judge it."""
    return precision.lower() in (*QUANTIZED, "auto")


def allows_tf32(precision: str) -> bool:
    """Only an fp32 engine multiplies in full. In others, the layers kept in fp32 use TF32."""
    return precision != "fp32"


def order_noise(relative_error: float) -> float:
    """The error that summing in another order may cause, far below what the precision costs."""
    return min(relative_error / 4, 0.01)
