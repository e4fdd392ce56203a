"""Proof, from `dvc.lock`, that the stored results were made from today's inputs.

A frozen stage, or a run of one target, leaves old results where the report would find them.
"""

import hashlib
from itertools import product
from pathlib import Path

from ruamel.yaml import YAML

from trtforge.config.settings import ReportSettings
from trtforge.errors import TrtforgeError
from trtforge.project.layout import LOCK, Cell


def check(settings: ReportSettings) -> None:
    """Each stage behind a result has read its key, its script and what the others last made."""
    if not LOCK.exists():
        return
    stages = YAML(typ="safe").load(LOCK)["stages"]
    made = {
        out["path"]: (name, out.get("md5"))
        for name, stage in stages.items()
        for out in stage.get("outs", ())
    }
    cells = (Cell(*c) for c in product(settings.models, settings.precisions, settings.batch_sizes))
    results = [str(path) for c in cells for path in (c.validation, c.timing, c.baseline)]
    pending, seen = {made[path][0] for path in results if path in made}, set[str]()
    while pending:
        seen.add(name := pending.pop())
        for read in stages[name].get("deps", ()):
            if read["path"] in made:
                maker, now = made[read["path"]]
                pending |= {maker} - seen
            elif Path(read["path"]).is_file():
                now = hashlib.md5(Path(read["path"]).read_bytes()).hexdigest()
            else:  # A part of the dataset, of which validation reads the whole.
                continue
            if now != read.get("md5"):
                raise TrtforgeError(
                    f"the stage {name} has not run since {read['path']} changed.",
                    "Run `dvc repro`, with no target and no frozen stage.",
                )
