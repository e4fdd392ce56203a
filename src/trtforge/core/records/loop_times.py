"""What the benchmark records of a loop, beside its timing."""

from typing import ClassVar

from trtforge.core.stored import Document


class LoopTimes(Document):
    """Medians for one batch, whose loop runs for as long as the reference's longest answer."""

    FILE: ClassVar[str] = "loop.json"

    first_token_ms: float
    """It includes the encoder, or the prompt."""
    token_ms: float | None
    """For each later step."""
    tokens_per_second: float
    """The tokens in all the batch's answers, over the time of the whole loop."""
    steps: int
    times_real_time: float | None = None
    """For speech: the seconds of sound, over the time of the whole loop."""
