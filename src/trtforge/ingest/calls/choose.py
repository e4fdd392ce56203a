"""Choosing the modules of a program that become graphs: the largest that export and matter."""

import re
import shutil
import tempfile
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch

from trtforge.compiler.graph import files
from trtforge.core.errors import TrtforgeError, nearest
from trtforge.core.logs import log
from trtforge.core.records.call import MODULES, RECORDED, CalledModule, CallProgram, ModuleGraph
from trtforge.core.stored import digest
from trtforge.core.tracing.watch import watching
from trtforge.ingest.calls.export import UnfitError, export_method
from trtforge.ingest.calls.program import UserProgram
from trtforge.ingest.calls.record import Name, Observed, Recording
from trtforge.ingest.calls.samples import write_samples
from trtforge.serve.calls.modules import find_modules, settings_checksums

# A module matters if it has this share of the time in modules. Time is noisy, so a module with
# this share of the weights is chosen whatever the clock says.
LEAST_TIME, LEAST_WEIGHTS = 0.02, 0.03
LONGEST_NAME = 48
KEPT_BY_USER = "`keep_in_pytorch` names it."


class Chooser:
    """Records a program and exports its modules, going down to the children of those that fail."""

    def __init__(self, program: UserProgram, opset: int, kept: Sequence[str], out: Path) -> None:
        self._program, self._opset, self._out = program, opset, out / MODULES
        self._modules = modules = find_modules(program.model)
        self._kept = _named(kept, list(modules))
        self._opened: dict[Name, str] = {}
        self._graphs: dict[Name, tuple[object, list[ModuleGraph]]] = {}
        """What has been exported, with the calls that it was exported for."""
        owned = {id(p): p.numel() for module in modules.values() for p in module.parameters()}
        self._weights = sum(owned.values())

    def choose(self, batch_sizes: Sequence[int]) -> CallProgram:
        """Write each graph with its samples, and return the record of the whole."""
        while True:
            with tempfile.TemporaryDirectory() as scratch:
                recording = Recording(self._opened, Path(scratch))
                with watching():
                    recording.run(self._program, batch_sizes)
                if recording.changes_weights:
                    raise TrtforgeError(
                        "the call changes the model's weights, which engines have built in.",
                        "Make such changes where the model is made.",
                    )
                if recording.is_complete and (modules := self._export(recording)) is not None:
                    break
        program = CallProgram(modules=modules, weights=self._program.weights)
        if not program.graph_owners:
            reasons = [f"  {each.title}: {each.reason}" for each in modules]
            raise TrtforgeError(
                "no module of this program can become an engine.",
                *reasons[:12] or ["The call ran no module of the model that it was given."],
            )
        for each in program.graph_owners.values():
            each.buffers = {
                path: checksum
                for path, checksum in settings_checksums(self._modules[each.path]).items()
                if "_buffers." in path and all(own.get(path) == checksum for own in each.settings)
            }
        for folder in self._out.iterdir():
            if folder.name not in program.graph_owners:
                shutil.rmtree(folder)
        return program

    def _export(self, recording: Recording) -> list[CalledModule] | None:
        """None if a method has been opened, and the modules that it calls are yet to be seen."""
        in_modules = sum(each.seconds for each in recording.observed.values())
        entries = {
            name: CalledModule(
                path=name[0],
                method=name[1],
                calls=seen.calls,
                time_share=seen.seconds / recording.seconds,
            )
            for name, seen in recording.observed.items()
            if seen.calls
        }
        is_final = True
        for name, seen in list(recording.candidates()):
            entry = entries[name]
            entry.reason = self._why_not(name, seen, in_modules)
            if entry.reason:
                continue
            try:
                entry.graphs, entry.settings = self._graphs_of(entry, seen), seen.settings
            except UnfitError as error:
                log.info(f"{entry.title} stays in PyTorch. {error}")
                self._opened[name] = " ".join(str(error).split())
                is_final &= not seen.reached
                continue
            if not any(graph.name for graph in entry.graphs):
                entry.reason = "It gave one result on all items, so no engine could be proven."
        for name in entries.keys() & self._opened.keys():
            entries[name].reason, entries[name].is_opened = self._opened[name], True
        return list(entries.values()) if is_final else None

    def _why_not(self, name: Name, seen: Observed, in_modules: float) -> str | None:
        if any(name[0] == path or name[0].startswith(f"{path}.") for path in self._kept):
            return KEPT_BY_USER
        weights = sum(each.numel() for each in seen.module.parameters())
        if not weights:
            return "It has no weights."
        if name[0] and _multiplies_nothing(seen.module):
            return "It only looks up or normalises, which an engine does no faster."
        if name[1] != "forward":  # It may use only a part, as an autoencoder's `decode` does.
            reached = (self._modules[path] for path in seen.reached if path in self._modules)
            weights = sum(p.numel() for each in reached for p in each.parameters(recurse=False))
        is_large = weights >= LEAST_WEIGHTS * self._weights
        if not is_large and seen.seconds < LEAST_TIME * in_modules:
            return "It takes too little time to matter."
        return None

    def _graphs_of(self, entry: CalledModule, seen: Observed) -> list[ModuleGraph]:
        if any(path.startswith(f"{entry.path}.".lstrip(".")) for path in self._kept):
            raise UnfitError("`keep_in_pytorch` names a module in it.")
        name, calls = (entry.path, entry.method), {k: f.sizes for k, f in seen.forms.items()}
        if name in self._graphs and self._graphs[name][0] == calls:
            return self._graphs[name][1]
        log.info(f"Exporting {entry.title}, which was called {seen.calls:,} times.")
        exported = export_method(seen, entry.method, self._opset)
        for number, each in enumerate(exported):
            if each.model is not None:
                each.graph.name = _folder_name(entry, number)
                shutil.rmtree(folder := self._out / each.graph.name, ignore_errors=True)
                files.save(each.model, folder)
                write_samples(each, self._program.calibration_items, folder / RECORDED)
        self._graphs[name] = calls, [each.graph for each in exported]
        return self._graphs[name][1]


def _multiplies_nothing(module: Any) -> bool:
    is_leaf = next(module.children(), None) is None
    only_vectors = all(each.dim() < 2 for each in module.parameters())
    return is_leaf and (only_vectors or isinstance(module, torch.nn.Embedding))


def _named(patterns: Sequence[str], paths: Sequence[str]) -> set[str]:
    found = set[str]()
    for pattern in patterns:
        if not (own := {path for path in paths if path and fnmatchcase(path, pattern)}):
            raise TrtforgeError(
                f'`keep_in_pytorch` names no module with "{pattern}".',
                nearest(pattern, filter(None, paths)),
            )
        found |= own
    return found


def _folder_name(entry: CalledModule, number: int) -> str:
    """A model's name for the stages. It stays the same whatever else is chosen."""
    name = entry.title.replace(".", "-")
    is_plain = re.fullmatch(rf"[A-Za-z0-9][\w-]{{0,{LONGEST_NAME}}}", name, re.ASCII)
    if not is_plain or "-" in entry.title or entry.path.split(".")[0] == "model":
        tail = re.sub(r"[^A-Za-z0-9_-]", "_", name)[-LONGEST_NAME:].lstrip("_-")
        name = f"{tail or 'module'}-{digest([entry.path, entry.method])[:6]}"
    return f"{name}--{number + 1}" if number else name
