"""Reading dvc.lock quickly."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import yaml


@dataclass
class Entry:
    """How a stage last ran: its command, and the checksums of what it read and wrote."""

    command: str
    deps: dict[str, str]
    outs: dict[str, str]

    @classmethod
    def from_dvc(cls, stage: dict[str, Any]) -> Self:
        """From a stage as DVC writes it."""
        deps, outs = (
            {item["path"]: item.get("md5", "") for item in stage.get(side, ())}
            for side in ("deps", "outs")
        )
        return cls(stage["cmd"], deps, outs)


def read_entries(file: Path) -> dict[str, Entry] | None:
    """By stage. None if the file is damaged."""
    try:
        # Every value stays text. DVC's own parser would take seconds in a large project.
        document = yaml.load(file.read_bytes(), yaml.CBaseLoader)
        stages = document.get("stages", {})
        return {name: Entry.from_dvc(stage) for name, stage in stages.items()}
    except FileNotFoundError:
        return {}
    except (yaml.YAMLError, AttributeError, KeyError, TypeError):
        return None
