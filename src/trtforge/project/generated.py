"""The files of a project that follow from the declared stages: dvc.yaml and the scripts."""

import hashlib
import io
import json
import re
from pathlib import Path
from typing import Any

import yaml
from jinja2 import Environment, PackageLoader, StrictUndefined
from ruamel.yaml import YAML

from trtforge.core.errors import TrtforgeError, explained
from trtforge.project.declared import PIPELINE, Pipeline
from trtforge.project.layout import DVC_YAML, SCRIPTS
from trtforge.project.stage import BATCH, COMMAND, MODEL, PRECISION, Place

LISTS = {MODEL: "models", PRECISION: "precisions", BATCH: "batch_sizes"}
SIGNATURE = re.compile(r"\n# Written by trtforge \((\w+)\)\.[^\n]*\n\Z")
# The first release signed nothing. These are the checksums of the files that it wrote.
UNSIGNED = {
    "08df905ea96f", "1bdcb2d3bf61", "da85750c5157", "16f30ad27e9c", "f6eaef150adf",
    "a18e72f4b654", "db2ab6fc08db", "f8937cfd669e", "c293f9a7d94e", "d86589164f71",
    "b373f369c73b", "e98f0242830d", "58bad558c089", "5e67170bc9af", "e50201f6c98c",
    "d05519e9b937",
}  # fmt: skip
PROBE = '''"""Check params.yaml, and write the cache key of every other stage."""

from trtforge.project import Cell, probe


def main(cell: Cell) -> None:
    probe.run(cell)

'''
SCRIPT = '''"""{stage.summary}"""

from trtforge.project import Cell


def main(cell: Cell) -> None:
    cell.run("{stage.name}")

'''


def generated_files() -> dict[Path, str]:
    """Return the text of each generated file, by its path in a project."""
    texts = {DVC_YAML: dvc_yaml(PIPELINE), SCRIPTS / "probe.py": PROBE}
    texts |= {stage.script: SCRIPT.format(stage=stage) for stage in PIPELINE.values()}
    return {
        path: f"{text}\n# Written by trtforge ({_checksum(text)}). `trtforge upgrade` renews it.\n"
        for path, text in texts.items()
    }


def is_unedited(text: str) -> bool:
    """Return whether the text is exactly what some release of trtforge wrote."""
    if signed := SIGNATURE.search(text):
        return _checksum(text[: signed.start()]) == signed[1]
    return _checksum(text) in UNSIGNED


def dvc_yaml(pipeline: Pipeline) -> str:
    """Return the text of dvc.yaml for a pipeline."""
    environment = Environment(
        loader=PackageLoader("trtforge.project"),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    item: Any = {axis: f"${{item.{axis}}}" for axis in LISTS}
    return environment.get_template("dvc.yaml.jinja").render(
        stages=list(pipeline.values()),
        command=COMMAND,
        lists=LISTS,
        item=Place(**item),
        each=Place("${key}"),
    )


def check_up_to_date() -> None:
    """Refuse a project whose dvc.yaml lacks a stage or a dependency that trtforge now has.

    DVC would run such a project in the wrong order, or keep a stale result.
    """
    if not DVC_YAML.exists():
        return
    own = _own()["stages"]
    for name, stage in _parsed(dvc_yaml(PIPELINE))["stages"].items():
        if name.isidentifier() and (name not in own or _deps(stage) - _deps(own[name])):
            raise TrtforgeError(
                f'{DVC_YAML} is out of date: its stage "{name}" is missing, or lacks a dependency.',
                "Run `trtforge upgrade`, which keeps your parameters and your own stages.",
            )


def with_own_additions(text: str) -> str:
    """Add to a new dvc.yaml the stages, metrics, plots and other keys that the user has added."""
    round_trip = YAML()
    round_trip.preserve_quotes, round_trip.width = True, 2**20
    round_trip.indent(mapping=2, sequence=4, offset=2)
    with explained(f"cannot read {DVC_YAML}.", "Correct it, or delete it and run this again."):
        own = round_trip.load(DVC_YAML.read_text("utf-8-sig"))
        new = round_trip.load(SIGNATURE.sub("", text))
        additions = 0
        for key, value in own.items():
            if key == "stages":
                added = {n: s for n, s in value.items() if n not in new[key] and n.strip() == n}
                new[key].update(added)
                additions += len(added)
            elif key not in new:
                new[key], additions = value, additions + 1
            elif isinstance(value, list):
                names = list(map(_entry_name, new[key]))
                entries = [entry for entry in value if _entry_name(entry) not in names]
                new[key].extend(entries)
                additions += len(entries)
    round_trip.dump(new, written := io.StringIO())
    return written.getvalue() if additions else text


def departures(pipeline: Pipeline) -> tuple[list[str], list[str]]:
    """Return the stages in dvc.yaml that the user has changed, and those that the user added."""
    own, plain = _own(), _parsed(dvc_yaml(pipeline))
    changed = [
        name
        for name, stage in plain["stages"].items()
        if name.isidentifier() and _meaning(own["stages"].get(name)) != _meaning(stage)
    ]
    changed += [] if plain["vars"][0] in own.get("vars", ()) else ["vars"]
    return changed, [name for name in own["stages"] if name not in plain["stages"]]


def _deps(stage: Any) -> set[str]:
    body = stage.get("do", stage) if isinstance(stage, dict) else {}
    return set(map(str, body.get("deps", ())))


def _entry_name(entry: Any) -> Any:
    """An entry of a list in dvc.yaml is a path, or a block under one name."""
    return list(entry) if isinstance(entry, dict) else entry


def _own() -> dict[str, Any]:
    with explained(f"cannot read {DVC_YAML}.", "Correct it, or run `trtforge upgrade`."):
        document = _parsed(DVC_YAML.read_text("utf-8-sig"))
        return document | {"stages": dict(document["stages"])}


def _parsed(text: str) -> dict[str, Any]:
    return yaml.load(text, yaml.CBaseLoader)


def _meaning(value: Any) -> Any:
    """Without descriptions, and with lists in no order."""
    if isinstance(value, dict):
        return [[key, _meaning(value[key])] for key in sorted(value) if key not in ("desc", "meta")]
    return sorted(map(_meaning, value), key=json.dumps) if isinstance(value, list) else value


def _checksum(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]
