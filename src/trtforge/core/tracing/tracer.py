"""A process that logs the paths which its parent, and all that the parent starts, give to Linux.

It uses ptrace, as strace does, which needs no privileges and sees native code and child processes
alike. It only looks, and if it dies they go on untraced. The numbers here are those of x86-64.
"""

import ctypes
import errno
import os
import signal
import sys
from contextlib import suppress

from trtforge.core.orphans import die_with_parent
from trtforge.core.tracing.accesses import (
    LOOK,
    READ,
    UNTRACED,
    UPDATE,
    WRITE,
    Access,
    append,
    kind_of_open,
    observe,
    stamp_of,
)

# The parent speaks to the tracer by asking Linux about these paths, which do not exist.
STOP = "/proc/trtforge/stop"
SKIP_LISTING = "/proc/trtforge/skip-listing"
DONE = "done"

GETREGS, DETACH, SYSCALL, SEIZE, INTERRUPT, LISTEN = 12, 17, 24, 0x4206, 0x4207, 0x4208
# TRACESYSGOOD, which marks the stops at system calls, and TRACEFORK, VFORK, CLONE and EXEC.
OPTIONS = 0x1F
SYSCALL_STOP, EVENT_STOP, WAIT_FOR_THREADS = signal.SIGTRAP | 0x80, 128, 0x40000000
STOP_SIGNALS = (signal.SIGSTOP, signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU)
# Indices into `user_regs_struct`.
REGISTER_COUNT, RESULT, NUMBER, ARGUMENTS = 27, 10, 15, (14, 13, 12, 7)
AT_FDCWD, PATH_MAX = -100, 4096

OPEN, OPEN_HOW, MAKE_FOLDER = "open", "open_how", "mkdir"
# For each path that a system call takes: its use, the argument that holds the folder from which it
# starts, and its own argument. The flags of an open come next.
CALLS: dict[int, list[tuple[str, int | None, int]]] = {
    2: [(OPEN, None, 0)],  # open
    257: [(OPEN, 0, 1)],  # openat
    437: [(OPEN_HOW, 0, 1)],  # openat2
    59: [(READ, None, 0)],  # execve
    322: [(READ, 0, 1)],  # execveat
    4: [(LOOK, None, 0)],  # stat
    6: [(LOOK, None, 0)],  # lstat
    21: [(LOOK, None, 0)],  # access
    89: [(LOOK, None, 0)],  # readlink
    262: [(LOOK, 0, 1)],  # newfstatat
    267: [(LOOK, 0, 1)],  # readlinkat
    269: [(LOOK, 0, 1)],  # faccessat
    332: [(LOOK, 0, 1)],  # statx
    439: [(LOOK, 0, 1)],  # faccessat2
    76: [(WRITE, None, 0)],  # truncate
    84: [(WRITE, None, 0)],  # rmdir
    85: [(WRITE, None, 0)],  # creat
    87: [(WRITE, None, 0)],  # unlink
    263: [(WRITE, 0, 1)],  # unlinkat
    83: [(MAKE_FOLDER, None, 0)],  # mkdir
    258: [(MAKE_FOLDER, 0, 1)],  # mkdirat
    88: [(LOOK, None, 0), (WRITE, None, 1)],  # symlink
    266: [(LOOK, None, 0), (WRITE, 1, 2)],  # symlinkat
    86: [(UPDATE, None, 0), (WRITE, None, 1)],  # link
    265: [(UPDATE, 0, 1), (WRITE, 2, 3)],  # linkat
    82: [(WRITE, None, 0), (WRITE, None, 1)],  # rename
    264: [(WRITE, 0, 1), (WRITE, 2, 3)],  # renameat
    316: [(WRITE, 0, 1), (WRITE, 2, 3)],  # renameat2
}

_ptrace = ctypes.CDLL(None, use_errno=True).ptrace
_ptrace.argtypes = [ctypes.c_long] * 4


class Tracer:
    """Follows a process until it says STOP, and what it started meanwhile until that ends."""

    def __init__(self, parent: int, log: int) -> None:
        self._tasks, self._log = f"/proc/{parent}/task", log
        self._registers = (ctypes.c_long * REGISTER_COUNT)()
        self._traced: set[int] = set()
        self._skipping: set[int] = set()
        self._logged: set[tuple[str, str, str]] = set()
        self._stopping = False
        self._leaving: set[int] = set()

    def attach(self) -> None:
        """Start to trace each of the parent's threads. Raises OSError if Linux refuses."""
        while threads := self._threads() - self._traced:
            for thread in sorted(threads):
                # A later thread may have ended, or have been attached with the one that started it.
                if _ptrace(SEIZE, thread, 0, OPTIONS) and not self._traced:
                    raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
                _ptrace(INTERRUPT, thread, 0, 0)
                self._traced.add(thread)

    def follow(self) -> None:
        """Let the traced threads go on from each stop, until there are none."""
        with suppress(ChildProcessError):
            while True:
                thread, status = os.waitpid(-1, WAIT_FOR_THREADS)
                if os.WIFSTOPPED(status):
                    self._resume(thread, os.WSTOPSIG(status), event=status >> 16)
                else:
                    self._forget(thread)

    def _resume(self, thread: int, number: int, event: int) -> None:
        self._traced.add(thread)
        if number == SYSCALL_STOP:
            self._examine(thread)
        delivered = 0 if event or number == SYSCALL_STOP else number
        if self._stopping and os.access(f"{self._tasks}/{thread}", os.F_OK):
            _ptrace(DETACH, thread, 0, delivered)
            self._forget(thread)
        elif event == EVENT_STOP and number in STOP_SIGNALS:  # It stays stopped, as for Ctrl-Z.
            _ptrace(LISTEN, thread, 0, 0)
        else:
            _ptrace(SYSCALL, thread, 0, delivered)

    def _forget(self, thread: int) -> None:
        self._traced.discard(thread)
        if thread in self._leaving:
            self._leaving.remove(thread)
            if not self._leaving:
                print(DONE, flush=True)

    def _examine(self, thread: int) -> None:
        registers = self._registers
        if _ptrace(GETREGS, thread, 0, ctypes.addressof(registers)):
            return  # It has just been killed.
        is_entering = registers[RESULT] == -errno.ENOSYS
        if not is_entering or registers[NUMBER] not in CALLS:
            return
        arguments = [registers[index] for index in ARGUMENTS]
        for use, folder_at, path_at in CALLS[registers[NUMBER]]:
            try:
                given = os.fsdecode(_read(thread, arguments[path_at], PATH_MAX).partition(b"\0")[0])
                if use == OPEN:
                    use = kind_of_open(arguments[path_at + 1] & 0xFFFFFFFF)
                elif use == OPEN_HOW:
                    flags = _read(thread, arguments[path_at + 1], 4)
                    use = kind_of_open(int.from_bytes(flags, "little"))
                folder = AT_FDCWD if folder_at is None else ctypes.c_int(arguments[folder_at]).value
                self._note(thread, use, given, folder)
            except PermissionError as error:  # The process has shut itself off from tracers.
                append(self._log, Access(UNTRACED, "", False, None, error.strerror))
            except (OSError, OverflowError):  # A bad address or descriptor, so the call fails too.
                continue

    def _note(self, thread: int, use: str, given: str, folder: int) -> None:
        if given == STOP:
            return self._stop()
        if given == SKIP_LISTING:
            return self._skipping.add(thread)
        if not given:  # The call is about a descriptor, whose opening has been logged.
            return
        if thread in self._skipping and use == READ:
            return self._skipping.remove(thread)
        path, is_relative = given, not given.startswith("/")
        if is_relative:
            start = "cwd" if folder == AT_FDCWD else f"fd/{folder}"
            path = f"{os.readlink(f'/proc/{thread}/{start}')}/{given}"  # noqa: PTH115
        stamp = stamp_of(path)
        is_repeat = (use, path, str(stamp)) in self._logged
        if is_repeat or (use == MAKE_FOLDER and stamp):
            return
        self._logged.add((use, path, str(stamp)))
        kind = WRITE if use == MAKE_FOLDER else use
        append(self._log, observe(kind, path, is_relative and folder == AT_FDCWD))

    def _stop(self) -> None:
        self._stopping = True
        # A thread can be let go only at a stop, and one that sleeps would not come to any.
        threads = self._threads() & self._traced
        self._leaving = {thread for thread in threads if _ptrace(INTERRUPT, thread, 0, 0) == 0}

    def _threads(self) -> set[int]:
        return set(map(int, os.listdir(self._tasks)))  # noqa: PTH208 - pathlib loads slowly


def _read(thread: int, address: int, most: int) -> bytes:
    memory = os.open(f"/proc/{thread}/mem", os.O_RDONLY)
    try:
        return os.pread(memory, most, address)
    finally:
        os.close(memory)


def main() -> None:
    """Attach once the parent writes a line, and answer DONE or why that failed."""
    parent, log = int(sys.argv[1]), os.open(sys.argv[2], os.O_WRONLY | os.O_APPEND)
    die_with_parent(parent)
    tracer = Tracer(parent, log)
    sys.stdin.readline()
    try:
        tracer.attach()
    except OSError as error:
        return print(error.strerror, flush=True)
    print(DONE, flush=True)
    tracer.follow()
