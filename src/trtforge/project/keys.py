"""Each stage's cache key: its settings, and the code, libraries and files that it reads."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from trtforge.core.errors import TrtforgeError
from trtforge.core.records.hardware import Machine
from trtforge.core.stored import digest, sha256
from trtforge.project.cell import Cell
from trtforge.project.checksums import Checksums
from trtforge.project.context import Context
from trtforge.project.declared import Pipeline
from trtforge.project.declared.calls import key_of
from trtforge.project.extras import check_installed
from trtforge.project.generations import Generations
from trtforge.project.imports import LIBRARY, own_imported_files
from trtforge.project.libraries import BYSTANDERS, imported_libraries, versions_with_delegates
from trtforge.project.params.schema import Params
from trtforge.project.stage import BATCH, MODEL, PRECISION, Key, Stage
from trtforge.runtime.drivers import DRIVERS

Keys = dict[str, dict[str, Any]]
"""Cache keys, by the path of each key's file."""


def cells(params: Params, axes: Sequence[str]) -> Iterator[Cell]:
    """Yield a cell for every combination of values along these axes."""
    values: dict[str, Any] = {
        MODEL: params.models,
        PRECISION: params.precisions,
        BATCH: params.batch_sizes,
    }
    for combination in product(*(values[axis] for axis in axes)):
        yield Cell(**dict(zip(axes, combination, strict=True)))


def all_keys(pipeline: Pipeline, params: Params, machine: Machine, starts_run: bool = True) -> Keys:
    """Return the key of every stage, for this machine and the files as they are now.

    A stage whose function cannot be traced gets a new key whenever this `starts_run`.
    """
    check_installed(params)
    checksums, keys = Checksums("inputs"), Keys()
    generations = Generations(checksums, trusts_untraced=not starts_run)
    for stage in pipeline.values():
        for cell in cells(params, stage.over if stage.key_over is None else stage.key_over):
            context = Context(params, machine, checksums, cell, keys)
            try:
                key = key_of(stage, context)
            except TrtforgeError as error:
                raise cell.blamed(error) from error
            keys[str(stage.key_file(cell))] = written = _written(stage, key)
            if key:
                written["script"] = checksums.file(stage.script)
            if key and context.functions:
                axes = [axis for axis in stage.over if not getattr(cell, axis)]
                sharing = (
                    replace(cell, **{a: getattr(c, a) for a in axes}) for c in cells(params, axes)
                )
                written["functions"] = context.functions
                written["generation"] = generations.choose(list(map(stage.path, sharing)))
    checksums.save()
    return keys


def code_files(stage: Stage, others: Sequence[str] = (), module: str | None = None) -> list[Path]:
    """Return the files of trtforge that a stage runs."""
    found: set[Path] = set()
    for name in (module or stage.module, *others):
        if "/" in name:
            found.update(LIBRARY.glob(name))
        else:
            found |= own_imported_files(name)
    # Drivers are imported by name, so a stage that makes one may run any of them.
    if LIBRARY / "runtime/drivers/__init__.py" in found:
        for name in DRIVERS.modules():
            found |= own_imported_files(name)
    # Rewrites are discovered, so a stage that looks one up may run any module of their package.
    if (rewrites := LIBRARY / "compiler/rewrites/__init__.py") in found:
        for file in rewrites.parent.rglob("*.py"):
            name = ".".join(file.relative_to(LIBRARY.parent).with_suffix("").parts)
            found |= own_imported_files(name)
    return sorted(found, key=str)


def _written(stage: Stage, key: Key | None) -> dict[str, Any]:
    if key is None:
        return {"idle": True}
    code, imported = _code(stage, tuple(key.code), key.module)
    return {
        **({"module": key.module} if key.module else {}),
        "settings": to_jsonable_python(key.settings, by_alias=True),
        "code": code,
        "versions": versions_with_delegates({*imported, *key.libraries}),
        "files": dict(key.files),
        "commits": dict(key.commits),
        "uses_gpu": key.uses_gpu,
        "shares_work": key.shares_work,
    }


@functools.cache
def _code(stage: Stage, others: tuple[str, ...], module: str | None) -> tuple[str, set[str]]:
    """The checksum of a stage's code, and the libraries that it imports."""
    checksums, libraries = zip(*map(_code_file, code_files(stage, others, module)), strict=True)
    return digest(list(checksums)), set[str]().union(*libraries)


@functools.cache
def _code_file(file: Path) -> tuple[str, set[str]]:
    modules = [file] if file.suffix == ".py" else []
    return sha256(file), imported_libraries(modules, ignored=BYSTANDERS)
