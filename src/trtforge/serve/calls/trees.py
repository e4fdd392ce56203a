"""Arguments and results, taken apart into their tensors and a structure that JSON can hold."""

import functools
import inspect
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

DEEPEST = 8
Arguments = dict[int | str, Any]
"""A call's arguments by name, or by position where they have no name."""


class OpaqueError(Exception):
    """A value is of a kind that no graph can take or give."""


@dataclass
class Flat:
    """A value's structure, and its leaves in order, each with the path that leads to it."""

    structure: Any = None
    leaves: list[Any] = field(default_factory=list)
    paths: list[str] = field(default_factory=list)


def type_name(tensor: Any) -> str:
    """Return a tensor's element type, such as `float32`."""
    return str(tensor.dtype).removeprefix("torch.")


def binder(function: Callable[..., Any]) -> Callable[[tuple[Any, ...], dict[str, Any]], Arguments]:
    """Return what gives a call one form, whether an argument came by position or by name."""
    names: list[str] = []
    with suppress(TypeError, ValueError):
        parameters = inspect.signature(function).parameters.values()
        if not any(each.kind in (each.POSITIONAL_ONLY, each.VAR_POSITIONAL) for each in parameters):
            names = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]

    def bind(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        if len(args) > len(names):
            return {**dict(enumerate(args)), **dict(sorted(kwargs.items()))}
        return dict(sorted([*zip(names, args, strict=False), *kwargs.items()], key=lambda p: p[0]))

    return bind


def call_with(function: Callable[..., Any], arguments: Arguments) -> Any:
    """Call a function with arguments that `binder` has put in its form."""
    args = [value for key, value in arguments.items() if isinstance(key, int)]
    return function(*args, **{k: value for k, value in arguments.items() if isinstance(k, str)})


def flatten(value: Any, numbers: bool = False) -> Flat:
    """Take a value apart. With `numbers`, these are leaves too, and not part of the structure."""
    flat = Flat()

    def visit(value: Any, path: tuple[object, ...]) -> Any:
        value = value.item() if isinstance(value, np.generic) else value
        kind = type(value)
        if isinstance(value, torch.Tensor) and not _is_plain_tensor(value):
            raise OpaqueError(f'"{".".join(map(str, path))}" is complex, sparse or nested')
        if isinstance(value, torch.Tensor) or (numbers and kind in (int, float)):
            flat.leaves.append(value)
            flat.paths.append(".".join(map(str, path)))
            is_number = kind in (int, float)
            return [kind.__name__] if is_number else ["tensor", type_name(value), value.dim()]
        if value is None or kind in (bool, int, float, str):
            return ["value", value]
        if kind is torch.dtype:
            return ["dtype", str(value).removeprefix("torch.")]
        if len(path) > DEEPEST or not _can_be_rebuilt(value):
            where = f'"{".".join(map(str, path))}" is ' if path else "it is "
            raise OpaqueError(f"{where}of the type {kind.__name__}")
        name = f"{kind.__module__}:{kind.__qualname__}"
        if isinstance(value, tuple | list):
            return ["sequence", name, [visit(each, (*path, n)) for n, each in enumerate(value)]]
        entries = dict(value.items()) if isinstance(value, dict) else {}
        items = [[key, visit(each, (*path, key))] for key, each in entries.items()]
        # The outputs of many libraries hold each field twice: as an entry and as an attribute.
        attributes = [
            [key, None if key in entries and entries[key] is each else visit(each, (*path, key))]
            for key, each in sorted(getattr(value, "__dict__", {}).items())
        ]
        return ["object", name, items, attributes]

    flat.structure = visit(value, ())
    return flat


def rebuild(structure: Any, leaves: Iterator[Any]) -> Any:
    """Put a value together again, with other leaves."""
    form, *details = structure
    if form in ("tensor", "int", "float"):
        return next(leaves)
    if form == "value":
        return details[0]
    if form == "dtype":
        return getattr(torch, details[0])
    kind = _class_named(details[0])
    if not _is_container(kind):  # A bundle does not get to choose what is run.
        raise OpaqueError(f"{details[0]} is no class that holds values")
    if form == "sequence" and issubclass(kind, tuple | list):
        items = [rebuild(each, leaves) for each in details[1]]
        return kind(*items) if hasattr(kind, "_fields") else kind(items)
    value = kind.__new__(kind)
    entries = {key: rebuild(each, leaves) for key, each in details[1]}
    for key, entry in entries.items():
        base: Any = OrderedDict if isinstance(value, OrderedDict) else dict
        base.__setitem__(value, key, entry)
    for key, each in details[2]:
        vars(value)[key] = entries[key] if each is None else rebuild(each, leaves)
    return value


def _is_plain_tensor(tensor: Any) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_complex() or tensor.is_nested)


def _can_be_rebuilt(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return not getattr(value, "__dict__", None)
    if isinstance(value, dict):
        return all(type(key) in (str, int) for key in value)
    return _is_container(type(value)) and hasattr(value, "__dict__") and not callable(value)


def _is_container(kind: Any) -> bool:
    return isinstance(kind, type) and (
        issubclass(kind, tuple | list | dict) or kind.__new__ is object.__new__
    )


@functools.cache
def _class_named(name: str) -> Any:
    """Nothing is imported: the model that takes or gives such a value has loaded its class."""
    module, qualified = name.split(":")
    with suppress(KeyError, AttributeError):
        return functools.reduce(getattr, qualified.split("."), sys.modules[module])
    pending: list[type] = [object]
    while pending:
        kind = pending.pop()
        if (kind.__module__, kind.__qualname__) == (module, qualified):
            return kind
        pending += type.__subclasses__(kind)
    raise OpaqueError(f"the class {name} is not loaded")
