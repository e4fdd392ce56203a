"""`trtforge diagnose`."""

import functools
import json
import sys
from pathlib import Path

import numpy as np
import onnx
from tabulate import tabulate

from trtforge.compiler.build.machine import find_machine
from trtforge.compiler.graph import edit, files
from trtforge.compiler.precision.lower import open_lowering
from trtforge.core import resources
from trtforge.core.errors import TrtforgeError, nearest
from trtforge.core.logs import log
from trtforge.core.precisions import SIXTEEN_BIT
from trtforge.core.tensors import portable
from trtforge.evaluate.search import on_gpu
from trtforge.evaluate.search.bisect import Piece
from trtforge.evaluate.search.diagnose import Diagnosis, diagnose_engine, diagnose_precision
from trtforge.evaluate.search.width import builds_at_once
from trtforge.project.cell import Cell
from trtforge.project.current import current_results, rows_of
from trtforge.project.steps.validate import open_validator

SHOWN = 10


def diagnose(model: str, precision: str, reduce: Path | None) -> None:
    """Print the layers that fail a cell, and the lines of `params.yaml` that keep them."""
    rows = rows_of(current_results(), model)
    if rows[0].modules:
        raise TrtforgeError(
            f'"{model}" has `call`, and so no one graph to diagnose.',
            "The report names the module that fails each cell.",
        )
    spelled = {name.lower(): name for name in Cell().settings("report").precisions}
    if (precision := precision.lower()) not in spelled:
        raise TrtforgeError(
            f'the report has no precision "{precision}".', nearest(precision, spelled)
        )
    if precision == "auto":
        raise TrtforgeError(
            "auto has no one graph to diagnose.",
            "Add the precision of its recipe to `precisions`, and diagnose that.",
        )
    if reduce and reduce.exists() and (reduce.is_file() or any(reduce.iterdir())):
        raise TrtforgeError(f"{reduce} is not an empty folder.", "Name a new one for --reduce.")
    # A dynamic engine's row may fail only for another batch size's sake.
    row = min(
        (row for row in rows if row.precision == precision),
        key=lambda row: (not (row.accuracy and row.accuracy.problems), row.accuracy is None),
    )
    if row.accuracy is None:
        raise TrtforgeError(
            f"{model} did not run at {precision}, so there is nothing to diagnose.",
            row.reason or "",
        )
    cell = Cell(model, spelled[precision], row.batch)
    settings = cell.settings("lower")
    lowering = open_lowering(settings, cell.prepared, cell.calibration, cell.support)
    validator = open_validator(
        cell.settings("validate"), row.batch, cell.dataset, cell.prepared, cell.reference
    )
    if row.fault == "tensorrt":
        if row.parts:
            raise TrtforgeError(
                f"{model} runs in parts, and only a model that is one engine can be bisected.",
                "Cut its graph before the host's part, and diagnose that.",
            )
        build = cell.settings("build").engine
        if not (machine := find_machine(build.target.runtime.name)).gpu:
            raise TrtforgeError(
                f"this fault shows only in the engine, and {machine.no_gpu_reason}",
                "Run this on a GPU.",
            )
        print(f"Bisecting {model} at {precision}, batch size {row.batch}, with engines.")
        measure = functools.partial(on_gpu.piece_errors, settings=build, tf32=lowering.tf32)
        judge = functools.partial(on_gpu.judge, validator=validator, settings=build)
        width = builds_at_once(cell.prepared / files.WEIGHTS, machine.gpu, resources.all_cores())
        found = diagnose_engine(lowering, validator, row.accuracy, measure, judge, width, _progress)
    else:
        print(
            f"Lowering the layers of {model} to {precision} one at a time, by emulation on the CPU."
        )
        validator.pads = False
        found = diagnose_precision(lowering, validator, _progress)
        if row.status == "failed" and not found.problems:
            print(
                "Emulation passes, narrowly, where the engine fails. Try keeping the first "
                "layers below."
            )
    _show_findings(found, by_engine=row.fault == "tensorrt")
    if reduce:
        _write_reduced(found.piece, reduce)
    keep = {
        "keep_fp32": [*settings.keep_fp32, *found.keep_fp32],
        "keep_16bit": [*settings.keep_16bit, *found.keep_16bit],
    }
    if found.repaired:
        print(
            f"\nWith these layers kept the cell passes, and {found.share_left or 0:.0%} of its "
            f"multiply-adds are in {precision}.\nPut this under models.{model} in params.yaml:\n"
        )
        for key, layers in keep.items():
            if getattr(found, key):
                print(f"    {key}: {json.dumps(layers, ensure_ascii=False)}")
    elif found.problems:
        if found.unrepaired:
            suspects = ", ".join([*found.keep_fp32, *found.keep_16bit])
            print(f"\nThe layers at fault are {suspects}. The last engine to keep any still fails:")
            print(*found.unrepaired, sep="\n")
        print(
            f"\nNo choice of layers to keep makes the cell pass and leaves any in {precision}. "
            "Use a higher precision."
        )
        is_off = precision in SIXTEEN_BIT and not cell.settings("validate").repair
        if is_off and row.fault != "tensorrt":
            print("Or remove `lower: {repair: false}`. Repair can also keep matmuls out of TF32.")


def _progress(text: str) -> None:
    sys.stdout.flush()
    log.info(f"  {text}")


def _show_findings(found: Diagnosis, by_engine: bool) -> None:
    print(*(found.problems or ["Validation passes."]), sep="\n")
    if found.overflow:
        print(
            f'\nThe first layer to overflow is "{found.overflow[0]}", at {found.overflow[1]:.3g}.'
        )
    if found.ranking:
        lines = [(layer, f"{error:.2e}") for layer, error in found.ranking[:SHOWN]]
        print(f"\n{tabulate(lines, ['Layer', 'Error that it adds'], disable_numparse=True)}")
    if by_engine and found.piece:
        print(f"\nThe engine first parts from emulation in: {', '.join(found.piece.layers)}")
    elif by_engine:
        print("\nNo cut of the graph shows the fault.")


def _write_reduced(piece: Piece | None, folder: Path) -> None:
    from polygraphy.json import save_json

    if piece is None:
        raise TrtforgeError("no layer stands out, so there is nothing to reduce the model to.")
    folder.mkdir(parents=True, exist_ok=True)
    shapes = edit.inferred(piece.model)
    for output in piece.model.graph.output:
        output.CopyFrom(shapes[output.name])
    onnx.save(piece.model, folder / "model.onnx")
    feed = {name: portable(array) for name, array in piece.feed.items()}
    np.savez(folder / "inputs.npz", allow_pickle=False, **feed)
    save_json([feed], str(folder / "inputs.json"))
    print(
        f"\nWrote {', '.join(piece.layers)} to {folder}/model.onnx, with inputs for NumPy and for "
        "Polygraphy."
    )
