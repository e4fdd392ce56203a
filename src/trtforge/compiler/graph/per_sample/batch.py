"""The two forms in which a tensor of one sample holds a whole batch."""

from collections.abc import Mapping
from dataclasses import dataclass

from trtforge.compiler.graph.editor import Editor
from trtforge.compiler.graph.values import Value

Sizes = list[int | None]


@dataclass
class Forms:
    """One tensor for all samples. At least one form is set, and the other is made on demand."""

    stacked: Value = None
    """The samples lie along a new first axis."""
    joined: Value = None
    """The samples are concatenated along their own first axis, as a Conv takes them."""


class Batch:
    """Knows which tensors differ by sample, and gives each in the form that a node needs.

    Args:
        op: The graph, whose nodes are rewritten in order.
        shapes: Each tensor's shape for one sample, by name, with None for a size that varies.
        size: The batch size, as a vector of one element.
    """

    def __init__(self, op: Editor, shapes: Mapping[str, Sizes], size: Value) -> None:
        self.op, self.shapes, self.size = op, shapes, size
        self.forms: dict[str, Forms] = {}

    def varies(self, *values: Value) -> bool:
        """Return whether any of these tensors differs by sample."""
        return any(value is not None and value.name in self.forms for value in values)

    def shape(self, value: Value) -> Sizes:
        """Return a tensor's shape for one sample."""
        return self.shapes[value.name]

    def rank(self, value: Value) -> int:
        """Return a tensor's number of axes for one sample."""
        return len(self.shape(value))

    def stacked(self, value: Value) -> Value:
        """Return a tensor with a new first axis. One that all samples share is repeated."""
        op, shape = self.op, self.shape(value)
        if not self.varies(value):
            return op.Expand(value, op.Concat(self.size, op.Shape(value), axis=0))
        forms = self.forms[value.name]
        if forms.stacked is None and shape[:1] == [1]:
            forms.stacked = op.Unsqueeze(forms.joined, [1])
        elif forms.stacked is None:
            sizes = op.Concat(self.size, [shape[0] or -1], op.Shape(forms.joined, start=1), axis=0)
            forms.stacked = op.Reshape(forms.joined, sizes)
        return forms.stacked

    def joined(self, value: Value) -> Value:
        """Return a tensor of at least one axis, with the samples concatenated along the first."""
        op, forms = self.op, self.forms.get(value.name) or Forms(self.stacked(value))
        if forms.joined is None and self.shape(value)[:1] == [1]:
            forms.joined = op.Squeeze(forms.stacked, [1])
        elif forms.joined is None:
            sizes = op.Concat([-1], op.Shape(forms.stacked, start=2), axis=0)
            forms.joined = op.Reshape(forms.stacked, sizes)
        return forms.joined

    def aligned(self, value: Value, rank: int) -> Value:
        """Return an operand that broadcasts against stacked samples of so many axes."""
        if not self.varies(value):
            return value
        lacking = list(range(1, 1 + rank - self.rank(value)))
        return self.op.Unsqueeze(self.stacked(value), lacking) if lacking else self.stacked(value)
