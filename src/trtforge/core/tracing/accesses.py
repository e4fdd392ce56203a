"""The log of file accesses, which has a line of JSON for each.

The tracer starts for every call of the user's function, so this imports little.
"""

import hashlib
import json
import os
import stat
from collections import namedtuple
from contextlib import suppress

LOOK, READ, LIST = "look", "read", "list"
UPDATE, WRITE, APPEND = "update", "write", "append"
UNTRACED = "untraced"
LARGEST_HASHED = 64 * 2**20

Access = namedtuple("Access", ["kind", "path", "is_relative", "stamp", "content"])
Access.__doc__ = """One use of a path, with what was there just before it.

LOOK only asks about the path, as `stat` does, and UPDATE opens it to both read and write.
`path` is absolute, and `is_relative` says whether the program gave it so. `content` is the names
in a folder that is listed, or the checksum of a small file that is open for updating.
UNTRACED is no access: it says that some may be missing, and has the reason as its `content`.
"""


def stamp_of(path: str | os.PathLike[str], follow_links: bool = True) -> list[int] | None:
    """Numbers that change when a file is written or replaced, even if it is then put back."""
    try:
        status = os.stat(path, follow_symlinks=follow_links)  # noqa: PTH116 - pathlib loads slowly
    except (OSError, ValueError):
        return None
    kind = stat.S_IFMT(status.st_mode)
    return [kind, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def kind_of_open(flags: int) -> str:
    """What opening a file with these flags is for."""
    mode = flags & os.O_ACCMODE
    if flags & os.O_PATH or flags & os.O_TMPFILE == os.O_TMPFILE:
        return LOOK
    if mode == os.O_RDONLY:
        return READ
    if flags & os.O_APPEND:
        return APPEND
    return WRITE if mode == os.O_WRONLY or flags & (os.O_TRUNC | os.O_EXCL) else UPDATE


def observe(kind: str, path: str, is_relative: bool) -> Access:
    """Describe an access that is about to happen. To open a folder is to list it."""
    stamp = stamp_of(path)
    content: list[str] | str | None = None
    with suppress(OSError):
        if stamp and kind == READ and stat.S_ISDIR(stamp[0]):
            kind, content = LIST, sorted(os.listdir(path))  # noqa: PTH208
        elif stamp and kind == UPDATE and stat.S_ISREG(stamp[0]) and stamp[2] <= LARGEST_HASHED:
            with open(path, "rb") as file:  # noqa: PTH123
                content = hashlib.file_digest(file, "sha256").hexdigest()
    return Access(kind, path, is_relative, stamp, content)


def append(log: int, access: Access) -> None:
    """Add a line to the log, which several processes may have open for appending."""
    os.write(log, json.dumps(access).encode() + b"\n")


def parse(lines: bytes) -> list[Access]:
    """The accesses in a log, in order. A last line that is still being written is left out."""
    return [Access(*json.loads(line)) for line in lines.split(b"\n")[:-1]]
