"""Watching a program run: which modules it calls, how often, for how long and with what."""

import inspect
import json
import random
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any

import torch

from trtforge.core.tensors import Shape
from trtforge.ingest.calls.program import UserProgram, finish_gpu_work
from trtforge.serve.calls import trees
from trtforge.serve.calls.modules import (
    StandIn,
    State,
    find_modules,
    settings_checksums,
    twin,
    weight_checksums,
    weight_marks,
)
from trtforge.serve.calls.replacement import has_work, wants_gradients

MOST_KEPT = 48  # Calls of one structure, beside the first at each new size.
MOST_FORMS = 4  # Structures of one method's arguments, or fixed sizes of one structure.
MOST_SIZES = 32
Name = tuple[str, str]
"""A module's path, and one of its methods."""
Sizes = tuple[Any, ...]
"""For each leaf of a call: a tensor's shape, or a number's value."""


@dataclass
class Kept:
    """One call whose arguments are on disk."""

    file: Path
    sizes: Sizes
    item: int
    """The last item of the batch that made the call."""
    order: int

    @property
    def shapes(self) -> tuple[Shape, ...]:
        """Those of its leaves. A number's is empty."""
        return tuple(each if isinstance(each, tuple) else () for each in self.sizes)

    def leaves(self) -> list[Any]:
        """Return the call's tensors, on the CPU, and its numbers."""
        return torch.load(self.file, weights_only=True)


@dataclass
class Form:
    """The calls of one method whose arguments have one structure."""

    structure: Any
    paths: list[str]
    sizes: Counter[Sizes] = field(default_factory=Counter)
    result: Any = None
    """The structure of the first call's result, which has the types of its tensors."""
    on_host: list[int] = field(default_factory=list)
    """Which of those tensors were on the CPU, though the module worked on a GPU."""
    sampled: list[Kept] = field(default_factory=list)
    firsts: list[Kept] = field(default_factory=list)
    _random: random.Random = field(default_factory=lambda: random.Random(0))

    @property
    def kept(self) -> list[Kept]:
        """The calls on disk, in the order in which they came."""
        return sorted([*self.firsts, *self.sampled], key=lambda each: each.order)

    def add(self, leaves: Sequence[Any], file: Path, item: int) -> None:
        """Count a call. Keep it if its size is new, or else as one of a uniform sample."""
        sizes = tuple(tuple(x.shape) if isinstance(x, torch.Tensor) else x for x in leaves)
        kept = Kept(file, sizes, item, seen := self.sizes.total())
        if sizes not in self.sizes and (len(self.firsts) < MOST_SIZES or self._is_extreme(sizes)):
            self.firsts.append(kept)
        elif len(self.sampled) < MOST_KEPT:
            self.sampled.append(kept)
        elif (place := self._random.randrange(seen)) < MOST_KEPT:
            self.sampled[place].file.unlink()
            self.sampled[place] = kept
        else:
            leaves = ()
        self.sizes[sizes] += 1
        if leaves:
            torch.save([_stored(leaf) for leaf in leaves], file)

    def _is_extreme(self, sizes: Sizes) -> bool:
        known = zip(*(_lengths(each.sizes) for each in self.firsts), strict=True)
        return any(not min(k) <= n <= max(k) for n, k in zip(_lengths(sizes), known, strict=True))


def _lengths(sizes: Sizes) -> list[int]:
    return [length for shape in sizes if isinstance(shape, tuple) for length in shape]


def _stored(leaf: Any) -> Any:
    is_tensor = isinstance(leaf, torch.Tensor)
    return leaf.detach().cpu().clone(memory_format=torch.contiguous_format) if is_tensor else leaf


@dataclass
class Observed:
    """What was seen of one method of one module."""

    module: Any
    calls: int = 0
    seconds: float = 0
    forms: dict[str, Form] = field(default_factory=dict)
    snapshot: Any = None
    """A copy of the module as its first call found it."""
    settings: list[dict[str, str]] = field(default_factory=list)
    state: State | None = None
    reached: set[str] = field(default_factory=set)
    """The paths of the modules whose methods it called."""

    def has_changed(self, module: Any) -> bool:
        """Whether the module holds other values than after its first call.

        One that stores the same values anew in every call, as weight norm does, keeps no state.
        """
        if self.state is None or not self.state.has_changed():
            return False
        self.state = State(module)
        return settings_checksums(module) != self.settings[-1]


class Recording:
    """One run of a program over all its items, which records the outermost calls of modules.

    An `opened` method is looked through, to the modules that it calls. One that proves unfit for a
    graph is added to them, with the reason.
    """

    def __init__(self, opened: dict[Name, str], scratch: Path) -> None:
        self.opened, self.observed = opened, dict[Name, Observed]()
        self.seconds = 0.0
        """The time of the whole call."""
        self.is_complete = True
        """False if a method was opened after some of its calls had hidden others."""
        self.changes_weights = False
        self._files = (scratch / f"{number}.pt" for number in count())
        self._inside: Observed | None = None
        self._accounted, self._overhead, self._item = 0.0, 0.0, 0

    def run(self, program: UserProgram, batch_sizes: Sequence[int]) -> None:
        """Run the program at each batch size, each time from the model's first state."""
        if torch.cuda.is_initialized():  # A first call on a GPU mostly loads kernels.
            program.call(program.fresh_model(), next(program.batches(batch_sizes[0]))[1])
        for size in batch_sizes:
            marks = weight_marks(model := program.fresh_model())
            for path, module in find_modules(model).items():
                for method in _methods(module.__class__) - vars(module).keys():
                    _Recorder(module, method, path, self)
            for each in self.observed.values():
                each.state = None
            for first, items in program.batches(size):
                self._item = first + len(items) - 1
                program.seed(first)
                started = self._clock()
                program.call(model, items)
                self.seconds += self._clock() - started
            if weight_marks(model) != marks:
                self.changes_weights |= weight_checksums(model) != program.weights

    def call(self, recorder: "_Recorder", args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Make one call of a method, and note it unless it is part of a recorded one."""
        name, original = (recorder.path, recorder.method), recorder.__wrapped__
        if self._inside:
            self._inside.reached.add(recorder.path)
            return original(*args, **kwargs)
        paused, form = self._pause(), None
        seen = self.observed.setdefault(name, Observed(recorder.module))
        if name not in self.opened:
            entered = self._enter(seen, recorder, trees.binder(original)(args, kwargs))
            if isinstance(entered, str):
                self._open(name, entered)
            else:
                form = entered
        self._resume(paused)
        started, accounted = self._clock(), self._accounted
        self._inside = seen if form else None
        try:
            result = original(*args, **kwargs)
        finally:
            self._inside = None
        own = self._clock() - started - (self._accounted - accounted)
        if form or name in self.opened:
            seen.calls, seen.seconds = seen.calls + 1, seen.seconds + own
            self._accounted += own
        if form:
            paused = self._pause()
            self._leave(name, seen, recorder.module, form, result)
            self._resume(paused)
        return result

    def _enter(
        self, seen: Observed, recorder: "_Recorder", arguments: trees.Arguments
    ) -> Form | str | None:
        """The form that the call is recorded under, or why the method is unfit."""
        try:
            flat = trees.flatten(arguments, numbers=True)
        except trees.OpaqueError as error:
            return f"It takes what no engine can: {error}."
        if not has_work(flat):
            return None
        if wants_gradients(flat):
            return "The call takes gradients through it."
        if seen.has_changed(recorder.module):
            return "Its attributes change between calls."
        if seen.snapshot is None:
            seen.snapshot = twin(recorder.module)
            seen.settings.append(settings_checksums(recorder.module))
        form = seen.forms.setdefault(json.dumps(flat.structure), Form(flat.structure, flat.paths))
        if len(seen.forms) > MOST_FORMS:
            return f"Its arguments take more than {MOST_FORMS} forms."
        form.add(flat.leaves, next(self._files), self._item)
        return form

    def _leave(self, name: Name, seen: Observed, module: Any, form: Form, result: Any) -> None:
        if seen.state is None:  # A first call may fill a cache, which the export is checked for.
            seen.state = State(module)
            seen.settings += [settings_checksums(module)] if seen.calls == 1 else []
        elif seen.has_changed(module):
            self._open(name, "It keeps state between calls.")
        try:
            if form.result is None:
                form.result = (flat := trees.flatten(result)).structure
                if any(each.is_cuda for each in module.parameters()):
                    form.on_host = [n for n, leaf in enumerate(flat.leaves) if not leaf.is_cuda]
        except trees.OpaqueError as error:
            self._open(name, f"It returns what no engine can: {error}.")

    def _open(self, name: Name, reason: str) -> None:
        self.opened.setdefault(name, reason)
        self.is_complete &= not self.observed[name].reached

    def _pause(self) -> float:
        finish_gpu_work()
        return time.perf_counter()

    def _resume(self, paused: float) -> None:
        self._overhead += time.perf_counter() - paused

    def _clock(self) -> float:
        """Seconds, without those that recording took."""
        return self._pause() - self._overhead

    def candidates(self) -> Iterator[tuple[Name, Observed]]:
        """Yield the methods whose calls were recorded."""
        return ((n, e) for n, e in self.observed.items() if e.calls and n not in self.opened)


class _Recorder(StandIn):
    def __init__(self, module: Any, method: str, path: str, recording: Recording) -> None:
        super().__init__(module, method)
        self.path, self._recording = path, recording

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._recording.call(self, args, kwargs)


@cache
def _methods(kind: type) -> frozenset[str]:
    """`forward`, and the public methods that a class adds to PyTorch's own."""
    names = (name for name in dir(kind) if name[0] != "_" and not hasattr(torch.nn.Module, name))
    own = (name for name in names if inspect.isfunction(inspect.getattr_static(kind, name, None)))
    return frozenset(["forward"] if kind.__module__.startswith("torch.nn") else ["forward", *own])
