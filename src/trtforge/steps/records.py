"""The records that steps leave for later ones, where no other package owns them."""

from typing import ClassVar

from trtforge.batching import Interface
from trtforge.precision.shares import Shares
from trtforge.search.record import Search
from trtforge.stored import Document

AUTO_INPUTS = ("prepared", "calibration", "support")
CHOSEN = "graph"  # Beside an `auto` engine, the folder that holds what it was built from.


class CheckInfo(Document):
    FILE: ClassVar[str] = "check.json"

    shape_inputs: list[str]


class PreparedInfo(Document):
    FILE: ClassVar[str] = "prepared.json"

    interface: Interface
    notes: list[str]


class LoweredInfo(Document):
    FILE: ClassVar[str] = "lowered.json"

    precision: str
    interface: Interface
    shares: Shares = Shares()
    notes: list[str] = []
    unsupported: str | None = None
    search: Search | None = None
