"""What a runtime can build, and what a lowered graph holds."""

from pathlib import Path
from typing import ClassVar

from pydantic import BaseModel

from trtforge.core.batching import Interface
from trtforge.core.records.search import Search
from trtforge.core.stored import Document


class Support(Document):
    """Per operator: `full`, `weights` (quantised weights with 16-bit activations) or `none`."""

    FILE: ClassVar[str] = "support.json"

    operators: dict[str, str] = {}
    others: dict[str, dict[str, str]] = {}
    """For `auto`, the same for each quantised precision."""


class Shares(BaseModel):
    """The share of a graph's multiply-adds and weights that is in each type."""

    multiply_adds: dict[str, float] = {}
    weights: dict[str, float] = {}
    products: dict[str, str] = {}
    """The type that each node multiplies in."""
    nodes: dict[str, int] = {}
    """How many nodes, casts aside, give a result of each type."""
    work: float = 0
    """One sample's multiply-adds."""
    product_bytes: float = 0
    """The size of the weights that matmuls read."""

    def work_of(self, batch: int) -> dict[str, float]:
        """A batch's multiply-adds, by type."""
        return {kind: batch * self.work * part for kind, part in self.multiply_adds.items()}

    def has(self, precision: str) -> bool:
        """Whether any matmul or weight or, with none at all, any node is in this precision."""
        if self.multiply_adds or self.weights:
            return precision in self.multiply_adds or precision in self.weights
        return precision in self.nodes


class LoweredInfo(Document):
    """What a lowered graph holds, and how it came about."""

    FILE: ClassVar[str] = "lowered.json"

    precision: str
    interface: Interface
    shares: Shares = Shares()
    notes: list[str] = []
    tf32: bool = True
    """Whether matmuls that are kept in fp32 may use TF32."""
    repaired: bool = False
    """Layers were kept by what the calibration samples showed, so those cannot judge the graph."""
    unsupported: str | None = None
    search: Search | None = None


def graph_folder(searched: Path, lowered: Path) -> Path:
    """The folder of a cell's graph: the search's for `auto`, and otherwise the lower stage's."""
    return searched if (searched / LoweredInfo.FILE).exists() else lowered
