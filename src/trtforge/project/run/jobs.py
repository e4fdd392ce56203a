"""The pipeline as jobs: one for each stage and cell, each with those that it waits for."""

import json
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from trtforge.project.cell import Cell
from trtforge.project.declared import Pipeline
from trtforge.project.keys import cells
from trtforge.project.params.schema import Params
from trtforge.project.stage import Needs, Stage


@dataclass(eq=False)
class Job:
    """One stage for one cell, with the jobs before and after it."""

    stage: Stage
    cell: Cell
    heavy_imports: tuple[str, ...] = ()
    waits_for: set["Job"] = field(default_factory=set, repr=False)
    followers: list["Job"] = field(default_factory=list, repr=False)

    @cached_property
    def name(self) -> str:
        """The name that DVC gives the job, such as `build@net-fp16-8`."""
        at = "-".join(self.cell.along(self.stage.over))
        return f"{self.stage.name}@{at}" if at else self.stage.name

    @property
    def command(self) -> str:
        """The command line with which DVC would run the job."""
        return self.stage.command(self.cell)

    @cached_property
    def deps(self) -> list[Path]:
        """The paths that the job reads, apart from the user's own files."""
        return self.stage.deps(self.cell)

    @cached_property
    def outs(self) -> list[Path]:
        """The paths that the job writes."""
        return self.stage.outs(self.cell)

    @cached_property
    def key(self) -> dict[str, Any]:
        """The job's cache key, as the probe wrote it."""
        return json.loads(self.stage.key_file(self.cell).read_bytes())

    @property
    def imports(self) -> list[str]:
        """The modules to import before the job is forked, besides its `heavy_imports`."""
        return self.stage.imports(self.key)

    @property
    def is_idle(self) -> bool:
        """Whether the job's cell has no use for the stage."""
        return "idle" in self.key

    @property
    def needs(self) -> Needs:
        """The kind of hardware that the job needs."""
        could_use_gpu = self.stage.needs in (Needs.GPU, Needs.GPU_ALONE)
        return Needs.CPU if could_use_gpu and not self.key.get("uses_gpu") else self.stage.needs

    @property
    def functions(self) -> list[str]:
        """The `module:function` of each function of the user's that the job calls."""
        return list(self.key.get("functions", ()))

    @property
    def user_files(self) -> list[Path]:
        """The files and folders of the user's that the job reads."""
        return [Path(name) for name in self.key.get("files", ()) if Path(name).exists()]


def plan(pipeline: Pipeline, params: Params) -> list[Job]:
    """Return the jobs, each after those that it waits for. As in DVC, paths say which those are."""
    jobs, writers = [], dict[Path, Job]()
    for stage in pipeline.values():
        for cell in cells(params, stage.over):
            job = Job(stage, cell, stage.heavy_imports(params, cell))
            for path in (*job.deps, *(other.path(cell) for other in stage.after(params, cell))):
                around = [writers[each] for each in (path, *path.parents) if each in writers]
                if not around and not path.suffix:  # A folder that holds the outputs of many.
                    around = [each for out, each in writers.items() if path in out.parents]
                job.waits_for.update(around)
            for earlier in job.waits_for:
                earlier.followers.append(job)
            writers |= dict.fromkeys(job.outs, job)
            jobs.append(job)
    return jobs
