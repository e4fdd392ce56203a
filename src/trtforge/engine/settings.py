"""The hardware and runtime that an engine is built with and runs on."""

from collections.abc import Sequence
from typing import Literal, Self

from pydantic import BaseModel, Field

RuntimeName = Literal["tensorrt", "tensorrt-rtx"]


class Gpu(BaseModel):
    name: str
    compute_capability: str
    memory_mib: int
    driver: str


class Runtime(BaseModel):
    name: RuntimeName
    version: str

    def __str__(self) -> str:
        return f"{'TensorRT-RTX' if self.name == 'tensorrt-rtx' else 'TensorRT'} {self.version}"


class Machine(BaseModel):
    cpu: str
    runtime: Runtime
    gpu: Gpu | None
    """The GPU, if there is one and the runtime accepts it."""
    no_gpu_reason: str = ""
    gpu_refused: bool = False

    def target(self, plugins: Sequence[str] = ()) -> "Target":
        """What this machine builds for. Only classic TensorRT builds for one kind of GPU."""
        gpu = self.gpu if self.runtime.name == "tensorrt" else None
        return Target(runtime=self.runtime, gpu=gpu, plugins=list(plugins))


class Target(BaseModel):
    """What an engine is built with, and for."""

    runtime: Runtime
    gpu: Gpu | None = None
    """None for an engine that the runtime finishes compiling on whichever GPU loads it."""
    plugins: list[str] = []


class BuildSettings(BaseModel):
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
