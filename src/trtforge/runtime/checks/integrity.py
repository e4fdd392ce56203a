"""A bundle's checksums, in the form that `sha256sum --check` reads."""

import json
from pathlib import Path
from typing import Any

from trtforge.core.errors import TrtforgeError, explained
from trtforge.core.stored import sha256

CHECKSUMS = "SHA256SUMS"
RECORD = "bundle.json"
WAY_OUT = "The bundle is damaged. Copy it again."


def read_record(bundle: Path) -> dict[str, Any]:
    """`bundle.json`, as it is stored."""
    if not (bundle / RECORD).exists():
        raise TrtforgeError(
            f"{bundle} is an engine's folder, and not a bundle.",
            "Bundles are in models/package/bundles. To run arrays here, use trtforge.Engine.",
        )
    return json.loads((bundle / RECORD).read_bytes())


def write_checksums(bundle: Path) -> None:
    """List every file of a bundle, with its checksum."""
    names = sorted(file.relative_to(bundle) for file in bundle.rglob("*") if file.is_file())
    (bundle / CHECKSUMS).write_bytes(b"".join(_line(bundle, name.as_posix()) for name in names))


def check_bundle(folder: Path, manifest: str = "manifest.json") -> None:
    """A folder that is no bundle passes: its manifest holds the engine's checksum."""
    if not any((folder / name).exists() for name in (CHECKSUMS, RECORD)):
        return
    with explained(f"cannot check the bundle {folder}.", WAY_OUT):
        lines = (folder / CHECKSUMS).read_bytes().splitlines(keepends=True)
        names = [line[66:-1].decode() for line in lines]
        for name, line in zip(names, lines, strict=True):
            if line != _line(folder, name):
                raise TrtforgeError(f"{folder / name} does not match its checksum.", WAY_OUT)
    if not {RECORD, manifest} <= set(names):
        raise TrtforgeError(f"{folder / CHECKSUMS} is cut short.", WAY_OUT)


def _line(bundle: Path, name: str) -> bytes:
    return f"{sha256(bundle / name)}  {name}\n".encode()
