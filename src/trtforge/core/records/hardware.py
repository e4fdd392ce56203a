"""The hardware and runtime that an engine is built with and runs on."""

from collections.abc import Sequence
from typing import Literal, Self

from pydantic import BaseModel, Field

RuntimeName = Literal["tensorrt", "tensorrt-rtx"]
TURING = (7, 5)  # The oldest compute capability that either runtime supports.
LEAST_CAPABILITY = {"bf16": (8, 0), "int4": (8, 0), "fp8": (8, 9)}


class Gpu(BaseModel):
    """A graphics card, with its driver."""

    name: str
    compute_capability: str
    memory_mib: int
    driver: str

    @property
    def capability(self) -> tuple[int, ...]:
        """The compute capability, in a form that compares."""
        return tuple(map(int, self.compute_capability.split(".")))

    def lacks(self, precision: str) -> str | None:
        """Why this card cannot run a precision, by NVIDIA's support matrix, if it cannot."""
        least = LEAST_CAPABILITY.get(precision, TURING)
        if self.capability >= least:
            return None
        return (
            f"{precision} needs compute capability {least[0]}.{least[1]} or later, and "
            f"{self.name} has {self.compute_capability}."
        )

    @property
    def cuda_major(self) -> int:
        """The newest CUDA that the driver supports."""
        return int(self.driver.removeprefix("CUDA ").split(".")[0])


class Runtime(BaseModel):
    """One release of classic TensorRT or of TensorRT-RTX."""

    name: RuntimeName
    version: str

    @property
    def release(self) -> tuple[int, ...]:
        """The major and minor version."""
        return tuple(map(int, self.version.split(".")[:2]))

    @property
    def has_levels(self) -> bool:
        """TensorRT-RTX takes an optimisation level, and builds the same bytes at every one."""
        return self.name == "tensorrt"

    @property
    def takes_plugins(self) -> bool:
        """TensorRT-RTX has no way to add a plugin's layer to a network."""
        return self.name == "tensorrt"

    @property
    def has_8_bit_weights(self) -> bool:
        """Classic TensorRT documents weight-only quantisation for int4 alone."""
        return self.name == "tensorrt-rtx"

    def is_like(self, other: "Runtime | None") -> bool:
        """Whether the two load each other's engines. A `.post1` is the same library, repacked."""
        versions = {each.version.partition(".post")[0] for each in (self, other) if each}
        return other is not None and other.name == self.name and len(versions) == 1

    def __str__(self) -> str:
        return f"{'TensorRT-RTX' if self.name == 'tensorrt-rtx' else 'TensorRT'} {self.version}"


class Machine(BaseModel):
    """The CPU, the runtime and the GPU that a project runs on."""

    cpu: str
    runtime: Runtime
    gpu: Gpu | None
    """The GPU, if there is one and the runtime accepts it."""
    no_gpu_reason: str = ""
    gpu_refused: bool = False

    def target(self, plugins: Sequence[str] = ()) -> "Target":
        """What this machine builds for. Only classic TensorRT builds for one kind of GPU."""
        gpu = self.gpu if self.runtime.name == "tensorrt" else None
        turing = bool(self.gpu and not gpu and self.gpu.capability == TURING)
        usable = list(plugins) if self.runtime.takes_plugins else []
        return Target(runtime=self.runtime, gpu=gpu, turing=turing, plugins=usable)


class Target(BaseModel):
    """What an engine is built with, and for."""

    runtime: Runtime
    gpu: Gpu | None = None
    """None for an engine that the runtime finishes compiling on whichever GPU loads it."""
    turing: bool = False
    """TensorRT-RTX builds for Ampere and later, unless it is asked for Turing instead."""
    plugins: list[str] = []


class BuildSettings(BaseModel):
    """What TensorRT's builder is given, beside the graph and its shapes."""

    target: Target
    optimization_level: int = 3
    workspace_mib: int | None = None
    batch_range: tuple[int, int] | None = None
    """Set where one engine serves every batch size."""
    timeout_s: float = Field(default=3600, exclude=True)

    def at_level(self, optimization_level: int | None) -> Self:
        """These settings, with a recipe's own level if it has one."""
        if optimization_level is None:
            return self
        return self.model_copy(update={"optimization_level": optimization_level})
