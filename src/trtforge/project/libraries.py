"""The third-party libraries that some source files import, by the names that pip knows."""

import functools
import importlib.util
import sys
from collections.abc import Collection, Iterable, Mapping
from importlib import metadata
from pathlib import Path

from trtforge.project.imports import imported_names
from trtforge.project.versions import versions

# Every library that a stage imports is in its key, but for these, which decide no result.
BYSTANDERS = {
    "dask": "counts cores",
    "diskcache": "stores bytes under a checksum",
    "distributed": "measures memory",
    "huggingface_hub": "downloads a commit that the key names",
    "pebble": "starts processes",
    "psutil": "measures memory",
    "pydantic": "checks settings and records",
    "pydantic_core": "checks settings and records",
    "rich": "draws progress bars",
    "triton_python_backend_utils": "is part of Triton, where a bundle's model imports it",
}
# Searching every installed library for a module takes a second, which these names save.
DISTRIBUTIONS = {
    "PIL": ["pillow"],
    "bidi": ["python-bidi"],
    "cuda": ["cuda-bindings", "cuda-core"],
    "google": ["protobuf"],
    "pynvml": ["nvidia-ml-py"],
    "ruamel": ["ruamel.yaml"],
    "yaml": ["pyyaml"],
}
# Some libraries leave the work to others, which no import of ours names.
DELEGATES = {
    "jiwer": ["rapidfuzz"],
    "keras": ["h5py"],
    "transformers": ["tokenizers"],
}


def imported_libraries(files: Iterable[Path], ignored: Collection[str] = ()) -> set[str]:
    """The installed libraries that these files import, leaving out the `ignored` modules."""
    modules = {name.partition(".")[0] for file in files for name in imported_names(file)}
    modules -= {*sys.stdlib_module_names, "trtforge", *ignored}
    return {library for module in modules for library in _providers(module)}


def versions_with_delegates(libraries: Collection[str]) -> dict[str, str]:
    """The versions of these libraries, and of those that do their work."""
    delegates = (name for library in libraries for name in DELEGATES.get(library, ()))
    return versions(sorted({*libraries, *delegates}))


@functools.cache
def _providers(module: str) -> list[str]:
    usual = DISTRIBUTIONS.get(module, [module.replace("_", "-")])
    if versions(usual):
        return usual
    if module not in sys.modules and importlib.util.find_spec(module) is None:
        return []
    return [name for name in _libraries_by_module().get(module, ()) if name]


@functools.cache
def _libraries_by_module() -> Mapping[str, list[str]]:
    return metadata.packages_distributions()
