"""Whether trtforge's fp32 program gives the answers of the model's own library."""

from pathlib import Path
from typing import Any

from trtforge.compiler.graph import files
from trtforge.compiler.graph.session import host_program
from trtforge.compiler.graph.widen import widened
from trtforge.core.errors import ExhaustedError, TrtforgeError, explained, listed
from trtforge.core.logs import log
from trtforge.core.records.graph import GraphSettings, PreparedInfo
from trtforge.core.records.library import Parity
from trtforge.core.records.preprocessing import Preprocessing
from trtforge.core.resources import all_cores
from trtforge.evaluate.parity.compare import ACCEPT, Comparison
from trtforge.evaluate.parity.items import choose
from trtforge.ingest.datasets.raw import read_raw
from trtforge.ingest.libraries.library import Request
from trtforge.ingest.sources import find_source
from trtforge.ingest.sources.export import quietly
from trtforge.ingest.sources.exported import ExportInfo
from trtforge.ingest.sources.settings import ExportSettings
from trtforge.runtime.contexts import ContextPool
from trtforge.serve.bundle import PREPROCESSING, open_task
from trtforge.serve.model import Model

CORES_FOR_A_THREAD = 4
REPLACING = ("audio", "tokenizer")
"""With these keys the library's processing is not used at all."""


class ParitySettings(GraphSettings):
    """The model, and the keys by which the user departs from its library on purpose."""

    source: ExportSettings
    asked: list[str] = []
    task: str | None = None
    is_wanted: bool = True


def run(settings: ParitySettings, *, export: Path, items: Path, prepared: Path, out: Path) -> None:
    """Write where the two part, which closes the gate, or that they do not."""
    if not settings.is_wanted:
        parity = Parity(unchecked="`parity` is false.")
    elif reason := find_source(settings.source.source).why_no_library():
        parity = Parity(unchecked=reason)
    elif replaced := [key for key in settings.asked if key in REPLACING]:
        parity = Parity(unchecked=f"The library's processing is replaced by {listed(replaced)}.")
    elif not (raw := read_raw(items)):
        parity = Parity(unchecked="The data is arrays, so there is no raw item to give a library.")
    else:
        try:
            parity = _compare(
                settings, ExportInfo.load(export), raw, items / PREPROCESSING, prepared
            )
        except ExhaustedError:
            raise
        except TrtforgeError as error:
            parity = Parity(
                fault=f"The model's library could not be run beside the bundle. {ACCEPT}",
                shown=[str(error)],  # It may quote an item.
            )
    parity.save(out)
    same = (
        f"The inputs are those of {parity.library} on {parity.items} items, and the answers on "
        f"{parity.answers}."
    )
    log.info("\n".join([parity.fault or parity.unchecked or same, *parity.shown]))


def _compare(
    settings: ParitySettings, info: ExportInfo, raw: dict[int, Any], folder: Path, prepared: Path
) -> Parity:
    import torch

    # PyTorch's threads wait for each other by spinning, which is ruinous beside other stages.
    torch.set_num_threads(max(1, all_cores() // CORES_FOR_A_THREAD))
    interface = PreparedInfo.load(prepared).interface
    preprocessing, asked = Preprocessing.load(folder), [*settings.asked]
    asked += ["task"] if settings.task not in (None, info.task) else []
    classes = preprocessing.classes if "classes" in asked else ()
    is_resized = bool(preprocessing.image and preprocessing.image.resize)
    request = Request(settings.source, info, classes, is_resized=is_resized)
    with quietly(), torch.no_grad(), explained("cannot run the model's library.", ACCEPT):
        library = find_source(settings.source.source).open_library(request)
        preprocessing.postprocess |= {} if "task" in asked else library.postprocess
        graph = widened(files.load(prepared / files.MODEL))
        program = host_program(graph, interface, settings.onnxruntime_ops)
        contexts = ContextPool(program, (interface.only_batch or 1,) * 2)
        model = Model(contexts, open_task(preprocessing, folder))
        return Comparison(model, library, asked).run(choose(raw, preprocessing))
