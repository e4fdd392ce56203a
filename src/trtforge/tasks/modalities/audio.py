"""An audio clip to a model's inputs, in overlapping windows where it is long."""

import io
import math
import numbers
import os
import threading
from functools import cache, cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel

from trtforge.core.config.data import AudioPreprocess, Range
from trtforge.core.errors import TrtforgeError, explained
from trtforge.core.inputs import readable
from trtforge.core.records.preprocessing import Preprocessing
from trtforge.core.tensors import Array
from trtforge.tasks.item import Note, Window
from trtforge.tasks.modalities.decoded_size import check_expansion

SUFFIXES = {".aif", ".aiff", ".au", ".flac", ".mp3", ".oga", ".ogg", ".opus", ".sph", ".wav"}
LENGTHS = Range(min=4_000, opt=160_000, max=480_000)
"""In samples, unless `shapes` or the model's source says otherwise."""
# A window reads this share of its length on each side only for context.
CONTEXT = 1 / 6
LOWEST_RATE = 1000
"""In Hz. A lower rate is a fault in a header, and resampling would multiply the sound's size."""
DECODED_BYTES, RESAMPLED_BYTES = 4, 16
"""The memory that a sample takes in each of a file's channels, and then in the model's windows."""
_FIRST_USE = threading.Lock()


@cache
def _warm_up() -> None:
    """cffi makes each C type when it is first used, and aborts if two threads do that at once.

    So one thread first takes each way through soundfile: from memory, from a path, and to an error.
    """
    import soundfile

    soundfile.write(silence := io.BytesIO(), np.zeros(1), 8000, format="WAV")
    soundfile.read(io.BytesIO(silence.getvalue()), dtype="float32")
    try:
        soundfile.read(os.devnull)
    except soundfile.LibsndfileError as error:
        str(error)  # Its message comes from a further call.


def open_audio(item: Any, rate: int, note: Note) -> Array:
    """One channel at `rate`, from a path, bytes, floats at that rate, or (floats, rate)."""
    with explained("audio needs a decoder.", "Run: pip install soundfile soxr"):
        import soundfile  # noqa: F401 - a missing decoder is named before any file is blamed
        import soxr
    if isinstance(item, np.ndarray | tuple):
        name, (wave, own) = "the sound", _from_array(item, rate)
    else:
        source, name = readable(item, "a sound")
        name = f"the sound {name}"
        wave, own = _from_file(source, name, rate)
    if not wave.size or not np.isfinite(wave).all():
        raise TrtforgeError(f"{name} is empty, or holds values that are not finite.", "Replace it.")
    if wave.ndim == 2:
        if wave.shape[1] > 1:
            note("The channels were mixed into one in {}.")
        wave = wave.mean(1)
    if own != rate:
        note(f"The sound was resampled to {rate:,} Hz in {{}}.")
        wave = soxr.resample(wave, own, rate)
        if not wave.size:
            raise TrtforgeError(
                f"{name} has a rate of {own:,} Hz, and is shorter than a sample at {rate:,} Hz.",
                "Correct its rate.",
            )
    return wave


def _from_array(item: Any, rate: int) -> tuple[Array, float]:
    """In fp32 as a file's samples are, so that both forms give the same answer."""
    is_pair = isinstance(item, tuple) and len(item) == 2
    wave, own = item if is_pair else (item, rate)
    if not isinstance(wave, np.ndarray) or wave.dtype.kind != "f" or wave.ndim not in (1, 2):
        raise TrtforgeError(
            "a sound's array must hold floats, as [samples] or with channels.",
            "Give that array, or (array, rate).",
        )
    _check_rate(own, rate, "the sound")
    wave = wave.T if wave.ndim == 2 and wave.shape[0] < wave.shape[1] else wave
    return np.ascontiguousarray(wave, np.float32), own


def _from_file(source: Path | io.BytesIO, name: str, rate: int) -> tuple[Array, float]:
    """The samples and their rate, if the header shows that they fit in memory."""
    import soundfile

    with _FIRST_USE:
        _warm_up()
    size = source.stat().st_size if isinstance(source, Path) else len(source.getvalue())
    with (
        explained(f"cannot read {name}.", "Save it as WAV, FLAC, MP3 or Ogg."),
        soundfile.SoundFile(bytes(source) if isinstance(source, Path) else source) as file,
    ):
        _check_rate(file.samplerate, rate, name)
        seconds = file.frames / file.samplerate
        memory = file.frames * file.channels * DECODED_BYTES + int(seconds * rate) * RESAMPLED_BYTES
        check_expansion(f"{name} lasts {seconds:,.0f} s", size, memory, "Cut it into parts.")
        return file.read(file.frames, dtype="float32"), file.samplerate


def _check_rate(own: Any, rate: int, name: str) -> None:
    lowest = min(LOWEST_RATE, rate)
    if not (isinstance(own, numbers.Real) and lowest <= float(own) < math.inf):
        raise TrtforgeError(
            f"{name} has a rate of {own!r} Hz, and the lowest that is taken is {lowest:,} Hz.",
            "Give it its true sample rate, such as 16000.",
        )


class AudioMetadata(BaseModel):
    """What a model's source knows of how it takes audio."""

    features: bool = False
    """Whether it takes its processor's features, and not the waveform."""
    framing: tuple[int, int] | None = None
    """The length that gives one frame, and what each further frame takes."""
    longest: int | None = None
    """The samples that its processor keeps, where that pads or cuts every clip to one length."""


class AudioEncoder:
    """Turns audio into a model's inputs."""

    def __init__(self, preprocessing: Preprocessing, processor_folder: Path) -> None:
        self.preprocessing, self._folder = preprocessing, processor_folder
        self.audio = preprocessing.audio or AudioPreprocess()

    def windows(self, item: Any, note: Note) -> list[Window]:
        """Each says which share of its length, from and to, is its own to transcribe."""
        wave, span = open_audio(item, self.audio.sample_rate, note), self.preprocessing.sizes[0]
        steps = self._features(wave) if self._metadata.features else wave
        if len(steps) <= span.max:
            return [self._window(steps, 0, len(steps), note)]
        note("The sound is longer than `shapes` allows, and was run in overlapping windows, in {}.")
        last = len(steps) - span.max
        starts = [*range(0, last, max(1, span.max - 2 * int(CONTEXT * span.max))), last]
        joins = [0, *((a + span.max + b) // 2 for a, b in pairwise(starts))]
        return [
            self._window(steps[start : start + span.max], begin - start, end - start, note)
            for start, begin, end in zip(starts, joins, [*joins[1:], len(steps)], strict=True)
        ]

    def clip(self, item: Any, note: Note, length: int | None = None) -> Window:
        """One window for a whole clip, cut if it is too long. With `length`, of just that size."""
        rate, longest = self.audio.sample_rate, self._metadata.longest
        wave = open_audio(item, rate, note)
        if longest and len(wave) > longest:
            note(f"The model's processor keeps only the first {longest / rate:.3g} s of {{}}.")
        steps = self._features(wave) if self._metadata.features else wave
        if len(steps) > (most := length or self.preprocessing.sizes[0].max):
            seconds = len(wave) / rate * most / len(steps)
            note(f"The audio was cut to {seconds:.3g} s, the most that `shapes` allows, in {{}}.")
        return Window(self._window(steps[:most], 0, 0, note, length).arrays)

    def _window(
        self, steps: Array, begin: int, end: int, note: Note, length: int | None = None
    ) -> Window:
        (name, *masks), count = self.preprocessing.inputs, len(steps)
        if self.audio.normalize:
            steps = (steps - steps.mean()) / np.sqrt(steps.var() + 1e-7)
        length = length or self.preprocessing.padded_length(count)
        if length > count and not masks:
            note("Silence was added to reach `shapes`, and the model has no mask for it, in {}.")
        padded = np.zeros((1, length, *steps.shape[1:]), np.float32)
        padded[0, :count] = steps
        mask = (np.arange(length) < count).astype(np.int64)[None]
        shares = [begin / length, end / length]
        if length > count and self._metadata.framing:  # No frame that lies in the padding.
            first, stride = self._metadata.framing
            own, whole = (max(1, (each - first) // stride + 1) for each in (count, length))
            shares[1] = own / whole
        padded = padded[:, None] if self.preprocessing.has_channel_axis else padded
        return Window({name: padded} | dict.fromkeys(masks, mask), shares)

    @cached_property
    def _metadata(self) -> AudioMetadata:
        return AudioMetadata(**self.preprocessing.metadata)

    def _features(self, wave: Array) -> Array:
        found = self._extractor(wave, sampling_rate=self.audio.sample_rate)
        steps = np.asarray(found[self.preprocessing.inputs[0]], np.float32)[0]
        if self._metadata.longest:
            return steps
        return steps[: int(np.sum(np.asarray(found.get("attention_mask", len(steps)))))]

    @cached_property
    def _extractor(self) -> Any:
        with explained("cannot load the model's processor.", "Run: pip install transformers"):
            from transformers import AutoFeatureExtractor

            return AutoFeatureExtractor.from_pretrained(self._folder, trust_remote_code=False)
