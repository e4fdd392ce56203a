"""Proof, from DVC's record of each stage, that the stored results were made from today's inputs.

A frozen stage, or a run of one target, leaves old results where the report would find them.
"""

import functools
from itertools import product
from pathlib import Path

from trtforge.core.errors import TrtforgeError
from trtforge.project.cell import Cell
from trtforge.project.checksums import Checksums
from trtforge.project.current import check_inputs
from trtforge.project.dvc_adapter.cache import dvc_checksum
from trtforge.project.dvc_adapter.lockfile import read_entries
from trtforge.report.settings import ReportSettings


def check(settings: ReportSettings) -> None:
    """Raise unless each stage behind a result ran on today's key, script and inputs."""
    entries, checksums = read_entries() or {}, Checksums("lineage", "md5")
    made = {path: (name, md5) for name, each in entries.items() for path, md5 in each.outs.items()}
    cells = (Cell(*c) for c in product(settings.models, settings.precisions, settings.batch_sizes))
    results = [
        str(path)
        for c in cells
        for path in (c.validation, c.timing, c.baseline, c.parity, c.library)
    ]
    pending, seen = {made[path][0] for path in results if path in made}, set[str]()
    on_disk = functools.cache(functools.partial(dvc_checksum, checksums))
    while pending:
        seen.add(name := pending.pop())
        for path, then in entries[name].deps.items():
            # A part of the dataset is no stage's whole output, and nor is a key or a script.
            maker, now = made.get(path) or (name, on_disk(Path(path)))
            pending |= {maker} - seen
            if now != then:
                raise TrtforgeError(
                    f"the stage {name} has not run since {path} changed.",
                    "Run `dvc repro`, with no target and no frozen stage.",
                )
    checksums.save()
    check_inputs(settings.machine, settings.inputs_digest, "the results are older")
