"""Versioned JSON documents, checksums, and files that appear whole or not at all."""

import hashlib
import json
import os
import shutil
from pathlib import Path
from typing import ClassVar, Self

from pydantic import BaseModel, ConfigDict

from trtforge.core.errors import TrtforgeError, explained


class Document(BaseModel):
    """A stored record. Its file carries a `"schema"` number, and one past `SCHEMA` is refused."""

    model_config = ConfigDict(ser_json_inf_nan="null")

    SCHEMA: ClassVar[int] = 1
    FILE: ClassVar[str]

    def save(self, place: Path) -> None:
        """Write to a file, or to the usual file in a folder."""
        body = {"schema": self.SCHEMA, **json.loads(self.model_dump_json())}
        write_atomically(self._file(place), (json.dumps(body, indent=1) + "\n").encode())

    @classmethod
    def load(cls, place: Path) -> Self:
        """Read from a file, or from the usual file in a folder."""
        file = cls._file(place)
        with explained(f"cannot read {file}.", "Run `dvc repro` to make it again."):
            return cls.parse(file.read_bytes(), str(file))

    @classmethod
    def parse(cls, content: bytes, name: str) -> Self:
        """Read from bytes. `name` is for messages."""
        body = json.loads(content)
        if body["schema"] > cls.SCHEMA:
            raise TrtforgeError(
                f"{name} has format version {body['schema']}, and this trtforge reads up to "
                f"{cls.SCHEMA}.",
                "Upgrade trtforge.",
            )
        return cls.model_validate(body)

    @classmethod
    def _file(cls, place: Path) -> Path:
        return place if place.suffix == ".json" else place / cls.FILE


def write_atomically(file: Path, content: bytes) -> None:
    """Write a file that appears whole or not at all."""
    file.parent.mkdir(parents=True, exist_ok=True)
    partial = file.with_name(f".{file.name}.{os.getpid()}.partial")
    try:
        partial.write_bytes(content)
        partial.replace(file)
    finally:
        partial.unlink(missing_ok=True)


def copy_files(folder: Path, into: Path) -> None:
    """Copy the files that lie directly in a folder. The copies are writable."""
    for file in folder.iterdir():
        shutil.copyfile(file, into / file.name)


def sha256(content: Path | bytes) -> str:
    """The checksum of a file or of bytes, in hex."""
    if isinstance(content, bytes):
        return hashlib.sha256(content).hexdigest()
    with content.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def digest(value: object) -> str:
    """The checksum of anything that JSON can hold."""
    return sha256(json.dumps(value, sort_keys=True).encode())


def checksums(folder: Path) -> dict[str, str]:
    """Those of the files that lie directly in a folder."""
    return {file.name: sha256(file) for file in sorted(folder.iterdir()) if file.is_file()}
