"""What a source is. Each is registered in `trtforge.ingest.sources.SOURCES`."""

import pkgutil
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from trtforge.core.inputs import existing_file
from trtforge.ingest.sources.settings import ExportSettings
from trtforge.tasks import GENERAL_TASKS

if TYPE_CHECKING:
    from trtforge.ingest.libraries.library import Library, Request
    from trtforge.ingest.sources.exported import Exported


class Source:
    """Recognises one kind of model, says what it is made from, and exports it.

    The probe imports every source, so one imports its framework only as it exports. The defaults
    are those of a file with a known suffix.
    """

    form: ClassVar[str]
    """How such a model is written in `params.yaml`, for messages."""
    suffix: ClassVar[str] = ""
    keys: ClassVar[Sequence[str]] = ()
    """Which of `revision`, `checkpoint` and `inputs` it has a use for."""
    exporter: ClassVar[str | None] = None
    """The `module:function` that `export` calls."""
    library: ClassVar[str | None] = None
    """The `module:function` that opens the model in its own library, if it has one."""
    times_library: ClassVar[bool] = True
    """Whether that library's speed on the GPU is the one to beat."""
    libraries: ClassVar[Sequence[str]] = ()
    """The libraries that its export needs, by the names that pip knows. The probe checks them."""
    extra: ClassVar[str | None] = None
    """The extra of trtforge that installs them, and the libraries of all of its `tasks`."""
    warm_imports: ClassVar[Sequence[str]] = ()
    """Slow imports that a worker may do before the stage starts."""
    data_libraries: ClassVar[Sequence[str]] = ()
    """Those that its processor uses to turn items into inputs."""
    is_exported: ClassVar[bool] = False
    """Whether it is an ONNX graph already, so that no setting of the export bears on it."""
    free_axes: ClassVar[Sequence[str]] = ()
    """The keys of `shapes` that it exports as dynamic, whatever their sizes are."""

    def __init__(self, name: str) -> None:
        self.name = name

    @classmethod
    def recognises(cls, name: str) -> bool:
        """Whether a value of `source` names a model of this kind."""
        return Path(name).suffix.lower() == cls.suffix

    def files(self) -> list[Path]:
        """The local files and folders that the model is made of."""
        return [existing_file(self.name, "the model")]

    def commit(self, revision: str | None) -> str | None:
        """The commit of the weights that it takes from the hub, if it takes any."""
        return None

    @property
    def function(self) -> str | None:
        """The user's `module:function` that the export runs."""
        return None

    @property
    def tasks(self) -> Sequence[str]:
        """The tasks that it may have where the user names none."""
        return GENERAL_TASKS

    def export_task(self, task: str | None) -> str | None:
        """The user's task if the export depends on it. Otherwise a new task needs no new export."""
        return None

    def why_no_library(self) -> str | None:
        """Why its `library` cannot be opened here, for a source that works without that."""
        return None

    def export(self, settings: ExportSettings) -> "Exported":
        """The graph, with its task, its processing and its driver."""
        return pkgutil.resolve_name(self.exporter or "")(settings)

    def open_library(self, request: "Request") -> "Library":
        """The model in its own library, whose answers a bundle must give."""
        return pkgutil.resolve_name(self.library or "")(request)
