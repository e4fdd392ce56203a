"""Translating a part that TensorRT cannot run into instructions for our own GPU kernels."""

from collections.abc import Iterable, Mapping
from functools import reduce
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx import ModelProto, TensorProto

from trtforge.compiler.graph.editor import Editor, edited
from trtforge.compiler.graph.parts import part_graph
from trtforge.compiler.graph.values import BOOL, FLOAT, INT32, INT64, Node, Value, attribute
from trtforge.compiler.graph.walk import declared, nodes
from trtforge.compiler.graph.widen import widened
from trtforge.core.batching import Part, chunks
from trtforge.core.errors import UnsupportedError
from trtforge.runtime.gpu.interpreter import (
    ABSENT,
    AXES,
    MOST_INPUTS,
    REAL,
    SATURATED,
    TRUTH,
    WHOLE,
    Instruction,
    KernelProgram,
)

WORTH_KERNELS = {"NonMaxSuppression", "RoiAlign"}
"""ONNX Runtime is quick enough at a part that has neither."""
KINDS = {FLOAT: REAL, INT64: WHOLE, INT32: WHOLE, BOOL: TRUTH}
# Operators that the kernels have as they are, with the attributes that are their options.
AS_THEY_ARE: dict[str, dict[str, int]] = {
    **{name: {} for name in """Abs Add And Ceil Div Equal Exp Expand Floor Greater GreaterOrEqual
        Less LessOrEqual Log Mul Neg Not Or Pow Range Round Sigmoid Slice Sqrt Squeeze Sub Tanh
        Tile Unsqueeze Where Xor Pad""".split()},  # noqa: SIM905
    "ArgMax": {"axis": 0, "keepdims": 1}, "ArgMin": {"axis": 0, "keepdims": 1},
    "Flatten": {"axis": 1}, "Gather": {"axis": 0}, "GatherElements": {"axis": 0},
    "GatherND": {"batch_dims": 0}, "Mod": {"fmod": 0}, "Reshape": {"allowzero": 0},
    "Shape": {"start": 0, "end": AXES}, "Softmax": {"axis": -1},
}  # fmt: skip
# The only values of these attributes that the kernels know.
REQUIRED: dict[str, set[Any]] = {
    "select_last_index": {0}, "sorted": {1}, "exclusive": {0}, "reverse": {0},
    "reduction": {"none"}, "mode": {"constant", "avg"}, "noop_with_empty_axes": {0},
}  # fmt: skip
VIEWS = {"When", "Choose", "Reshape", "Flatten", "Squeeze", "Unsqueeze"}
GROWING = {"Import", "Expand", "Pad", "Range", "Tile", "RoiAlign"}
ROUNDED_APART = ("Exp", "Log", "Pow", "Sigmoid", "Softmax", "Tanh", "ReduceSum", "CumSum")
SMALL = 1024
PARTIAL_RESULTS = (2048, 32)  # A reduction of all axes goes through so many values.


def as_kernels_round(piece: ModelProto, part: Part) -> ModelProto:
    """Return a part's graph in which ONNX Runtime gives the very bits that its kernels do."""
    if part.has_kernels and any(node.op_type in ROUNDED_APART for node in nodes(piece.graph)):
        return edited(piece, round_once, infer=True)
    return piece


def round_once(op: Editor) -> None:
    """Compute in float64 the operators whose last bit would depend on who implements them.

    One such bit can change the order of two boxes, which validation would take for a fault.
    """
    for node in op.nodes(*ROUNDED_APART, nested=True):
        if _type_read(node) == FLOAT:
            op.visit(node)
            (wide,) = op.again(op.Cast(node.inputs[0], to=TensorProto.DOUBLE), *node.inputs[1:])
            op.replace(node, op.Cast(wide, to=FLOAT))


def give_kernels(model: ModelProto, part: Part) -> list[str]:
    """Mark a host part for the kernels, if it is worth them. Return a note on what they lack."""
    piece = part_graph(model, part)
    if not (worth := WORTH_KERNELS & {node.op_type for node in nodes(piece.graph)}):
        return []
    try:
        translate(piece)
    except UnsupportedError as lacking:
        return [f"The part with {min(worth)} stays on the CPU, as the GPU kernels lack {lacking}."]
    part.has_kernels = True
    return []


def translate(piece: ModelProto) -> KernelProgram:
    """Return a part's graph as a program, or raise `UnsupportedError` with what is lacking."""
    types = {value.name: declared(value).dtype.name for value in piece.graph.output}
    return _Translator(Editor(widened(piece), infer=True)).program(types)


class _Translator:
    """A method that is named after an operator translates a node, and returns its results."""

    def __init__(self, op: Editor) -> None:
        self.op, self.inputs = op, [value.name for value in op.graph.inputs]
        self.operands: dict[Value, int] = {None: ABSENT}
        self.constants: dict[tuple[int, tuple[int, ...], bytes], int] = {}
        self.instructions: list[Instruction] = []
        self.numbers: dict[Instruction, int] = {}
        self.small = {ABSENT}
        self.guard = self.constant(True)

    def program(self, types: Mapping[str, str]) -> KernelProgram:
        for number, value in enumerate(self.op.graph.inputs, 1):
            self.operands[value] = self.emit("Import", ~number, options=[_kind(value.dtype)])
        results = self.walk(self.op.graph)
        outputs = [self.emit("Export", each, is_own=True) for each in results]
        constants = [
            (k, shape, np.frombuffer(bits, "i4").tolist()) for k, shape, bits in self.constants
        ]
        return KernelProgram(
            version=KernelProgram.VERSION,
            inputs=self.inputs,
            constants=constants,
            levels=_in_levels(self.instructions, outputs),
            outputs=dict(types),
        )

    def walk(self, graph: ir.Graph) -> list[int]:
        for node in graph:
            name, given = node.op_type, [self.operand(value) for value in node.inputs]
            for key, known in REQUIRED.items():
                if key in node.attributes and attribute(node, key) not in known:
                    raise UnsupportedError(f"{name} with {key} {attribute(node, key)}")
            if name in ROUNDED_APART and _type_read(node) is None:
                raise UnsupportedError(f"{name} of an unknown type")
            if node.domain or not (name in AS_THEY_ARE or hasattr(self, name)):
                raise UnsupportedError(name)
            if name == "Pad" and len(given) > 3:
                raise UnsupportedError("Pad with axes")
            if name in AS_THEY_ARE:
                options = [attribute(node, *each) for each in AS_THEY_ARE[name].items()]
                found = self.emit(name, *given, options=options)
            else:
                found = getattr(self, name)(node, *given)
            self.operands |= zip(node.outputs, np.ravel(found).tolist(), strict=False)
        return [self.operand(value) for value in graph.outputs]

    def operand(self, value: Value) -> int:
        if value not in self.operands:
            _kind(value.const_value.dtype)
            self.operands[value] = self.constant(self.op.weight(value))
        return self.operands[value]

    def constant(self, value: Any) -> int:
        array = np.asarray(value)
        if (kind := {"f": REAL, "i": WHOLE, "b": TRUTH}.get(array.dtype.kind)) is None or (
            array.ndim > AXES
        ):
            raise UnsupportedError(f"constants of {array.dtype} {list(array.shape)}")
        cells = array if kind == REAL else array.astype("i8").clip(-SATURATED, SATURATED)
        key = kind, array.shape, cells.astype("f4" if kind == REAL else "i4").tobytes()
        number = self.constants.setdefault(key, ~(1 + len(self.inputs) + len(self.constants)))
        if array.size <= SMALL:
            self.small.add(number)
        return number

    def emit(
        self, operator: str, *operands: int, options: Iterable[int] = (), is_own: bool = False
    ) -> int:
        """Equal instructions are made once, unless the result `is_own`."""
        is_small = operator == "Shape" or (operator not in GROWING and self.small >= {*operands})
        new = Instruction(
            operator, operands, (*options,), self.guard, is_small or operator in VIEWS
        )
        if not is_own and new in self.numbers:
            return self.numbers[new]
        number = len(self.instructions)
        self.instructions.append(new)
        if not is_own:
            self.numbers[new] = number
        if is_small:
            self.small.add(number)
        return number

    def only_number(self, node: Node, index: int) -> int:
        found = self.op.constant(node.inputs[index])
        if found is None or found.size != 1:
            raise UnsupportedError(f"{node.op_type} of several axes, or of one that varies")
        return int(found.item())

    def Identity(self, node: Node, x: int) -> int:
        return x

    def Constant(self, node: Node) -> int:
        (value,) = (each.value for each in node.attributes.values())
        if "value" in node.attributes:
            _kind(value.dtype)
        return self.constant(value.numpy() if "value" in node.attributes else value)

    def ConstantOfShape(self, node: Node, shape: int) -> int:
        given = attribute(node, "value", ir.tensor(np.float32(0)))
        _kind(given.dtype)
        return self.emit("Expand", self.constant(given.numpy().item()), shape)

    def Cast(self, node: Node, x: int, like: int = ABSENT) -> int:
        source, to = _type_read(node), attribute(node, "to") or _type_read(node, -1)
        return (
            x
            if source == to is not None
            else self.emit("Cast", x, options=[_kind(to), to == INT32])
        )

    CastLike = Cast

    def Size(self, node: Node, x: int) -> int:
        return self.emit("ReduceProd", self.emit("Shape", x, options=[0, AXES]), options=[0, 0, 1])

    def Transpose(self, node: Node, x: int) -> int:
        order = attribute(node, "perm")
        return self.emit("Transpose", x, self.constant(order) if order else ABSENT)

    def Split(self, node: Node, x: int, sizes: int = ABSENT) -> list[int]:
        axis, count = attribute(node, "axis", 0), len(node.outputs)
        return [self.emit("Split", x, sizes, options=[axis, n, count]) for n in range(count)]

    def Concat(self, node: Node, *pieces: int) -> int:
        options = [attribute(node, "axis")]
        joined = [self.emit("Concat", *own, options=options) for own in chunks(pieces, MOST_INPUTS)]
        return self.Concat(node, *joined) if joined[1:] else joined[0]

    def Max(self, node: Node, *terms: int) -> int:
        return reduce(lambda x, y: self.emit(node.op_type, x, y), terms)

    Min = Max

    def Relu(self, node: Node, x: int) -> int:
        return self.emit("Max", x, self.constant(0))

    def Clip(self, node: Node, x: int, low: int = ABSENT, high: int = ABSENT) -> int:
        x = x if low == ABSENT else self.emit("Max", x, low)
        return x if high == ABSENT else self.emit("Min", x, high)

    def ReduceMax(self, node: Node, x: int, axes: int = ABSENT) -> int:
        name, keeps = node.op_type, attribute(node, "keepdims", 1)
        if name == "ReduceProd" and _type_read(node) not in (INT32, INT64):
            raise UnsupportedError("ReduceProd of floats")
        if axes != ABSENT:
            return self.emit(name, x, options=[self.only_number(node, 1), keeps])
        left, is_exact = x, name != "ReduceSum" or _type_read(node) != FLOAT
        for count in PARTIAL_RESULTS if is_exact and x not in self.small else ():
            left = self.emit(name, left, options=[0, 0, count])
        number = self.emit(name, left, x, options=[0, keeps, 1])
        self.small.add(number)
        return number

    ReduceMin = ReduceSum = ReduceProd = ReduceMax

    def CumSum(self, node: Node, x: int, axis: int) -> int:
        return self.emit("CumSum", x, options=[self.only_number(node, 1)])

    def ScatterND(self, node: Node, x: int, indices: int, updates: int) -> int:
        gather = "GatherND" if node.op_type == "ScatterND" else "GatherElements"
        positions = self.emit(gather, x, indices, options=[attribute(node, "axis", 0), True])
        shape = self.emit("Shape", x, options=[0, AXES])
        unclaimed = self.emit("Expand", self.constant(-1), shape, is_own=True)
        return self.emit("Pick", x, updates, self.emit("Claim", unclaimed, positions, updates))

    ScatterElements = ScatterND

    def NonZero(self, node: Node | None, x: int) -> int:
        return self.emit("NonZero", x, self.emit("CountNonZero", x))

    def Compress(self, node: Node, x: int, condition: int) -> int:
        flat, axis = self.constant([-1]), attribute(node, "axis")
        x = self.emit("Reshape", x, flat) if axis is None else x
        indices = self.emit("Squeeze", self.NonZero(None, condition), self.constant([0]))
        return self.emit("Gather", x, indices, options=[axis or 0])

    def TopK(self, node: Node, x: int, k: int) -> list[int]:
        axis = attribute(node, "axis", -1)
        indices = self.emit("TopK", x, k, options=[axis, attribute(node, "largest", 1)])
        return [self.emit("GatherElements", x, indices, options=[axis]), indices]

    def NonMaxSuppression(self, node: Node, *given: int) -> int:
        kept = self.emit("Suppress", *given, options=[attribute(node, "center_point_box", 0)])
        return self.emit("ListKept", kept)

    def RoiAlign(self, node: Node, *given: int) -> int:
        defaults = {"output_height": 1, "output_width": 1, "sampling_ratio": 0}
        options = [attribute(node, *each) for each in defaults.items()]
        is_shifted = attribute(node, "coordinate_transformation_mode", "half_pixel") == "half_pixel"
        scale = self.constant(attribute(node, "spatial_scale", 1.0))
        return self.emit("RoiAlign", *given, scale, options=[*options, is_shifted])

    def If(self, node: Node, condition: int) -> list[int]:
        outer, results = self.guard, []
        for branch, is_taken in (("then_branch", True), ("else_branch", False)):
            self.guard = self.emit("When", condition, options=[is_taken])
            results.append(self.walk(attribute(node, branch)))
            self.guard = outer
        return [self.emit("Choose", condition, *pair) for pair in zip(*results, strict=True)]


def _type_read(node: Node, index: int = 0) -> Any:
    """The element type of one of a node's inputs, or None if it is not known."""
    return getattr(node.inputs[index], "dtype", None)


def _kind(element_type: Any) -> int:
    if element_type not in KINDS:
        name = ir.DataType(element_type or 0).name.lower()
        raise UnsupportedError(f"values of the type {name}")
    return KINDS[element_type]


def _in_levels(instructions: list[Instruction], outputs: list[int]) -> list[list[Instruction]]:
    """Those that the outputs need, each as early as it can run, with their new numbers."""
    needed, depths = {*outputs}, dict[int, int]()
    for number, each in reversed(list(enumerate(instructions))):
        if number in needed:
            needed.update((*each.operands, each.guard))
    for number in sorted(n for n in needed - {*outputs} if n >= 0):
        each = instructions[number]
        depths[number] = 1 + max(depths.get(n, -1) for n in (*each.operands, each.guard))
    depths |= dict.fromkeys(outputs, last := 1 + max(depths.values(), default=-1))
    renamed = {old: new for new, old in enumerate(sorted(depths, key=depths.__getitem__))}
    levels: list[list[Instruction]] = [[] for _ in range(last + 1)]
    for number in renamed:
        each = instructions[number]
        *operands, guard = (renamed.get(n, n) for n in (*each.operands, each.guard))
        levels[depths[number]].append(each._replace(operands=(*operands,), guard=guard))
    return levels
