"""The search for a way around a fault of TensorRT's own.

It finds a few layers whose engine differs from their emulation, and tries equivalent forms of those
layers alone. The forms that cure them are built into the whole graph, and the first of those that
is right is validated.
"""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Generic, TypeVar

from onnx import ModelProto

from trtforge.core.batching import chunks
from trtforge.evaluate.search.bisect import Cutter, Measure, Piece
from trtforge.evaluate.search.forms import Form, forms_of
from trtforge.evaluate.search.pace import Say, silent

T = TypeVar("T")
FEW_LAYERS = 14  # Trying every form of so many is quicker than bisecting them further.
MOST_CURES = 3


class OutOfTimeError(Exception):
    """The search has used up its seconds."""


@dataclass
class Workaround(Generic[T]):
    """How far the search got."""

    model: ModelProto
    forms: list[Form] = field(default_factory=list)
    positions: list[list[str]] = field(default_factory=list)
    """The layers of each fault that was found."""
    passed: T | None = None
    """What validating the changed model gave, if it passed."""
    obstacle: str = ""

    @property
    def note(self) -> str:
        """What was wrong and what was done about it, for the report."""
        spans = (
            " to ".join(dict.fromkeys(f'"{p[end]}"' for end in (0, -1))) for p in self.positions
        )
        where = f"TensorRT miscomputes the layers {', and '.join(spans)}" if self.positions else ""
        if self.passed is not None:
            return f"{where}. In this engine {', and '.join(map(str, self.forms))}."
        return f"{where and where + '. '}No workaround was found: {self.obstacle}."


@dataclass
class WorkaroundSearch(Generic[T]):
    """Says how pieces and whole models are tried, so that the search itself needs no GPU."""

    cutters: Callable[[ModelProto], Sequence[Cutter]]
    """One for each engine of a lowered graph, with the inputs that it is wrong on."""
    measure: Measure
    validate: Callable[[ModelProto], T | None]
    """A result if the engine of a lowered graph passes, and otherwise None."""
    tolerance: float
    width: int = 1
    deadline: float = math.inf
    say: Say = silent

    def run(self, model: ModelProto) -> Workaround[T]:
        """Cure one fault after another, since each may hide the next."""
        found = Workaround[T](model)
        try:
            while found.passed is None and not found.obstacle:
                self._cure_a_fault(found)
        except OutOfTimeError:
            found.obstacle = "validate.workaround_seconds ran out"
        return found

    def _cure_a_fault(self, found: Workaround[T]) -> None:
        arguments = self._measure, self.tolerance, self.width, self.say, FEW_LAYERS
        for cutter in self.cutters(found.model):
            if piece := cutter.smallest_wrong_piece(*arguments):
                break
        else:
            more = "other " * bool(found.positions)
            found.obstacle = f"no {more}piece of the graph is wrong when it is built alone"
            return
        found.positions.append(piece.layers)
        layers = [node for node in cutter.layers if node.name in piece.layers]
        if not (cures := self._cures(piece, forms_of(layers))[:MOST_CURES]):
            found.obstacle = "no equivalent form of those layers is right"
            return
        # A fault in one block of a network is usually in the others too.
        forms = dict.fromkeys([*cures, *(form.everywhere(cutter.layers) for form in cures)])
        whole = self._cures(cutter.whole(), forms)
        form = next(iter(whole), cures[0])
        found.forms.append(form)
        found.model = form.apply(found.model) or found.model
        if whole:
            self._check_the_time()
            self.say(f"Validating the model, where {form}.")
            found.passed = self.validate(found.model)

    def _cures(self, piece: Piece, forms: Iterable[Form]) -> list[Form]:
        """The forms in which a piece is right, from the first wave that has any."""
        changed = ((form, new) for form in forms if (new := form.apply(piece.model)))
        for wave in chunks(changed, self.width):
            self.say(f"Building {len(wave)} forms of {len(piece.layers)} layers.")
            errors = self._measure([replace(piece, model=model) for _, model in wave])
            cures = [
                form
                for (form, _), error in zip(wave, errors, strict=True)
                if error is not None and error <= self.tolerance
            ]
            if cures:
                return cures
        return []

    def _measure(self, pieces: Sequence[Piece]) -> Sequence[float | None]:
        self._check_the_time()
        return self.measure(pieces)

    def _check_the_time(self) -> None:
        if time.monotonic() > self.deadline:
            raise OutOfTimeError
