"""Which of the user's files a worker is sent, and whether those were all that it needed."""

from collections.abc import Iterator
from pathlib import Path

from trtforge.core import usercode
from trtforge.core.errors import TrtforgeError
from trtforge.core.inputs import files_under
from trtforge.core.logs import log
from trtforge.project.checksums import Checksums
from trtforge.project.reads import MISSING, RECORD, Reads, is_generated
from trtforge.project.run.placement import Demand


def files_to_send(demand: Demand) -> Iterator[Path]:
    """Yield the files that a job is known to read and, if it needs them, all the user's others."""
    for path in (*demand.job.deps, *demand.job.user_files):
        yield from files_under(path)
    if demand.needs_whole_project:
        for file in files_under(Path()):
            if not (is_generated(file) or usercode.is_installed(file.absolute())):
                yield file


def check_reads(demand: Demand, output: Path) -> None:
    """Refuse a worker's output if the user's function saw there what it would not see here.

    A function that looks for a file and finds none may well go on without it.
    """
    if not (output / RECORD).exists():
        return
    there = Reads.parse((output / RECORD).read_bytes()) or Reads(is_complete=False)
    if not (there.is_complete or demand.needs_whole_project):
        raise TrtforgeError("the worker cannot tell which files your function reads.")
    here = there.now(Checksums("inputs"))
    for name, version in there.libraries.items():
        if here.libraries.get(name) != version:
            raise TrtforgeError(
                f"your function imports {name} {version} on the worker, and this machine has "
                f"{here.libraries.get(name, 'none')}.",
                "Install the same version on both.",
            )
    unlike = [name for name, state in there.paths.items() if here.paths[name] != state]
    unlike += [name for name, names in there.listings.items() if here.listings[name] != names]
    for name in unlike:
        # With no other machine to try, the worker may have its own download of a model, say.
        is_workers_own = Path(name).is_absolute() and not Path(name).exists()
        if not (demand.needs_whole_project and is_workers_own):
            raise TrtforgeError(
                f"your function reads {name}, which is not the same on the worker as here.",
                "Put it in the project's folder, under a name that is not hidden.",
            )
        if there.paths.pop(name, MISSING) != MISSING:
            log.warning(f"only the worker has {name}, so a change to it reruns nothing.")
        there.listings.pop(name, None)
    (output / RECORD).write_bytes(there.to_bytes())
