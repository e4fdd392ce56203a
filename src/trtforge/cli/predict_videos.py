"""A video as an argument of `trtforge predict`: each of its frames is an item."""

from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trtforge.core.errors import TrtforgeError
from trtforge.runtime.engine import Device
from trtforge.serve.predictor import Predictor
from trtforge.serve.video import frames
from trtforge.tasks.item import Item
from trtforge.tasks.modalities.image_files import VIDEO_SUFFIXES


def is_video(item: Item) -> bool:
    """Return whether an item of a model that takes images is a video file."""
    return isinstance(item.value, Path) and item.value.suffix.lower() in VIDEO_SUFFIXES


def frame_answers(
    predictor: Predictor, video: Item, device: Device, min_score: float | None
) -> Iterator[tuple[Item, Any]]:
    """Yield each frame, whose `id` is its number, with its answer. An error ends the video."""
    waiting = deque[Item]()

    def source() -> Iterator[Any]:
        for number, frame in enumerate(frames(video.value, device=device)):
            waiting.append(Item(frame, video.name, id=number))
            yield frame

    try:
        for answer in predictor.stream(source(), errors="return", min_score=min_score):
            yield waiting.popleft(), answer
    except TrtforgeError as error:
        yield video, error
