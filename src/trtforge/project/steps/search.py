"""The search for the fastest accurate recipe at one batch size, and the graph that it gives."""

import tempfile
import time
from contextlib import closing
from pathlib import Path

from trtforge.compiler.graph import files
from trtforge.compiler.precision.lower import Lowering, open_lowering
from trtforge.compiler.precision.settings import LowerSettings
from trtforge.core import resources
from trtforge.core.config.fields import Settings
from trtforge.core.config.recipe import Auto, InputType, Recipe
from trtforge.core.errors import UnsupportedError
from trtforge.core.logs import log
from trtforge.core.records.graph import Goal
from trtforge.core.records.hardware import BuildSettings, Gpu
from trtforge.core.records.lowered import LoweredInfo, Support
from trtforge.core.records.search import Search
from trtforge.core.stored import copy_files
from trtforge.evaluate.search.auto import search
from trtforge.evaluate.search.recipes import GraphFromRecipe
from trtforge.evaluate.search.trials import ParallelTrials, Workshop
from trtforge.evaluate.search.width import builds_at_once
from trtforge.evaluate.validate.held_out import hold_out
from trtforge.runtime.tensorrt.library import is_slower_at_8_bits

UNMEASURED = (
    "The search could not measure, because there is no GPU. This is the first recipe that builds "
    "and is accurate in emulation, and not the fastest."
)
NONE_ACCURATE = "No recipe was accurate on the calibration samples. This is the likeliest to pass."


class SearchSettings(Settings):
    """The settings for lowering and building each trial, and the goal that a recipe must meet."""

    lower: LowerSettings
    build: BuildSettings
    input_type: InputType | None = None
    pinned: Recipe | None = None
    """From `params.yaml`. With one, nothing is searched for, and the rest are unset."""
    goal: Goal | None = None
    auto: Auto = Auto()
    gpu: Gpu | None = None
    repairs: bool = False
    """Whether validation repairs a 16-bit engine that fails."""


def run(
    settings: SearchSettings,
    model: str,
    batch: int,
    *,
    prepared: Path,
    calibration: Path,
    support: Path,
    dynamic: Path | None,
    out: Path,
) -> None:
    """Write what the lower stage writes for any other precision.

    `dynamic` may hold the result for a dynamic profile. It is copied if it serves this batch size.
    """
    if dynamic and (dynamic / LoweredInfo.FILE).exists():
        wanted, shared = settings.build.batch_range, LoweredInfo.load(dynamic).interface
        if wanted and shared.batch_range(wanted, batch) == shared.batch_range(wanted, wanted[1]):
            return copy_files(dynamic, out)
    plain = open_lowering(settings.lower, prepared, calibration, support)
    info = LoweredInfo(precision="auto", interface=plain.interface)
    if refusal := plain.interface.refusal(batch):
        info.unsupported = refusal
        return info.save(out)
    sizes = plain.interface.batch_range(settings.build.batch_range, batch)
    graphs = open_recipes(settings, plain, support, sizes[1])
    if settings.pinned:
        info.search = Search(recipe=settings.pinned)
        notes = [f"The recipe is from params.yaml: {settings.pinned}"]
    else:
        info.search = _search(settings, model, graphs, sizes, prepared)
        notes = _notes(info.search, settings)
    try:
        made, info.interface = graphs.make(info.search.recipe)
    except UnsupportedError as error:
        info.unsupported = str(error)
    else:
        files.save(made.model, out)
        info.shares, info.notes = made.shares, [*notes, *made.notes]
        # The zeros that a rewrite adds to weights are no work that the model needs.
        info.shares.work = min(made.shares.work, sum(plain.costs.values()) / plain.batch)
    info.save(out)
    log.info(info.unsupported or "\n".join(notes))


def open_recipes(
    settings: SearchSettings, plain: Lowering, support: Path, batch: int
) -> GraphFromRecipe:
    """Return the object that makes each recipe's graph, for a search with these settings."""
    gpu, others = settings.gpu, Support.load(support).others
    slow_8_bits = gpu is not None and is_slower_at_8_bits(settings.build.target.runtime, gpu)
    return GraphFromRecipe(plain, others, settings.input_type, batch, slow_8_bits)


def _notes(found: Search, settings: SearchSettings) -> list[str]:
    notes = []
    if all(trial.fate != "chosen" for trial in found.trials):
        notes.append(NONE_ACCURATE)
    elif not settings.gpu:
        notes.append(UNMEASURED)
    if found.cut_short:
        tried = sum(trial.fate != "out of time" for trial in found.trials)
        notes.append(
            f"The search was cut short after {tried} trials, by auto.seconds: "
            f"{settings.auto.seconds:g}. A longer one may find a faster recipe."
        )
    return [*notes, f"The recipe is {found.recipe}"]


def _search(
    settings: SearchSettings,
    model: str,
    graphs: GraphFromRecipe,
    sizes: tuple[int, int],
    prepared: Path,
) -> Search:
    plain, graph = graphs.plain, prepared / files.MODEL
    deadline = time.monotonic() + settings.auto.seconds
    assert settings.goal is not None
    with tempfile.TemporaryDirectory() as folder:
        scratch, interface = Path(folder), plain.interface
        held_out = hold_out(
            graph, interface, plain.calibration.folder, settings.goal, sizes[1], scratch
        )
        log.debug("Measured %d tensors, for every trial to use.", len(plain.peaks))
        workshop = Workshop(
            graphs, held_out, sizes, settings.build, bool(settings.gpu), scratch, model
        )
        width = search_width(settings, prepared / files.WEIGHTS)
        with closing(ParallelTrials(workshop, width)) as trials:
            gpu, wanted = settings.gpu, settings.auto.precisions
            usable = [precision for precision in wanted if not (gpu and gpu.lacks(precision))]
            return search(trials, usable, deadline - time.monotonic(), repairs=settings.repairs)


def search_width(settings: SearchSettings, weights: Path) -> int:
    """Return how many trials run at once.

    Classic TensorRT has the GPU to itself as it builds. Trials side by side would only wait for
    each other, and all run out of time together.
    """
    if settings.gpu is None or settings.build.target.gpu:
        return 1
    return builds_at_once(weights, settings.gpu, resources.cores())
