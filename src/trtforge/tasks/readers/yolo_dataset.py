"""A data set in YOLO's format: a `data.yaml` that names its splits, and a text file an image.

Its key `download` holds a script or an address, and is never used.
"""

import json
import os
import random
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml

from trtforge.core.errors import TrtforgeError, explained, listed
from trtforge.core.inputs import existing_file, files_under, open_text
from trtforge.tasks.modalities.image_files import SUFFIXES
from trtforge.tasks.readers.name_lists import read_lines

FORM = "Give a YOLO data.yaml, with `val` for its images and `names` for its classes."


def read_yaml(file: Path) -> dict[str, Any]:
    """The keys of a `data.yaml`. Every value is read as text, so that a class may be called no."""
    with open_text(file) as stream, explained(f"cannot read {file}.", FORM):
        keys = yaml.load(stream, yaml.BaseLoader)
    if not isinstance(keys, dict):
        raise TrtforgeError(f"{file} holds no keys.", FORM)
    return {key: value for key, value in keys.items() if value not in ("", "null", "~", [])}


def class_names(keys: Mapping[str, Any], file: Path) -> dict[int, str]:
    """The names that such a file gives its class numbers. It may give none."""
    names = keys.get("names", [])
    with explained(f"cannot read `names` and `nc` in {file}.", "List the names, and count them."):
        if isinstance(names, str):
            raise ValueError("`names` is no list")
        pairs = names.items() if isinstance(names, Mapping) else enumerate(names)
        found = {int(number): name.strip() or str(number) for number, name in pairs}
        if found and float(keys.get("nc", len(found))) != len(found):
            raise ValueError(f"`nc` is {keys['nc']}, and there are {len(found)} names")
    return found


def label_file(image: Path) -> Path:
    """The file of an image's labels: the last folder `images` in its path becomes `labels`."""
    for parts in (list(image.parts), list(image.absolute().parts)):
        if "images" in parts[:-1]:
            parts[len(parts) - 2 - parts[-2::-1].index("images")] = "labels"
            return Path(*parts).with_suffix(".txt")
    return image.with_suffix(".txt")


class YoloDataset:
    """The splits of one `data.yaml`."""

    def __init__(self, file: str | Path) -> None:
        self.file = existing_file(file, "the data")
        self.keys = read_yaml(self.file)
        self.keys.setdefault("val", self.keys.get("validation"))
        if not self.keys["val"]:
            raise TrtforgeError(f"{self.file} has no `val`.", FORM)
        self.skipped: set[Path] = set()
        """The files of the splits that have been listed, and are no images or labels."""

    @cached_property
    def root(self) -> Path:
        """The folder that the splits' paths start from: the first in which `val` is found."""
        roots = list(dict.fromkeys(self._roots()))
        for root in roots:
            if all(path.exists() for path in self._paths("val", root)):
                return root
        tried = (path for root in roots for path in self._paths("val", root) if not path.exists())
        raise TrtforgeError(
            f"cannot find the `val` images of {self.file}. They are not at {listed(tried)}.",
            "Correct its `path` or `val`. trtforge never runs its `download`.",
        )

    @cached_property
    def evaluation(self) -> list[Path]:
        """The images of `val`."""
        if not (images := self._images("val")):
            raise TrtforgeError(
                f"the `val` split of {self.file} holds no images.",
                f"They end in {' '.join(sorted(SUFFIXES))}.",
            )
        return images

    def calibration(self, count: int, seed: int) -> list[Path]:
        """Up to so many images of `train` that are not in `val`. There may be none."""
        if not (count and all(path.exists() for path in self._paths("train", self.root))):
            return []
        images = sorted({*self._images("train")} - {*self.evaluation})
        return sorted(random.Random(seed).sample(images, min(count, len(images))))

    def files(self, calibration_count: int, seed: int) -> list[Path]:
        """All that is read of it. Of `train`, which may be vast, that is only what calibrates."""
        splits = [path for split in ("val", "train") for path in self._paths(split, self.root)]
        images = [*self.evaluation, *self.calibration(calibration_count, seed)]
        # A split's own folder stands for its files, and shows one that is added.
        folders = [path for path in self._paths("val", self.root) if path.is_dir()]
        folders += [label_file(folder / "any").parent for folder in folders]
        found = [self.file, *(path for path in splits if path.is_file()), *folders]
        for file in (*images, *map(label_file, self.evaluation)):
            found += [] if any(map(file.is_relative_to, folders)) else [file]
        return [path for path in dict.fromkeys(found) if path.exists()]

    def name_of(self, image: Path) -> str:
        """What the report calls an image."""
        return Path(os.path.relpath(image, self.root)).as_posix()

    def _roots(self) -> Iterator[Path]:
        """Where Ultralytics looks, and then beside the file, for a data set that has moved."""
        if given := self.keys.get("path"):
            path = _as_path(given, self.file)
            yield path
            config = os.environ.get("YOLO_CONFIG_DIR") or os.environ.get("XDG_CONFIG_HOME")
            settings = Path(config or Path.home() / ".config") / "Ultralytics/settings.json"
            with suppress(OSError, ValueError, KeyError):
                yield Path(json.loads(settings.read_bytes())["datasets_dir"]) / path
            yield self.file.parent / path
            yield self.file.parent / path.name
        yield self.file.parent

    def _paths(self, split: str, root: Path) -> list[Path]:
        given, found = self.keys.get(split, []), []
        for each in given if isinstance(given, list) else [given]:
            path = _as_path(each, self.file)
            # Roboflow writes ../valid/images for a folder that lies beside the file.
            if path.parts[:1] == ("..",) and not (root / path).exists():
                path = Path(*path.parts[1:])
            found.append(Path(os.path.normpath(root / path)))
        return found

    def _images(self, split: str) -> list[Path]:
        files: list[Path] = []
        for path in self._paths(split, self.root):
            files += files_under(path) if path.is_dir() else self._listed(path, split == "val")
        self.skipped.update(f for f in files if f.suffix.lower() not in (*SUFFIXES, ".txt"))
        return sorted({file for file in files if file.suffix.lower() in SUFFIXES})

    def _listed(self, file: Path, needs_all: bool) -> Iterator[Path]:
        """The images that a text file names. One that starts with ./ lies beside that file."""
        for number, line in enumerate(read_lines(file), 1):
            if not (text := line.strip()):
                continue
            starts = [file.parent] if text.startswith("./") else [Path(), self.root, file.parent]
            options = (Path(os.path.normpath(start / _as_path(text, file))) for start in starts)
            if image := next((each for each in options if each.is_file()), None):
                yield image
            elif needs_all:
                raise TrtforgeError(
                    f"{file}, line {number}: there is no image {text}.",
                    "Correct the line, or remove it.",
                )


def _as_path(value: Any, file: Path) -> Path:
    if not isinstance(value, str):
        raise TrtforgeError(f"{file} has {value!r} in place of a path.", FORM)
    return Path(value.replace("\\", "/")).expanduser()
