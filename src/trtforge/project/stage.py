"""What it takes to declare a stage. The declarations are in `trtforge.project.declared`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trtforge.project.layout import KEYS, SCRIPTS

if TYPE_CHECKING:
    from trtforge.project.context import Context
    from trtforge.project.params.schema import Params

MODEL, PRECISION, BATCH = "model", "precision", "batch"
COMMAND = 'env PATH="$PATH:.venv/bin" trtforge stage'


@dataclass(frozen=True)
class Place:
    """A model, a precision and a batch size, of which a stage has those that it needs."""

    model: str = ""
    precision: str = ""
    batch: int = 0

    def along(self, axes: Iterable[str]) -> list[str]:
        """Return its value on each of these axes, as text."""
        return [str(getattr(self, axis)) for axis in axes]


class Needs(Enum):
    """The hardware that a stage needs. One whose key has `uses_gpu=False` needs only a core."""

    CPU = auto()
    CPU_ALONE = auto()
    """A machine on which nothing else of ours runs."""
    GPU = auto()
    GPU_ALONE = auto()
    """A GPU on which no other stage times anything."""
    PROJECT = auto()
    """The project's own folder, with its git history and every artifact."""


@dataclass
class Key:
    """All that a stage's result depends on, besides its code and the folders that it reads."""

    settings: Any
    """Anything JSON-like. The stage gets it as the type of its first parameter."""
    libraries: Sequence[str] = ()
    """Those that decide the result though the stage's code does not import them."""
    files: Mapping[str, str] = field(default_factory=dict)
    """Checksums of the user's files."""
    code: Sequence[str] = ()
    """Modules that the stage imports by name, and patterns for other files of trtforge's."""
    uses_gpu: bool = False
    shares_work: bool = False
    """The cells of one model and precision reuse each other's work, if on one machine."""
    commits: Mapping[str, str] = field(default_factory=dict)
    """The commits of the repositories on the hub that it reads and its settings do not pin."""
    module: str | None = None
    """The module whose `run` does this cell's work, if it is not the stage's own."""


@dataclass(frozen=True)
class Part:
    """A folder inside a stage's output, so that a change to the rest reruns nothing."""

    stage: "Stage"
    name: str

    def path(self, at: Place) -> Path:
        """Return the folder for one cell."""
        return self.stage.path(at) / self.name


@dataclass(frozen=True, eq=False)
class Stage:
    """One step of the pipeline, done by `run` in the module `trtforge.project.steps.NAME`.

    That function gets the settings, a folder for each name in `reads`, an empty folder as `out`,
    and `model` and `batch` if it asks for them.
    """

    name: str
    summary: str
    over: tuple[str, ...]
    """The stage runs once for each combination of these."""
    folder: Path
    key: Callable[["Context"], Key | None]
    """None where a cell has no use for the stage, which is then idle."""
    reads: Mapping[str, "Stage | Part"] = field(default_factory=dict)
    also_reads: Sequence["Stage | Path"] = ()
    """These rerun the stage too, and are not passed to it."""
    key_over: tuple[str, ...] | None = None
    """What the key varies with, if with less than `over`."""
    files: tuple[str, ...] = ()
    """Where the output is these files and not the whole folder. Git keeps all but the first."""
    arguments: Callable[[Any], Mapping[str, Any]] = lambda settings: {}
    """Further arguments for `run`."""
    does_work_of: str = ""
    """The name of another stage, whose module this one runs in place of one of its own."""

    # The rest only helps `trtforge run` to plan.
    needs: Needs = Needs.CPU
    after: Callable[["Params", Place], Sequence["Stage"]] = lambda params, at: ()
    """Stages that are best finished first, though this one reads nothing of theirs."""
    is_host_bound: bool = False
    """Whether what it times on a GPU depends on the CPU too, so that it needs a quiet machine."""
    cores: int = 1
    copies: float = 4
    """The memory that it takes, as a multiple of the weights that it reads."""
    seconds: float = 3
    """A first guess at its length."""
    heavy_imports: Callable[["Params", Place], tuple[str, ...]] = lambda params, at: ()
    """The frameworks that it needs, which get a fork server of their own."""
    late_imports: tuple[str, ...] = ()
    """The modules that it imports only as it runs."""
    gpu_imports: tuple[str, ...] = ()
    """Those that it imports only where it uses a GPU."""

    def __truediv__(self, name: str) -> Part:
        return Part(self, name)

    @property
    def step(self) -> str:
        """The name of its module in `trtforge.project.steps`."""
        return self.does_work_of or self.name

    @property
    def module(self) -> str:
        """The name of the module that does the work."""
        return f"trtforge.project.steps.{self.step}"

    def imports(self, key: Mapping[str, Any]) -> list[str]:
        """Return the modules that a fork server imports for a cell with this cache key."""
        if "idle" in key:
            return []
        on_gpu = self.gpu_imports if key.get("uses_gpu") else ()
        return [key.get("module") or self.module, *self.late_imports, *on_gpu]

    @property
    def script(self) -> Path:
        """The project's file that DVC runs."""
        return SCRIPTS / f"{self.name}.py"

    def path(self, at: Place) -> Path:
        """Return the folder that the stage writes."""
        return self.folder.joinpath(*at.along(self.over))

    def key_file(self, at: Place) -> Path:
        """Return the file in which the probe writes the stage's key."""
        axes = self.over if self.key_over is None else self.key_over
        return KEYS / f"{'-'.join([self.name, *at.along(axes)])}.json"

    def command(self, at: Place, prefix: str = COMMAND) -> str:
        """Return the command line that DVC gives the shell."""
        flags = (f"--{axis} {getattr(at, axis)}" for axis in self.over)
        return " ".join([prefix, str(self.script), *flags])

    def deps(self, at: Place) -> list[Path]:
        """Return the files and folders whose change reruns the stage."""
        found = [self.script, self.key_file(at)]
        for read in (*self.reads.values(), *self.also_reads):
            if isinstance(read, Stage):
                found.append(read.outs(at)[-1])
            else:
                found.append(read.path(at) if isinstance(read, Part) else read)
        return found

    def outs(self, at: Place) -> list[Path]:
        """Return the paths of the stage's output that DVC tracks."""
        return [self.path(at) / name for name in self.files] or [self.path(at)]
