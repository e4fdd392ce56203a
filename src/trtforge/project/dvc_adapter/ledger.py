"""DVC's lock file, cache and run cache as the record of which jobs are done.

DVC's own check of every stage takes ten seconds in a large project, so what is unchanged is found
from dvc.lock alone. Whatever is written goes through DVC's own code.
"""

import logging
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from trtforge.core.errors import explained
from trtforge.core.logs import log
from trtforge.core.stored import write_atomically
from trtforge.project.dvc_adapter.cache import DvcCache, dvc_checksum
from trtforge.project.dvc_adapter.lockfile import Entry, read_entries
from trtforge.project.dvc_adapter.repository import LOCK
from trtforge.project.layout import DVC_YAML, KEYS, PARAMS, SCRIPTS
from trtforge.project.run.jobs import Job
from trtforge.project.run.ledger import Ledger
from trtforge.project.stage import COMMAND


class DvcLedger(Ledger):
    """The ledger of a DVC project. `dvc repro` finds nothing to do after what it records."""

    def __init__(self) -> None:
        super().__init__()
        self._cache, self._open = DvcCache(), ExitStack()
        self._unwritten: dict[str, Any] = {}

    def is_current(self, job: Job) -> bool:
        """Return whether dvc.lock says that the job's output is of its present inputs."""
        if not super().is_current(job):
            return False
        # DVC caches only the first output.
        return self._cache.has(self.entries[job.name].outs[str(job.outs[0])])

    def restore(self, job: Job) -> bool:
        """Bring the output back from DVC's cache, if these inputs have been seen before."""
        # Git keeps some of a stage's `files`, so DVC's run cache has none.
        if job.stage.files or not (job.name in self.entries or self._cache.has_run(job.outs[0])):
            return False
        locked, now = self.entries.get(job.name), self._entry(job)
        with self._dvc(f"cannot restore {job.name} from DVC's cache."):
            from dvc.stage.loader import StageLoader

            stage = self._stage(job)
            if locked and (locked.command, locked.deps) == (now.command, now.deps):
                outs = [{"path": p, "hash": "md5", "md5": md5} for p, md5 in locked.outs.items()]
                earlier = {"outs": outs}
            elif not (earlier := self._repo.stage_cache._load(_with_checksums(stage))):
                return False
            StageLoader.fill_from_lock(stage, earlier)
            if not stage.outs_cached():
                return False
            for out in stage.outs:
                out.checkout(force=True)
        self.record(job)
        return True

    def record(self, job: Job) -> None:
        """Put a finished job into DVC's cache and run cache."""
        with self._dvc(f"cannot store {job.name} in DVC's cache."):
            stage = self._stage(job)
            stage.save(run_cache=not job.stage.files)
            # Not `stage.commit`, which also rewrites a file that a kill would leave unreadable.
            for out in stage.outs:
                out.commit()
            self._note(job.name, stage)
        self._md5 |= {Path(path): md5 for path, md5 in self.entries[job.name].outs.items()}

    def record_probe(self) -> None:
        """Enter the keys in dvc.lock, as DVC does after its probe."""
        locked = self.entries.get("probe")
        same_keys = locked and locked.outs == {str(KEYS): dvc_checksum(self.checksums, KEYS)}
        # Equal keys can come from unequal files, as when a default is spelled out.
        if same_keys and LOCK.stat().st_mtime_ns > PARAMS.stat().st_mtime_ns:
            return
        declared = {
            "cmd": f"{COMMAND} {SCRIPTS / 'probe.py'}",
            "params": [{str(PARAMS): None}],
            "outs": [{str(KEYS): {"cache": False, "persist": True}}],
        }
        with self._dvc("cannot record the probe for DVC."):
            stage = self._load("probe", declared)
            stage.save(run_cache=False)
            self._note("probe", stage)

    def flush(self) -> None:
        """Write dvc.lock."""
        super().flush()
        if self._unwritten:
            with self._dvc(f"cannot write {LOCK}."):
                from dvc.utils.serialize import dumps_yaml

                self._lock_file.setdefault("stages", {}).update(self._unwritten)
                write_atomically(LOCK, dumps_yaml(self._lock_file).encode())
                self._repo.scm_context.track_file(str(LOCK))
            self._unwritten = {}

    def close(self) -> None:
        """Write what is left, and let go of the repository."""
        with self._open:
            super().close()

    def _read(self) -> dict[str, Entry]:
        if (entries := read_entries()) is None:
            kept = shutil.move(LOCK, f"{LOCK}.damaged")
            log.warning(f"{LOCK} could not be read, and is now {kept}. The run cache replaces it.")
        return entries or {}

    @cached_property
    def _repo(self) -> Any:
        from dvc.repo import Repo, lock_repo

        repo = self._open.enter_context(Repo())
        self._open.enter_context(lock_repo(repo))
        self._open.enter_context(repo.scm_context(quiet=True))
        return repo

    @cached_property
    def _lock_file(self) -> dict[str, Any]:
        from dvc.utils.serialize import load_yaml

        return load_yaml(LOCK) if LOCK.exists() else {"schema": "2.0"}

    @contextmanager
    def _dvc(self, failure: str) -> Iterator[None]:
        with explained(failure, "`dvc status` may say more."):
            import dvc  # noqa: F401 - importing it sets up the logger that is quietened here

            logging.getLogger("dvc").setLevel(logging.ERROR)
            yield

    def _stage(self, job: Job) -> Any:
        first, *in_git = map(str, job.outs)
        outs = [first, *({path: {"cache": False}} for path in in_git)]
        deps = list(map(str, job.deps))
        return self._load(job.name, {"cmd": job.command, "deps": deps, "outs": outs})

    def _load(self, name: str, declared: dict[str, Any]) -> Any:
        from dvc.dvcfile import ProjectFile
        from dvc.stage.loader import StageLoader

        return StageLoader.load_stage(ProjectFile(self._repo, str(DVC_YAML)), name, declared)

    def _note(self, name: str, stage: Any) -> None:
        from dvc.stage.serialize import to_single_stage_lockfile

        self._unwritten[name] = to_single_stage_lockfile(stage)
        self.entries[name] = Entry.from_dvc(self._unwritten[name])


def _with_checksums(stage: Any) -> Any:
    stage.save_deps()
    return stage
