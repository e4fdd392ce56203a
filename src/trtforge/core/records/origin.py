"""Where an integer or boolean output comes from, which says when a mismatch is a tie."""

from typing import Literal

from pydantic import BaseModel


class Origin(BaseModel):
    """The operation, and the float tensors, that an integer or boolean output comes from."""

    kind: Literal["index", "comparison", "rounded", "exact", "opaque"]
    """`exact` depends on no float at all, and `opaque` on floats in a way we do not follow."""
    tensors: list[str] = []
    axis: int = 0
    rounding: str = ""
    """For `rounded`: the operator before the cast, if it is one that rounds."""
