"""`trtforge.frames`: the frames of a video file, read with PyAV."""

import math
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from trtforge.core.errors import TrtforgeError, explained
from trtforge.core.inputs import existing_file
from trtforge.core.logs import log
from trtforge.core.tensors import Array
from trtforge.runtime.engine import Device, gpu_number
from trtforge.runtime.gpu import cuda
from trtforge.runtime.gpu.pixels import GpuImage

# The shares of red and blue in luma, in ten-thousandths, by FFmpeg's number for a colour space.
LUMA_SHARES = {1: (2126, 722), 4: (3000, 1100), 7: (2120, 870), 9: (2627, 593), 10: (2627, 593)}
BT601 = (2990, 1140)  # What FFmpeg takes any other for.
FULL_RANGE = 2
MICROSECONDS = 1e6
MOST_BETWEEN_PACKETS = 256  # Bytes. Past that, FFmpeg has skipped what it could not read.
NV12_FORMATS = ("yuv420p", "yuvj420p", "nv12")  # The GPU's decoder gives these as NV12.


def frames(path: str | os.PathLike[str], *, device: Device | None = None) -> Iterator[Any]:
    """Read a video file, for `Predictor.stream`.

    Args:
        path: The file.
        device: The number of the GPU that decodes it, or "cpu". By default that is the first GPU,
            if there is one. The CPU decodes any video that the GPU cannot.

    Yields:
        Each frame, upright, as uint8 RGB pixels `[height, width, 3]`: a DLPack tensor from the
        GPU, or a NumPy array from the CPU. `np.asarray` makes an array of either.

    Raises:
        TrtforgeError: If the file is no video, or when its frames reach a damaged place.
    """
    with explained("reading a video needs PyAV.", "Install the extra: video."):
        import av  # noqa: F401
    if not isinstance(path, str | os.PathLike) or "://" in os.fspath(path):
        raise TrtforgeError(
            "frames takes the path of a video file.",
            "For a camera or a network stream, give `stream` a generator of your own.",
        )
    file = existing_file(os.fspath(path), "the video")
    gpu = _first_gpu() if device is None else gpu_number(device)
    if gpu is not None:
        cuda.find_gpu(gpu)
    with _reading(file), _open(file) as container:
        suits_gpu = _video_stream(container).codec_context.pix_fmt in NV12_FORMATS
    return _frames(file, gpu if suits_gpu else None)


def _first_gpu() -> int | None:
    with suppress(cuda.NoGpuError):
        cuda.find_gpu()
        return cuda.DEVICE
    return None


def _reading(file: Path) -> Any:
    return explained(f"cannot read the video {file}.", "Check that it plays, or convert it.")


def _open(file: Path, **options: Any) -> Any:
    """As a local file only, so that neither its name nor a playlist in it can reach a network."""
    import av

    if int(av.__version__.split(".")[0]) < 19:  # Python 3.11's. It refuses a title in Latin-1.
        options["metadata_errors"] = "ignore"
    local = {"protocol_whitelist": "file"}
    return av.open(f"file:{file}", container_options=local, **options)


def _video_stream(container: Any) -> Any:
    if (stream := container.streams.best("video")) is None:
        raise ValueError("it holds no video")
    return stream


def _frames(file: Path, gpu: int | None) -> Iterator[Any]:
    with _reading(file):
        if gpu is not None:
            on_gpu = _on_gpu(file, gpu)
            try:
                first = next(on_gpu)
            except Exception as error:
                log.warning(f"The CPU decodes {file}, since the GPU cannot: {error}")
            else:
                yield first
                yield from on_gpu
                return
        with _open(file) as container:
            _video_stream(container).thread_type = "AUTO"
            yield from map(_host_converter(), _decoded(container, file))


def _on_gpu(file: Path, gpu: int) -> Iterator[Any]:
    from av.codec.hwaccel import HWAccel

    context: dict[str, Any] = {"primary_ctx": "0", "current_ctx": "1"}
    with cuda.Using(gpu):
        decoder = HWAccel("cuda", str(gpu), options=context, is_hw_owned=True)
        container = _open(file, hwaccel=decoder)
    with container:
        on_host = _host_converter()
        for frame in _decoded(container, file):
            yield _gpu_pixels(frame, gpu) if frame.format.name == "cuda" else on_host(frame)


def _decoded(container: Any, file: Path) -> Iterator[Any]:
    """FFmpeg conceals damage, and takes a file that is cut short for a shorter video."""
    stream, progress, is_damaged = _video_stream(container), _Progress(container), False
    for packet in container.demux():
        progress.add(packet)
        for frame in packet.decode() if packet.stream.index == stream.index else ():
            if (frame.is_corrupt or packet.is_corrupt or progress.has_hole) and not is_damaged:
                is_damaged = True
                log.warning(f"{file} is damaged, so some of its frames may be wrong or missing.")
            yield frame
    if not progress.frames:
        raise ValueError("it holds no frame")
    if lack := progress.lack():
        log.warning(f"{file} holds {lack} that it lists.")


class _Progress:
    """How much of a file has been read. Matroska lists its length in seconds, and not in frames."""

    def __init__(self, container: Any) -> None:
        self._container, self._stream = container, _video_stream(container)
        self._is_matroska = "matroska" in container.format.name
        self.frames, self.has_hole = 0, False
        self._seconds, self._bytes = 0.0, 0

    def add(self, packet: Any) -> None:
        self.frames += bool(packet.size) and packet.stream.index == self._stream.index
        if not self._is_matroska or packet.pts is None or packet.pos is None:
            return
        start = float(packet.pts * packet.time_base)
        has_skipped = self._bytes and packet.pos - self._bytes > MOST_BETWEEN_PACKETS
        self.has_hole |= bool(has_skipped and start > self._seconds)
        end = start + float((packet.duration or 0) * packet.time_base)
        self._seconds, self._bytes = max(self._seconds, end), packet.pos + packet.size

    def lack(self) -> str | None:
        """Return how much there was of how much, if the file ended early."""
        if self.frames < self._stream.frames:
            return f"{self.frames:,} of the {self._stream.frames:,} frames"
        listed = (self._container.duration or 0) / MICROSECONDS if self._is_matroska else 0
        if listed - self._seconds > 2 * self._seconds / self.frames:
            return f"{self._seconds:.1f} of the {listed:.1f} seconds"
        return None


def _orientation(frame: Any) -> tuple[int, bool]:
    """Return the counterclockwise quarter turns, and whether a mirroring follows them.

    A phone stores its video as the sensor lies, with a matrix beside it.
    """
    if (stored := frame.side_data.get("DISPLAYMATRIX")) is None:
        return 0, False
    a, b, _, c, d, *_ = np.frombuffer(stored, np.int32).tolist()
    is_mirrored = a * d < b * c
    return round(math.atan2(-b, -a if is_mirrored else a) / (math.pi / 2)) % 4, is_mirrored


def _host_converter() -> Callable[[Any], Array]:
    """One reformatter serves all the frames, since setting one up costs more than using it."""
    from av.video.reformatter import VideoReformatter

    reformatter = VideoReformatter()

    def convert(frame: Any) -> Array:
        pixels = reformatter.reformat(frame, format="rgb24").to_ndarray()
        turns, is_mirrored = _orientation(frame)
        turned = np.rot90(pixels, turns)
        return np.ascontiguousarray(turned[:, ::-1] if is_mirrored else turned)

    return convert


def _gpu_pixels(frame: Any, gpu: int) -> GpuImage:
    size, (turns, is_mirrored) = (frame.width, frame.height), _orientation(frame)
    if is_mirrored:
        raise ValueError("it is stored as its mirror image")
    image = GpuImage.empty(*(size[::-1] if turns % 2 else size), gpu)
    with cuda.Using(gpu):
        cuda.wait_for_default_stream()  # FFmpeg copies each frame out of the decoder on that one.
    planes = tuple(n for plane in frame.planes for n in (plane.buffer_ptr, plane.line_size))
    shares = LUMA_SHARES.get(frame.colorspace, BT601)
    image.fill("convert_nv12", planes, *size, turns, *shares, int(frame.color_range == FULL_RANGE))
    return image
