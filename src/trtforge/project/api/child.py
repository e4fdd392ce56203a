"""Running the pipeline in a new interpreter, which passes its log and its error back as objects.

That interpreter neither imports the caller's script nor needs the caller's event loop.
"""

import logging
import os
import pickle
import signal
import subprocess
import sys
import traceback
from pathlib import Path

from trtforge.core.errors import TrtforgeError, for_users
from trtforge.core.logs import LEVEL, log
from trtforge.core.orphans import die_with_parent

# On the child's output, a pickle in hex follows this. Other lines are what the stages print.
MARK = "\0trtforge\0"


def run_pipeline(folder: Path, jobs: int | None, quiet: bool, last: str = "package") -> None:
    """Do what `trtforge run` does in a folder, up to a stage, and raise any error that it meets."""
    environment = {
        "ORT_DISABLE_TELEMETRY": "1",  # As the command sets it.
        **os.environ,
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        LEVEL: "WARNING" if quiet else "INFO",
    }
    error = None
    with subprocess.Popen(
        [sys.executable, "-P", "-m", __name__, str(os.getpid()), str(jobs or 0), last],
        cwd=folder,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        start_new_session=True,
    ) as process:
        try:
            for line in process.stdout or ():
                printed, mark, pickled = line.rstrip("\n").partition(MARK)
                if printed or not mark:
                    _show(logging.INFO, printed)
                if isinstance(sent := mark and pickle.loads(bytes.fromhex(pickled)), tuple):
                    _show(*sent)
                elif sent:
                    error = sent
        except BaseException:
            process.send_signal(signal.SIGINT)
            process.communicate()
            raise
    if code := process.returncode:
        raise error or TrtforgeError(f"the pipeline was ended from outside (status {code}).")


def _show(level: int, text: str) -> None:
    """Use the caller's logging if it is set up, since minutes of silence look like a hang."""
    if log.hasHandlers():
        log.log(level, text)
    else:
        print(f"warning: {text}" if level >= logging.WARNING else text, file=sys.stderr, flush=True)


def _send(message: tuple[int, str] | TrtforgeError) -> None:
    sys.stdout.write(f"{MARK}{pickle.dumps(message).hex()}\n")
    sys.stdout.flush()


class _Sender(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _send((record.levelno, record.getMessage()))


def _main(caller: int, jobs: int, last: str) -> None:
    die_with_parent(caller)
    log.setLevel(os.environ[LEVEL])
    log.handlers, log.propagate = [_Sender()], False
    try:
        from trtforge.project.run.cluster import Cluster
        from trtforge.project.run.command import run_project

        run_project(Cluster(jobs), force=False, redo=[], last=last)
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        if os.environ.get("TRTFORGE_TRACEBACK"):
            traceback.print_exc()
        _send(for_users(error))
        sys.exit(1)


if __name__ == "__main__":
    _main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
