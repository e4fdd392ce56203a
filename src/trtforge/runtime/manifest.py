"""The record kept beside each engine, and the checks made before the engine is loaded."""

import fnmatch
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

from pydantic import BaseModel

from trtforge.core.batching import Interface
from trtforge.core.config.recipe import Recipe
from trtforge.core.errors import TrtforgeError, UnsupportedError, explained
from trtforge.core.logs import log
from trtforge.core.records.hardware import TURING, BuildSettings, Gpu, Runtime
from trtforge.core.stored import Document, checksums, sha256
from trtforge.core.tensors import Shape

ENGINE = "model.engine"
REBUILD = "Run `dvc repro` on this machine to build it again."


def host_file(part: int, branch: object) -> str:
    """The name of one graph for ONNX Runtime."""
    return f"part_{part}.{branch}.onnx"


def kernels_file(part: int) -> str:
    """The name of a host part's program for our own kernels."""
    return f"part_{part}.kernels.json"


class Tensor(BaseModel):
    """The type and shape of an engine's output."""

    dtype: str
    shape: Shape
    """With -1 for a size that varies."""


class Manifest(Document):
    """What an engine takes and gives, how it was built, and its files' checksums."""

    SCHEMA: ClassVar[int] = 4
    FILE: ClassVar[str] = "manifest.json"

    model: str
    precision: str
    settings: BuildSettings
    interface: Interface
    batch_range: tuple[int, int]
    shapes: dict[str, tuple[Shape, Shape, Shape]]
    """Each input's min, opt and max shape."""
    outputs: dict[str, Tensor] = {}
    recipe: Recipe | None = None
    """What `auto` chose."""
    tf32: bool = True
    """Whether matmuls of fp32 tensors may round their operands to TF32."""
    environment: dict[str, str] = {}
    """Variables to set in a program that loads the engine without trtforge."""
    input_sha256: dict[str, str] = {}
    versions: dict[str, str] = {}
    sha256: dict[str, str] = {}
    """The engine's, and those of the other parts and the libraries beside it."""
    host_libraries: list[str] = []
    """Those of ONNX Runtime's custom operators, for the parts that run on the host."""
    engine_bytes: int | None = None
    build_seconds: float | None = None
    racing_norms: list[str] = []
    """The group norms that were respelled, since their kernel races at these shapes."""
    unsupported: str | None = None
    """Why there is no engine."""

    @property
    def built_precision(self) -> str:
        """The precision that the engine has, which for `auto` is its recipe's."""
        return self.recipe.precision if self.recipe else self.precision

    def engine_file(self, number: int) -> str:
        """The name of a part's engine."""
        is_first = all(part.runs_on == "host" for part in self.interface.parts[:number])
        return ENGINE if is_first else f"part_{number}.engine"

    def kernel_cache_name(self, file: str) -> str:
        """The name under which the compiled kernels of one engine file are kept."""
        return f"{self.model} {self.precision} {self.shapes} {file}"

    def host_files(self, number: int) -> list[str]:
        """A part's graphs for ONNX Runtime, which can run side by side."""
        return fnmatch.filter(self.sha256, host_file(number, "*"))

    def seal(self, folder: Path, onnxruntime_ops: Sequence[str]) -> None:
        """Once the parts are built: copy the libraries that they need, and note every checksum."""
        self.engine_bytes = sum(f.stat().st_size for f in folder.iterdir() if f.is_file())
        for_host = [Path(name) for name in onnxruntime_ops if self.interface.has_host_parts]
        for library in (*map(Path, self.settings.target.plugins), *for_host):
            shutil.copyfile(library, folder / library.name)
        self.host_libraries, self.sha256 = [each.name for each in for_host], checksums(folder)

    def plugins(self, folder: Path) -> list[Path]:
        """The plugin libraries beside the engine."""
        others = (name for name in self.sha256 if not name.endswith((".engine", ".onnx", ".json")))
        return [folder / name for name in others if name not in self.host_libraries]

    def read_engine(self, folder: Path) -> bytes:
        """The engine's bytes, once they and the files beside them match their checksums."""
        if self.unsupported:
            raise TrtforgeError(f"{folder} holds no engine.", self.unsupported)
        way_out = "Copy it again, or delete its folder and run `dvc repro`."
        with explained(f"cannot read the engine in {folder}.", way_out):
            serialized = (folder / ENGINE).read_bytes()
            for name, expected in self.sha256.items():
                if sha256(serialized if name == ENGINE else folder / name) != expected:
                    raise TrtforgeError(f"{folder / name} does not match its checksum.", way_out)
        return serialized

    def check_runtime(self, present: Runtime | None) -> None:
        """Refuse any runtime but the one that built the engine."""
        built = self.settings.target.runtime
        if not built.is_like(present):
            raise TrtforgeError(
                f"the engine was built with {built}, and this machine has "
                f"{present or 'no such runtime'}.",
                f"Run: pip install {built.name}=={built.version}",
                f"Or: {REBUILD}",
            )

    def check_gpu(self, present: Gpu) -> None:
        """Refuse a GPU that cannot run the engine, and warn of one that it was not tuned for."""
        if reason := present.lacks(self.built_precision):
            raise UnsupportedError(reason, "Use another precision on this GPU.")
        target = self.settings.target
        built = target.gpu
        if not built and target.turing != (present.capability == TURING):
            raise TrtforgeError(
                f"the engine was built for {'Turing' if target.turing else 'Ampere and later'} "
                f"cards, and this GPU is {present.name} ({present.compute_capability}).",
                REBUILD,
            )
        if (
            built
            and built.compute_capability == present.compute_capability
            and built.name != present.name
        ):
            log.warning(
                f"the engine was built and validated on {built.name}, and this GPU is "
                f"{present.name}. NVIDIA does not support that: it may be slower, fail or hang."
            )
        if built and built.compute_capability != present.compute_capability:
            raise TrtforgeError(
                f"the engine was built for {built.name} (compute capability "
                f"{built.compute_capability}), and this GPU is {present.name} "
                f"({present.compute_capability}).",
                REBUILD,
            )
