"""Building every engine of a model, and writing its graphs for the host."""

import tempfile
from pathlib import Path

from onnx import ModelProto

from trtforge.compiler.build.carried_state import engine_graphs
from trtforge.compiler.build.engine import Built, build_safely
from trtforge.compiler.build.network import refused_nodes
from trtforge.compiler.build.racing_norms import racing_kernels, without_kernels
from trtforge.compiler.graph import files
from trtforge.compiler.graph.conversions import restore_halves
from trtforge.compiler.graph.editor import edit_in_place
from trtforge.compiler.graph.instructions import as_kernels_round, translate
from trtforge.compiler.graph.parts import branches, part_graph
from trtforge.compiler.graph.walk import declared
from trtforge.compiler.graph.widen import widened
from trtforge.core.batching import Interface, Part
from trtforge.core.errors import UnsupportedError
from trtforge.core.isolation import isolated
from trtforge.core.records.hardware import Target
from trtforge.runtime.drivers import make_driver
from trtforge.runtime.gpu.lock import HANG_S
from trtforge.runtime.manifest import ENGINE, Manifest, Tensor, host_file, kernels_file
from trtforge.runtime.tensorrt.profiles import Shapes, open_dims, part_shapes


def build_model(graph: Path, manifest: Manifest, out: Path) -> Built:
    """Write the files of each of a model's graphs into `out`, from its lowered graph."""
    interface, driver = manifest.interface, make_driver(manifest.interface.driver)
    if interface.graphs == [None]:
        return _build_engine(graph, manifest, out / ENGINE, manifest.shapes)
    with tempfile.TemporaryDirectory() as scratch:
        engines, outputs = _write_parts(files.load(graph), manifest, Path(scratch), out)
        whole = Built(seconds=0, outputs=outputs)
        for number, (file, shapes) in engines.items():
            engine, further = out / manifest.engine_file(number), driver.further_profiles(shapes)
            built = _build_engine(file, manifest, engine, shapes, *further)
            whole.seconds += built.seconds
            whole.racing_norms += built.racing_norms
    for name, shape in driver.output_shapes.items():
        whole.outputs[name].shape = shape
    return whole


def _build_engine(
    file: Path, manifest: Manifest, out: Path, shapes: Shapes, *more: Shapes
) -> Built:
    """An engine that has a group norm's racing kernel is built again, with that norm respelled."""
    settings, tf32 = manifest.settings, manifest.tf32
    first = build_safely(file, shapes, settings, tf32, out, *more)
    if not (kernels := racing_kernels(out.read_bytes())):
        return first
    out.unlink()
    safe, norms = without_kernels(files.load(file), kernels, open_dims(shapes, *more))
    with tempfile.TemporaryDirectory() as scratch:
        built = build_safely(files.save(safe, Path(scratch)), shapes, settings, tf32, out, *more)
    if racing_kernels(out.read_bytes()):
        out.unlink()
        raise UnsupportedError(
            "TensorRT gives a group norm a kernel that is wrong now and then on a busy GPU, and "
            "trtforge finds no other way to write that norm.",
            "Build for a batch of 1, where the kernel is right.",
        )
    return Built(seconds=first.seconds + built.seconds, outputs=built.outputs, racing_norms=norms)


def _write_parts(
    model: ModelProto, manifest: Manifest, scratch: Path, out: Path
) -> tuple[dict[int, tuple[Path, Shapes]], dict[str, Tensor]]:
    """The host's graphs go to `out`. Returns each engine's graph and shapes, and the outputs."""
    interface, engines = manifest.interface, dict[int, tuple[Path, Shapes]]()
    is_rtx = manifest.settings.target.runtime.name == "tensorrt-rtx"
    graphs = engine_graphs(model, interface, one_row=is_rtx and manifest.batch_range == (1, 1))
    pieces = zip(interface.parts, graphs, strict=True)
    for number, (part, piece) in enumerate(pieces):
        if part.runs_on == "engine":
            shapes = part_shapes(interface, part, *manifest.batch_range)
            taken = {value.name: shapes[value.name] for value in piece.graph.input}
            engines[number] = files.save(piece, scratch / str(number)), taken
        if part.runs_on == "host" or part.ragged:
            for branch, each in enumerate(branches(model, part)):
                content = host_graph(model, each).SerializeToString(deterministic=True)
                (out / host_file(number, branch)).write_bytes(content)
        if part.has_kernels:
            (out / kernels_file(number)).write_text(translate(piece).model_dump_json())
    ports = {value.name: declared(value) for value in model.graph.output}
    return engines, {
        name: Tensor(dtype=ports[name].dtype.name, shape=(-1,) * len(ports[name].dims or ()))
        for name in interface.outputs
    }


def host_graph(model: ModelProto, part: Part) -> ModelProto:
    """Return the graph that ONNX Runtime runs for a part."""
    wide = as_kernels_round(widened(narrow := part_graph(model, part)), part)
    edit_in_place(wide, restore_halves(narrow))
    return wide


def parser_refusals(
    target: Target, piece: ModelProto, interface: Interface, part: Part
) -> list[str]:
    """Return some of the nodes in one engine's graph that TensorRT does not take."""
    sizes = (interface.only_batch or 1, interface.only_batch or 2)
    with tempfile.TemporaryDirectory() as scratch:
        job = (
            files.save(piece, Path(scratch)),
            target,
            open_dims(part_shapes(interface, part, *sizes)),
        )
        return isolated("TensorRT's parser", refused_nodes, *job, seconds=HANG_S)
