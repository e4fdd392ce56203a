"""Finding the PyTorch modules in any object, and copying it without copying their weights."""

import copy
import hashlib
import logging
import re
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from enum import Enum
from itertools import chain
from operator import is_
from typing import Any

import numpy as np
import torch
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from trtforge.core.errors import explained
from trtforge.core.stored import digest

DEEPEST = 4  # Steps through other objects, from the model or from a module.
LONGEST = 10_000  # A longer container is data, such as a vocabulary.
HASHING_THREADS = 8
PLAIN = (bool, int, float, str, type(None))
CODE = (
    type,
    types.ModuleType,
    types.FunctionType,
    types.MethodType,
    types.BuiltinFunctionType,
    logging.Logger,
)
PROVENANCE = re.compile(r"(name|_or_path|_dir|_file|version|hash|initialized)$")
FORWARD_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
# What PyTorch keeps in every module, and no forward pass reads.
BOOKKEEPING = {*vars(torch.nn.Module())} - {*FORWARD_HOOKS, "_parameters", "_buffers", "training"}


class StandIn:
    """The base of what is put in place of a module's method. A copy of the module loses it."""

    def __init__(self, module: Any, method: str) -> None:
        self.module, self.method = module, method
        self.__wrapped__ = getattr(module, method)
        vars(module)[method] = self

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self.__wrapped__, memo)

    def __getattr__(self, name: str) -> Any:
        """Libraries look at a method's name and code to see which arguments it takes."""
        return getattr(object.__getattribute__(self, "__wrapped__"), name)


class SharedParameter(torch.nn.Parameter):
    """A parameter on another's memory. Unlike PyTorch's, it counts writes through `.data` too."""

    @property
    def data(self) -> Any:
        """The values, as a tensor that shares this one's count of writes."""
        return self.detach()

    @data.setter
    def data(self, values: Any) -> None:
        torch.Tensor.data.__set__(self, values)


def _inside(value: Any) -> Iterable[tuple[object, Any]]:
    if isinstance(value, torch.nn.Module):
        own = [(key, each) for key, each in vars(value).items() if key not in BOOKKEEPING]
        return [*value._modules.items(), *own]
    if isinstance(value, dict | list | tuple | deque):
        entries = value.items() if isinstance(value, dict) else enumerate(value)
        return entries if len(value) <= LONGEST else ()
    is_opaque = isinstance(value, (*CODE, StandIn, torch.Tensor))
    return () if is_opaque else getattr(value, "__dict__", {}).items()


def _walk(model: Any) -> Iterator[tuple[str, Any]]:
    """Every object that the model holds, once, under its shortest path."""
    seen, pending = {id(model)}, deque([("", model, 0)])
    while pending:
        path, value, depth = pending.popleft()
        yield path, value
        depth = 0 if isinstance(value, torch.nn.Module) else depth
        for key, each in _inside(value) if depth < DEEPEST else ():
            if not isinstance(each, PLAIN) and id(each) not in seen:
                seen.add(id(each))
                pending.append((f"{path}.{key}" if path else str(key), each, depth + 1))


def find_modules(model: Any) -> dict[str, Any]:
    """Return every module in a model by its path. The model itself has the empty path."""
    return {path: value for path, value in _walk(model) if isinstance(value, torch.nn.Module)}


@torch.inference_mode(False)  # A tensor that is made in that mode counts no writes.
def twin(model: Any, convert: Callable[[Any], Any] | None = None) -> Any:
    """Return a copy with state of its own, which shares the memory of the model's parameters.

    With `convert`, each tensor of the copy is what that makes of the model's.
    """
    memo: dict[int, Any] = {}
    for tensor in (value for _, value in _walk(model) if isinstance(value, torch.Tensor)):
        if not isinstance(tensor, torch.nn.Parameter):
            memo[id(tensor)] = (convert(tensor) if convert else tensor.detach()).clone()
        elif convert:
            memo[id(tensor)] = torch.nn.Parameter(convert(tensor), False)
        elif type(tensor) in (torch.nn.Parameter, SharedParameter):
            memo[id(tensor)] = SharedParameter(tensor.detach(), False)
            vars(memo[id(tensor)]).update(vars(tensor))
        else:
            memo[id(tensor)] = tensor
    way_out = "`copy.deepcopy` must accept it. Keep locks and open files outside the model."
    with explained("cannot copy the model.", way_out):
        copied = copy.deepcopy(model, memo)
    for module in find_modules(copied).values():
        for name, value in list(vars(module).items()):
            if _is_own_method(module, name, value):  # It is what a stand-in left in the copy.
                del vars(module)[name]
    return copied


def _is_own_method(holder: Any, name: str, value: Any) -> bool:
    is_bound = isinstance(value, types.MethodType) and value.__self__ is holder
    return is_bound and value.__func__ is getattr(type(holder), name, None)


def for_inference(model: Any) -> Any:
    """Return a twin whose modules are all in evaluation mode."""
    for module in find_modules(copied := twin(model)).values():
        if module.training:
            module.eval()
    return copied


class State:
    """All that a module holds at one moment, kept so that any change to it shows quickly."""

    def __init__(self, module: Any) -> None:
        found = [value for _, value in _walk(module)]
        self._tensors = [t for t in found if isinstance(t, torch.Tensor) and not t.is_inference()]
        self._arrays = [a for a in found if isinstance(a, np.ndarray) and a.size <= LONGEST]
        holders = (each for each in found if not isinstance(each, (*CODE, StandIn, torch.Tensor)))
        self._views = [
            view for view in map(self._view, holders) if view is not None and len(view) <= LONGEST
        ]
        self._values, self._marks = self._now()

    def has_changed(self) -> bool:
        """Whether an attribute has another value, or a tensor has been written to."""
        values, marks = self._now()
        if marks != self._marks or len(values) != len(self._values):
            return True
        return not all(map(is_, values, self._values)) and any(
            new is not old and not (type(new) is type(old) and _is_plain(new) and new == old)
            for new, old in zip(values, self._values, strict=True)
        )

    def _now(self) -> tuple[list[Any], list[object]]:
        marks: list[object] = [(tensor._version, tensor.data_ptr()) for tensor in self._tensors]
        marks += [array.tobytes() for array in self._arrays]  # NumPy counts no writes.
        return list(chain.from_iterable(self._views)), marks

    @staticmethod
    def _view(holder: Any) -> Any:
        if isinstance(holder, torch.nn.Module):
            return _Attributes(holder)
        if isinstance(holder, list | deque | set):
            return holder
        entries = holder if isinstance(holder, dict) else getattr(holder, "__dict__", None)
        return None if entries is None else entries.values()


class _Attributes:
    """A live view of a module's attributes and of its children."""

    def __init__(self, module: Any) -> None:
        self._parts = vars(module).values(), module._modules.values()

    def __iter__(self) -> Iterator[Any]:
        return chain(*self._parts)

    def __len__(self) -> int:
        return sum(map(len, self._parts))


def _is_plain(value: Any) -> bool:
    return isinstance(value, PLAIN) or (
        isinstance(value, tuple | list) and all(isinstance(each, PLAIN) for each in value)
    )


def _checksum(tensor: Any) -> str:
    data = tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
    return f"{tensor.dtype} {list(tensor.shape)} {hashlib.sha256(data).hexdigest()}"


def weight_checksums(model: Any) -> dict[str, str]:
    """Return a checksum of each module's own parameters, by its path."""
    weights = {
        path: own
        for path, module in find_modules(model).items()
        if (own := dict(module.named_parameters(recurse=False)))
    }

    def checksum(own: dict[str, Any]) -> str:
        return digest({name: _checksum(tensor) for name, tensor in own.items()})[:16]

    if torch.cuda.is_initialized():  # The threads do not follow the caller's stream.
        torch.cuda.current_stream().synchronize()
    with ThreadPoolExecutor(HASHING_THREADS) as pool:
        return dict(zip(weights, pool.map(checksum, weights.values()), strict=True))


def weight_marks(model: Any) -> list[tuple[int, int]]:
    """Return each parameter's address and its count of writes, which show a change quickly."""
    return [
        (each.data_ptr(), 0 if each.is_inference() else each._version)
        for module in find_modules(model).values()
        for each in module.parameters(recurse=False)
    ]


def settings_checksums(module: Any) -> dict[str, str]:
    """Return checksums of what else a graph has built in: code, buffers and attributes."""
    found, derived = {}, _derived_weights(module)
    for path, value in _walk(module):
        if id(value) in derived:
            continue
        if isinstance(value, (*CODE, StandIn, torch.nn.Parameter)) or "_hooks" in path:
            continue
        if isinstance(value, torch.Tensor):
            content: Any = _checksum(value)
        elif isinstance(value, np.ndarray) and value.dtype != object:
            content = str(value.dtype), value.shape, hashlib.sha256(value.tobytes()).hexdigest()
        elif isinstance(value, torch.nn.Module):
            hooks = [len(getattr(value, name)) for name in FORWARD_HOOKS if path]
            content = type(value).__name__, hooks, _settings(value, PLAIN)
        else:  # The texts in a config mostly say where it came from.
            content = _settings(value, (bool, int, float))
        if content:
            found[path] = digest(content)[:8]
    return found


def _derived_weights(module: Any) -> set[int]:
    """Those that a hook works out before each call, so that their values until then are stale."""
    return {
        id(getattr(each, hook.name))
        for each in find_modules(module).values()
        for hook in each._forward_pre_hooks.values()
        if isinstance(hook, WeightNorm | SpectralNorm)
    }


def _settings(holder: Any, kinds: tuple[type, ...]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, entry in ((str(key), each) for key, each in _inside(holder)):
        each = entry.__wrapped__ if isinstance(entry, StandIn) else entry
        if isinstance(each, Enum):
            found[key] = each.name
        elif isinstance(each, kinds) and not PROVENANCE.search(key):
            found[key] = each
        elif callable(each) and not _is_own_method(holder, key, each):
            # Such as a method that was patched, or an object that computes attention.
            found[key] = _code_name(each)
    return found


def _code_name(code: Any) -> str:
    """A wrapper may take the name of what it wraps, but its compiled code keeps its own."""
    if isinstance(code, types.FunctionType | types.MethodType) and hasattr(code, "__code__"):
        return code.__code__.co_name
    return (
        code.__name__ if isinstance(code, type | types.BuiltinFunctionType) else type(code).__name__
    )
