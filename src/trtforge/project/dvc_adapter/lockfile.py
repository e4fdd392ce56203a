"""Reading dvc.lock quickly, and withdrawing an output from it."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import yaml

from trtforge.core.stored import write_atomically
from trtforge.project.dvc_adapter.cache import DvcCache
from trtforge.project.dvc_adapter.repository import FOLDER, LOCK


@dataclass
class Entry:
    """How a stage last ran: its command, and the checksums of what it read and wrote."""

    command: str
    deps: dict[str, str]
    outs: dict[str, str]

    @classmethod
    def from_dvc(cls, stage: dict[str, Any]) -> Self:
        """Read a stage as DVC writes it."""
        deps, outs = (
            {item["path"]: item.get("md5", "") for item in stage.get(side, ())}
            for side in ("deps", "outs")
        )
        return cls(stage["cmd"], deps, outs)


def read_entries() -> dict[str, Entry] | None:
    """Return the entries of dvc.lock by stage, or None if the file is damaged."""
    try:
        # Every value stays text. DVC's own parser would take seconds in a large project.
        document = yaml.load(LOCK.read_bytes(), yaml.CBaseLoader)
        stages = document.get("stages", {})
        return {name: Entry.from_dvc(stage) for name, stage in stages.items()}
    except FileNotFoundError:
        return {}
    except (yaml.YAMLError, AttributeError, KeyError, TypeError):
        return None


def withdraw(stage: str, output: Path, notice: bytes, inside_as: str | None = None) -> None:
    """Make dvc.lock name a notice in place of a stage's output, so that DVC restores that instead.

    For an output that is a folder, `inside_as` names the notice's file there. With no entry at all,
    `dvc checkout` and `dvc pull` would fail. The changed command makes DVC run the stage again.
    """
    if not (LOCK.exists() and FOLDER.is_dir()):
        return
    md5, before = DvcCache().store(notice, inside_as), LOCK.read_text("utf-8")
    start = rf"(?m)^(  {stage}:\n    cmd:\s+)(?:withdrawn )?"
    entry = rf"{start}((?:.*\n   )+? - path: {output}\n.*\n +md5: )\S+"
    if (text := re.sub(entry, rf"\g<1>withdrawn \g<2>{md5}", before)) != before:
        write_atomically(LOCK, text.encode())
