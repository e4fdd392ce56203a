"""Which kind of data a `data` value names."""

from pathlib import Path
from typing import Literal

from trtforge.core import usercode
from trtforge.core.errors import TrtforgeError, nearest
from trtforge.core.inputs import existing, existing_file, is_yolo_dataset

Kind = Literal[
    "photos", "random", "loader", "images", "audio", "arrays", "polygraphy", "text", "numbers"
]
PHOTOS = "sample:photos"
PHOTOS_LIBRARY = "scikit-image"
"""The photos are files of this package, and none of its code runs."""
GENERATED: dict[str, Kind] = {PHOTOS: "photos", "sample:random": "random"}
SUFFIXES: dict[str, Kind] = {".npy": "arrays", ".npz": "arrays", ".json": "polygraphy"}
SUFFIXES |= dict.fromkeys((".csv", ".jsonl", ".ndjson", ".parquet", ".tsv", ".txt"), "text")


def kind_of(data: str, any_file: bool = False) -> Kind:
    """Which reader a `data` value needs. With `any_file`, one of no known kind is text.

    Only the model shows whether a folder holds audio, or a table numbers: see `reader_kind`.
    """
    if data in GENERATED:
        return GENERATED[data]
    if data.startswith("sample:") or (data == "random" and not Path(data).exists()):
        raise TrtforgeError(f'there is no data called "{data}".', nearest(data, GENERATED))
    if usercode.is_reference(data):
        return "loader"
    if existing(data, "the data").is_dir():
        return "images"
    if (suffix := existing_file(data, "the data").suffix.lower()) not in SUFFIXES:
        if any_file:
            return "text"
        if is_yolo_dataset(data):
            raise TrtforgeError(
                f"{data} lists a YOLO data set, and the model is not known to find objects.",
                "Set `task`, such as `task: detection`. For a classifier, give a folder.",
            )
        raise TrtforgeError(
            f"the data {data} is of no known kind.",
            f"Give a folder of images or audio, a file that ends in {' '.join(SUFFIXES)}, or "
            "module:function.",
        )
    return SUFFIXES[suffix]
