"""The versions of installed libraries."""

import functools
from collections.abc import Iterable
from importlib import metadata


def versions(names: Iterable[str]) -> dict[str, str]:
    """Return the version of each of these libraries that is installed."""
    return {name: version for name in names if (version := _version(name))}


@functools.cache
def _version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return _version("onnxruntime-gpu") if name == "onnxruntime" else None
