"""Projects made by the first release. Their dvc.yaml has no search stage, so `auto` searches
inside the build stage."""

from dataclasses import replace
from typing import TYPE_CHECKING

from trtforge.project.declared import PIPELINE, Pipeline
from trtforge.project.declared.engines import (
    BENCHMARK,
    BUILD,
    LOWER,
    SEARCH,
    VALIDATE,
    lower_settings,
)
from trtforge.project.declared.models import SCORE
from trtforge.project.stage import Key, Stage

if TYPE_CHECKING:
    from trtforge.project.context import Context

CODE = ["trtforge.steps.first_release"]
# How the sha256 of each file that it wrote begins, by which `upgrade` knows that it is unedited.
CHECKSUMS = {
    "08df905ea96f", "1bdcb2d3bf61", "da85750c5157", "16f30ad27e9c", "f6eaef150adf",
    "a18e72f4b654", "db2ab6fc08db", "f8937cfd669e", "c293f9a7d94e", "d86589164f71",
    "b373f369c73b", "e98f0242830d", "58bad558c089", "5e67170bc9af", "e50201f6c98c",
    "d05519e9b937",
}  # fmt: skip


def _lower_key(context: "Context") -> Key:
    return LOWER.key(context) or Key(lower_settings(context), code=CODE)


def _build_key(context: "Context") -> Key | None:
    key = BUILD.key(context)
    for batch in context.params.batch_sizes:
        search = SEARCH.key(replace(context, at=replace(context.at, batch=batch)))
        if key and search:
            key.settings.setdefault("searches", {})[batch] = search.settings
            key.libraries, key.code = search.libraries, [*CODE, *search.code]
            key.files, key.uses_gpu = {**key.files, **search.files}, key.uses_gpu or search.uses_gpu
    return key


def _without(stage: Stage, unread: str) -> Stage:
    return replace(stage, reads={key: read for key, read in stage.reads.items() if key != unread})


FIRST_RELEASE: Pipeline = {
    n: stage for n, stage in PIPELINE.items() if stage not in (SEARCH, SCORE)
}
FIRST_RELEASE |= {
    "lower": replace(LOWER, key=_lower_key),
    "build": replace(_without(BUILD, "searched"), key=_build_key),
    "validate": _without(VALIDATE, "searched"),
    "benchmark": _without(BENCHMARK, "items"),
}
