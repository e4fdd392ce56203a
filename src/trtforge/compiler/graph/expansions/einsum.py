"""Einsum equations that ONNX Runtime takes and TensorRT does not."""

from string import ascii_lowercase

from trtforge.compiler.graph.editor import Editor
from trtforge.compiler.graph.expansions.registry import expands
from trtforge.compiler.graph.values import Value


def explicit_equation(equation: str) -> tuple[list[str], str]:
    """Return the term of each operand of an equation, and that of its result."""
    left, arrow, result = equation.replace(" ", "").partition("->")
    if not arrow:
        once = sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1)
        result = ("..." if "..." in left else "") + "".join(once)
    return left.split(","), result


@expands("Einsum")
def in_lower_case(op: Editor, *operands: Value) -> Value:
    """Give each capital letter of an equation a small one that it does not use."""
    terms, result = explicit_equation(op.attribute("equation"))
    equation = f"{','.join(terms)}->{result}"
    capitals = sorted({letter for letter in equation if letter.isupper()})
    unused = [letter for letter in ascii_lowercase if letter not in equation]
    if not capitals or len(capitals) > len(unused):
        return None
    letters = str.maketrans(dict(zip(capitals, unused, strict=False)))
    return op.Einsum(*operands, equation=equation.translate(letters))
