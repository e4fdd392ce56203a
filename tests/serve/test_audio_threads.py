"""A process in which two threads meet their first sounds at once."""

import sys

import numpy as np
import pytest
import soundfile
from projects import command

# The collector can run at any allocation, and hand over the GIL. Each fork does so at another one.
TOGETHER = """import gc, itertools, os, pathlib, sys, threading
import soundfile, soxr
from trtforge import TrtforgeError
from trtforge.tasks.modalities.audio import open_audio

file = pathlib.Path(sys.argv[1])
item, found, held = file.read_bytes() if sys.argv[2] == "bytes" else file, [], []

def hear():
    try:
        found.append(len(open_audio(item, 16_000, print)))
    except TrtforgeError:
        found.append(0)

def interrupted_at(turn):
    other, count = threading.Thread(target=hear), itertools.count()

    def collecting(phase, _):
        if phase == "stop":
            held.extend([(n,) for n in range(50)] + [[], []])  # So that the next is due at once.
            if next(count) == turn:
                other.start()
                other.join(0.005)

    gc.collect()
    gc.callbacks.append(collecting)
    gc.set_threshold(1, 10**6)
    hear()
    gc.disable()
    if not other.ident:
        return 1
    other.join()
    return 0 if found == [int(sys.argv[3])] * 2 else 2

gc.freeze()
for turn in itertools.count():
    if not (child := os.fork()):
        os._exit(interrupted_at(turn))
    if status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
        sys.exit(status != 1 or turn < 10)
"""


@pytest.mark.parametrize(("form", "length"), [("path", 800), ("bytes", 800), ("path", 0)])
def test_two_threads_can_read_their_first_sounds_at_once(tmp_path, form, length):
    soundfile.write(file := tmp_path / "sound.flac", np.zeros(800), 16_000)
    if not length:
        file.write_text("This is no sound at all.")
    done = command(sys.executable, "-c", TOGETHER, file, form, length)
    assert done.returncode == 0, done.stdout
