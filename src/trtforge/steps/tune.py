"""The part of the build step that only `auto` needs: find a recipe, and make its graph."""

import tempfile
from pathlib import Path

from trtforge import cache
from trtforge.config.settings import BuildSettings, SearchSettings
from trtforge.engine.build import shapes_for
from trtforge.engine.support import Support
from trtforge.errors import UnsupportedError
from trtforge.graph import files
from trtforge.inputs import files_under
from trtforge.search.auto import search
from trtforge.search.bench import EngineBench
from trtforge.search.recipes import Maker
from trtforge.search.record import Search
from trtforge.steps.lower import open_lowering
from trtforge.steps.records import AUTO_INPUTS, LoweredInfo
from trtforge.stored import sha256
from trtforge.validate.held_out import held_out_trial

UNMEASURED = (
    "The search could not measure, because there is no GPU. This is the first recipe that builds "
    "and is accurate in emulation, and not the fastest."
)
NONE_ACCURATE = "No recipe was accurate on the calibration samples. This is the first that builds."


def choose_graph(
    wanted: SearchSettings, build: BuildSettings, sizes: tuple[int, int], lowered: Path, out: Path
) -> None:
    """Write to `out` what the lower step writes for any other precision."""
    prepared, calibration, support = (lowered / name for name in AUTO_INPUTS)
    plain = open_lowering(wanted.lower, prepared, calibration, support)
    maker = Maker(plain, Support.load(support).others, wanted.input_type, sizes[1])
    info = LoweredInfo.load(lowered)
    if pinned := wanted.recipes.get(sizes[1]):
        info.search, notes = Search(recipe=pinned), [f"The recipe is from params.yaml: {pinned}"]
    else:
        # The cells of a dynamic engine share one search, and a forced rebuild needs none.
        inputs = [sha256(file) for file in files_under(lowered)]
        key = [wanted.model_dump(mode="json"), build.model_dump(mode="json"), sizes, inputs]
        if stored := cache.read("recipes", key):
            info.search = Search.model_validate_json(stored)
        else:
            info.search = _search(wanted, build, sizes, maker, prepared)
            cache.write("recipes", key, info.search.model_dump_json().encode())
        if all(attempt.fate != "chosen" for attempt in info.search.attempts):
            notes = [NONE_ACCURATE]
        else:
            notes = [] if wanted.gpu else [UNMEASURED]
        notes.append(f"The recipe is {info.search.recipe}")
    try:
        made, info.interface = maker.make(info.search.recipe)
    except UnsupportedError as error:
        info.unsupported = str(error)
    else:
        files.save(made.model, out)
        info.shares, info.notes = made.shares, [*notes, *made.notes]
    info.save(out)


def _search(
    wanted: SearchSettings,
    build: BuildSettings,
    sizes: tuple[int, int],
    maker: Maker,
    prepared: Path,
) -> Search:
    interface, samples = maker.plain.interface, maker.plain.calibration.folder
    with tempfile.TemporaryDirectory() as folder:
        scratch, graph = Path(folder), prepared / files.MODEL
        trial = held_out_trial(graph, interface, samples, wanted.goal, sizes[1], scratch)
        shapes = shapes_for(interface, *sizes)
        bench = EngineBench(maker, trial, shapes, build, wanted.gpu is not None, scratch)
        return search(bench, wanted.auto.precisions, wanted.auto.seconds)
