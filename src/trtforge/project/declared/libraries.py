"""The stages that run a model in its own library. Both are idle for a model that has none."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from trtforge.ingest.sources import find_source
from trtforge.project.declared.models import EXPORT, ITEMS, PREPARE
from trtforge.project.layout import RESULTS
from trtforge.project.stage import MODEL, Key, Needs, Place, Stage

if TYPE_CHECKING:
    from trtforge.project.context import Context
    from trtforge.project.params.schema import Params

# By these keys a user departs from the library's processing on purpose.
DEPARTURES = ("audio", "classes", "preprocess", "shapes", "tokenizer")


def _with_source(context: "Context", settings: dict[str, Any]) -> Key | None:
    """The library reads all that the export reads."""
    library = context.source.library
    if not (library and (export := EXPORT.key(context))):
        return None
    return replace(
        export,
        settings=settings | {"source": export.settings},
        code=[*export.code, *context.task_code, library.partition(":")[0]],
    )


def _framework(params: "Params", at: Place) -> tuple[str, ...]:
    """Those of the export, so that both start from one warm process."""
    has_library = find_source(params.models[at.model].source).library
    return EXPORT.heavy_imports(params, at) if has_library else ()


def _parity_key(context: "Context") -> Key | None:
    model = context.model
    asked = [key for key in DEPARTURES if getattr(model, key)]
    own = {"asked": asked, "task": model.task, "is_wanted": model.parity}
    key = _with_source(context, context.graph | own)
    return key and replace(key, files={**key.files, **context.operators})


PARITY = Stage(
    "parity",
    "Compare the fp32 program's answers with those of the model's own library.",
    over=(MODEL,),
    reads={"export": EXPORT, "items": ITEMS, "prepared": PREPARE},
    folder=RESULTS / "parity",
    key=_parity_key,
    seconds=8,
    heavy_imports=_framework,
)


def _library_key(context: "Context") -> Key | None:
    params, gpu = context.params, context.machine.gpu
    if not (gpu and params.benchmark.items and context.source.times_library):
        return None
    key = _with_source(context, {"batch_sizes": sorted(params.batch_sizes), "gpu": gpu})
    return key and replace(key, uses_gpu=True)


LIBRARY = Stage(
    "library",
    "Time the model's own library on the GPU.",
    over=(MODEL,),
    reads={"export": EXPORT, "items": ITEMS},
    folder=RESULTS / "library",
    key=_library_key,
    needs=Needs.GPU_ALONE,
    is_host_bound=True,
    seconds=8,
    heavy_imports=_framework,
)
