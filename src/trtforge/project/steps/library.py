"""The speed of the model's own library on the GPU."""

from pathlib import Path

from trtforge.core.config.fields import Settings
from trtforge.core.errors import TrtforgeError, explained
from trtforge.core.isolation import CrashError, isolated
from trtforge.core.logs import log
from trtforge.core.records.hardware import Gpu
from trtforge.core.records.library import LibraryTiming
from trtforge.core.records.preprocessing import Preprocessing
from trtforge.evaluate.gpu_work import expected_gpu
from trtforge.ingest.datasets.raw import read_raw
from trtforge.ingest.libraries.library import Request
from trtforge.ingest.sources import find_source
from trtforge.ingest.sources.export import quietly
from trtforge.ingest.sources.exported import ExportInfo
from trtforge.ingest.sources.settings import ExportSettings
from trtforge.runtime.gpu import cuda
from trtforge.runtime.gpu.lock import HANG_S, Use, gpu_lock
from trtforge.serve.bundle import PREPROCESSING


class LibrarySettings(Settings):
    """The model, its batch sizes, and the GPU that it is timed on."""

    source: ExportSettings
    batch_sizes: list[int]
    gpu: Gpu


def run(settings: LibrarySettings, *, export: Path, items: Path, out: Path) -> None:
    """Write the library's speed at each batch size, or why there is none."""
    if not read_raw(items):
        timing = LibraryTiming(reason="The data is arrays, and a library takes raw items.")
    else:
        try:
            timing = isolated("PyTorch", _measure, settings, export, items)
        except CrashError as error:
            timing = LibraryTiming(reason=str(error))
    timing.save(out)
    rates = (f"{each.items_per_second:,.0f} at batch {each.batch}" for each in timing.speeds)
    log.info(timing.reason or f"Items a second in {timing.library}: {', '.join(rates)}.")


def _measure(settings: LibrarySettings, export: Path, items: Path) -> LibraryTiming:
    import torch

    from trtforge.evaluate.parity.speed import time_library

    timing = LibraryTiming(gpu=expected_gpu(settings.gpu))
    if not torch.cuda.is_available():
        return LibraryTiming(reason="This build of PyTorch cannot use the GPU.")
    torch.set_num_threads(1)  # On one image's pixels, threads mostly wait for each other.
    request = Request(settings.source, ExportInfo.load(export), device="cuda")
    preprocessing, bus_id = Preprocessing.load(items / PREPROCESSING), cuda.bus_id()
    try:
        with quietly(), torch.no_grad(), explained("the library could not be timed.", ""):
            with gpu_lock(bus_id, Use.RUN, HANG_S):
                library = find_source(settings.source.source).open_library(request)
            timing.library, raw = library.name, list(read_raw(items).values())
            if preprocessing.kind == "text":  # It must not have more to read than the bundle has.
                library.longest = preprocessing.sizes[0].max
            for batch in settings.batch_sizes:
                with gpu_lock(bus_id, Use.TIME, HANG_S):
                    timing.speeds.append(time_library(library, raw, batch))
    except TrtforgeError as error:  # A library that runs out of memory keeps its smaller batches.
        timing.reason = str(error)
    return timing
