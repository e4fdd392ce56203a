"""The files of a project that follow from the declared stages: dvc.yaml and the scripts."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any

import yaml
from jinja2 import Environment, PackageLoader, StrictUndefined

from trtforge.errors import explained
from trtforge.project.declared import PIPELINE, Pipeline
from trtforge.project.first_release import CHECKSUMS, FIRST_RELEASE
from trtforge.project.layout import DVC_YAML, SCRIPTS
from trtforge.project.stage import BATCH, COMMAND, MODEL, PRECISION, Place

LISTS = {MODEL: "models", PRECISION: "precisions", BATCH: "batch_sizes"}
SIGNATURE = re.compile(r"\n# Written by trtforge \((\w+)\)\.[^\n]*\n\Z")
PROBE = '''"""Check params.yaml, and write the cache key of every other stage."""

from trtforge.project import Cell, probe


def main(cell: Cell) -> None:
    probe.run(cell)

'''
SCRIPT = '''"""{stage.summary}

The work is in {stage.module}.
"""

from trtforge.project import Cell


def main(cell: Cell) -> None:
    cell.run("{stage.name}")

'''


def generated_files() -> dict[Path, str]:
    """Each file's text, by its path in a project."""
    texts = {DVC_YAML: dvc_yaml(PIPELINE), SCRIPTS / "probe.py": PROBE}
    texts |= {stage.script: SCRIPT.format(stage=stage) for stage in PIPELINE.values()}
    return {
        path: f"{text}\n# Written by trtforge ({_checksum(text)}). `trtforge upgrade` renews it.\n"
        for path, text in texts.items()
    }


def is_unedited(text: str) -> bool:
    """Whether some release of trtforge wrote just this."""
    if signed := SIGNATURE.search(text):
        return _checksum(text[: signed.start()]) == signed[1]
    return _checksum(text) in CHECKSUMS


def dvc_yaml(pipeline: Pipeline) -> str:
    """The pipeline as DVC reads it."""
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


def project_pipeline() -> Pipeline:
    """The stages of the project in this folder."""
    return FIRST_RELEASE if DVC_YAML.exists() and "search" not in _own()["stages"] else PIPELINE


def departures(pipeline: Pipeline) -> tuple[list[str], list[str]]:
    """The stages in this folder's dvc.yaml that the user has changed, and those that are added."""
    own, plain = _own(), _parsed(dvc_yaml(pipeline))
    changed = [
        name
        for name, stage in plain["stages"].items()
        if name.isidentifier() and _meaning(own["stages"].get(name)) != _meaning(stage)
    ]
    changed += ["vars"] if own.get("vars") != plain["vars"] else []
    return changed, [name for name in own["stages"] if name not in plain["stages"]]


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
