"""Sound for a model that reads a fixed stretch at a time, and writes what it reads in a loop."""

from collections.abc import Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from trtforge.core.tensors import Array

MEL_FILTERS = "mel_filters.npy"
RANGE = 8  # In powers of ten, below the loudest value.
SEARCHED_SHARE, PAUSE_SHARE = 4, 150  # Of a window: its last 7.5 s and 0.2 s, if it has 30.


class Spectrum:
    """Whisper's log-mel features."""

    def __init__(self, filters: Array, hop: int) -> None:
        self.filters, self.hop = np.asarray(filters, np.float32), hop
        self.taper = np.hanning(2 * len(filters) - 1)[:-1].astype(np.float32)

    def __call__(self, wave: Array, length: int) -> Array:
        """As [bands, frames], with silence up to `length`. Frames of silence are not computed."""
        size, count = len(self.taper), length // self.hop
        padded = np.pad(np.pad(wave, (0, length - len(wave))), size // 2, "reflect")
        heard = min(count, (len(wave) + size) // self.hop + 1)
        waves = np.fft.rfft(sliding_window_view(padded, size)[:: self.hop][:heard] * self.taper)
        power = np.zeros((count, self.filters.shape[1]), np.float32)
        power[:heard] = (waves.real**2 + waves.imag**2) @ self.filters
        logs = np.log10(np.maximum(power.T, 1e-10))
        return np.ascontiguousarray((np.maximum(logs, logs.max() - RANGE) + 4) / 4)


def stretches(wave: Array, length: int) -> Iterator[Array]:
    """Pieces of at most `length`, each ending at the quietest moment of its last quarter."""
    pause, first = max(1, length // PAUSE_SHARE), length - length // SEARCHED_SHARE
    while len(wave) > length:
        energy = np.cumsum(wave[first:length].astype(np.float64) ** 2)
        end = first + int(np.argmin(energy[pause:] - energy[:-pause])) + pause // 2
        yield wave[:end]
        wave = wave[end:]
    yield wave
