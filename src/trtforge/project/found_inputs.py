"""Which of the paths that the user's functions touched are inputs of their stage."""

import os
import stat
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trtforge.core import usercode
from trtforge.core.inputs import JUNK
from trtforge.core.logs import log
from trtforge.core.stored import digest
from trtforge.core.tracing.accesses import (
    APPEND,
    LIST,
    LOOK,
    READ,
    UNTRACED,
    UPDATE,
    WRITE,
    Access,
    stamp_of,
)
from trtforge.project.checksums import Checksums
from trtforge.project.layout import MODELS, REPORTS
from trtforge.project.reads import Reads, is_generated, names_in, names_that_count, state_of
from trtforge.project.unchanged import HAS_COPIES, changed, may_only_be_linked
from trtforge.project.user_code import library_versions

SYSTEM = (
    "/bin/", "/etc/", "/lib/", "/lib32/", "/lib64/", "/proc/", "/sbin/", "/sys/", "/usr/bin/",
    "/usr/lib/", "/usr/lib64/", "/usr/libexec/", "/usr/local/cuda", "/usr/local/nvidia/",
    "/usr/sbin/", "/usr/share/locale/", "/usr/share/zoneinfo/", "/dev/fd/", "/dev/std",
    "/run/systemd/", "/var/cache/fontconfig/", "/var/db/", "/var/lib/sss/", "/var/run/",
)  # fmt: skip
# The GPU's compilers keep their kernels in these, where any process may add to them.
KERNEL_CACHES = {".nv", ".triton"}
CODE_SUFFIXES = (".py", ".pyc", ".so")


def written_paths(accesses: Sequence[Access]) -> set[Path]:
    """Return the real paths that were opened for writing, made, moved or removed."""
    return {Path(each.path).resolve() for each in accesses if each.kind in (UPDATE, WRITE, APPEND)}


class FoundInputs:
    """The inputs of a finished stage, as found from the files that it accessed."""

    def __init__(self, key: dict[str, Any], accesses: Sequence[Access]) -> None:
        self._key, self._accesses = key, accesses
        self._project, self._checksums = Path.cwd(), Checksums("inputs")
        self._written = written_paths(accesses)
        self._key_files = set(map(Path, key["files"]))
        self._packages = {name.split(":")[0].split(".")[0] for name in key["functions"]}
        # Several stages call a metric, so what it writes in one it may write again in the next.
        self._is_metric = any(each["is_metric"] for each in key["functions"].values())
        caches = [str(Path.home() / ".cache"), *filter(None, [os.environ.get("XDG_CACHE_HOME")])]
        self._caches = tuple(f"{each}/" for each in caches if not Path.cwd().is_relative_to(each))

    def record(self) -> Reads:
        """Return the record, or raise ChangedError if an input has changed since it was read."""
        uses: dict[Path, list[Access]] = defaultdict(list)
        for access in self._accesses:
            if access.kind != UNTRACED and (path := self._users_path(access)):
                uses[path].append(access)
        reads = Reads(generation=self._key["generation"], is_complete=self._is_complete())
        for path, accesses in uses.items():
            if self._is_in_key(path):
                continue
            if self._is_listing_an_input(path, [each for each in accesses if each.kind == LIST]):
                reads.listings[str(path)] = digest(names_in(path))
            state = state_of(path, self._checksums) if self._is_input(path, accesses) else None
            # Asked again, because the file could have changed while its checksum was taken.
            if state and self._is_input(path, accesses):
                reads.paths[str(path)] = state
        modules = {Path(name) for name in (*reads.paths, *self._key["files"])}
        reads.libraries = library_versions(
            [m for m in modules if m.suffix == ".py" and m.is_file()]
        )
        return reads

    def _is_complete(self) -> bool:
        reasons = [each.content for each in self._accesses if each.kind == UNTRACED]
        if not reasons or any(each["depends_on"] for each in self._key["functions"].values()):
            return True
        functions = " or ".join(self._key["functions"])
        log.warning(
            f"this machine does not let trtforge see which files {functions} reads (ptrace: "
            f"{reasons[0]}), so this stage runs every time. To avoid that, list those files under "
            "`depends_on`."
        )
        return False

    def _users_path(self, access: Access) -> Path | None:
        """The path as the record names it. None if it is nothing of the user's."""
        path = _without_parent_steps(Path(access.path))
        is_inside = path.is_relative_to(self._project)
        was_read = bool(access.stamp) and access.kind == READ
        if usercode.is_installed(path):
            return path if was_read and self._is_data_of_own_package(path) else None
        if "__pycache__" in path.parts or not KERNEL_CACHES.isdisjoint(path.parts):
            return None
        if access.stamp and not (stat.S_ISREG(access.stamp[0]) or stat.S_ISDIR(access.stamp[0])):
            return None
        if access.stamp is None and ".so" in path.suffixes and access.kind == READ:
            return None  # The dynamic loader tries many folders for each library.
        if not is_inside and (f"{path}/".startswith(SYSTEM) or _was_temporary(path)):
            return None
        # Downloaded weights count. What libraries look for and list among their caches does not.
        if (
            not was_read
            and access.kind in (LOOK, READ, LIST)
            and str(path).startswith(self._caches)
        ):
            return None
        # From the project's folder where that is near, so that a clone finds its own copy.
        if access.is_relative or path.is_relative_to(self._project.parent):
            path = Path(os.path.relpath(path))
        return None if is_generated(path) and path not in (MODELS, REPORTS) else path

    def _is_data_of_own_package(self, path: Path) -> bool:
        """Such a package can be installed again with other weights, under the same version."""
        return path.suffix not in CODE_SUFFIXES and any(
            folder.name in self._packages and folder.parent.name in usercode.PACKAGE_FOLDERS
            for folder in path.parents
            if folder.name != "trtforge"
        )

    def _is_in_key(self, path: Path) -> bool:
        for each in (path, *path.parents):
            if each in self._key_files:
                return True
            if each.name.startswith(".") or each.name in JUNK:  # A folder's checksum omits these.
                break
        return False

    def _is_listing_an_input(self, folder: Path, listings: Sequence[Access]) -> bool:
        now, is_own_work = set(names_in(folder) or ()), False
        for listing in listings:
            for name in now ^ set(names_that_count(folder, listing.content or ())):
                if not self._was_written(folder / name):
                    raise changed(folder)
                is_own_work = True
        return bool(listings) and folder.is_dir() and not (is_own_work and self._is_metric)

    def _is_input(self, path: Path, accesses: Sequence[Access]) -> bool:
        now, kinds = stamp_of(path), {each.kind for each in accesses}
        if kinds <= {WRITE, APPEND} or path in (MODELS, REPORTS):
            return False
        if now and stat.S_ISDIR(now[0]):
            # Libraries make and ask about folders all over the machine.
            is_inside = not path.is_absolute() and ".." not in path.parts
            return path.is_symlink() or (is_inside and not self._was_written(path))
        if HAS_COPIES in os.environ and not self._was_written(path):
            return True
        if all(each.stamp == now or may_only_be_linked(path, each.stamp, now) for each in accesses):
            return True
        if not self._was_written(path):
            raise changed(path)
        if now is None or APPEND in kinds:
            return False
        if accesses[0].stamp is None:
            # The function made it, and may load it next time. Shared memory ends with the stage.
            may_load = accesses[0].kind == LOOK or READ in kinds
            return may_load and not (self._is_metric or path.is_relative_to("/dev/shm"))
        return self._has_kept_its_content(path, accesses, now)

    def _has_kept_its_content(self, path: Path, accesses: Sequence[Access], now: list[int]) -> bool:
        """Some readers open a file for updating, and so change its time but nothing else."""
        first = next((each for each in accesses if each.kind != LOOK), accesses[0])
        is_same_size = first.stamp is not None and first.stamp[2] == now[2]
        could_be_same = first.kind == UPDATE and is_same_size
        if could_be_same and first.content in (None, self._checksums.file(path)):
            return True
        if first.kind in (READ, UPDATE):
            log.info(f"Your function rewrites {path}, so a change to that file reruns nothing.")
        return False

    def _was_written(self, path: Path) -> bool:
        real = path.resolve()
        return not self._written.isdisjoint((real, *real.parents))


def _was_temporary(path: Path) -> bool:
    """Whether it was in a temporary folder that has gone, as the samples for a metric may be."""
    for root in {tempfile.gettempdir(), os.environ.get("TMPDIR") or "/tmp"}:
        if str(path).startswith(f"{Path(root)}/{tempfile.gettempprefix()}"):
            return not Path(root, path.relative_to(root).parts[0]).exists()
    return False


def _without_parent_steps(path: Path) -> Path:
    """The same place with no `..`, which after a link does not lead back the way it came."""
    if ".." not in path.parts:
        return path
    end = len(path.parts) - path.parts[::-1].index("..")
    return Path(*path.parts[:end]).resolve().joinpath(*path.parts[end:])
