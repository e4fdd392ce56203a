"""Building a model, whether it is one engine or several parts."""

import tempfile
from pathlib import Path

from onnx import ModelProto

from trtforge.compiler.build.engine import Built, build_safely
from trtforge.compiler.build.network import refused_nodes
from trtforge.compiler.generation.engines import engine_graphs
from trtforge.compiler.graph import files
from trtforge.compiler.graph.parts import branches, part_graph
from trtforge.compiler.graph.walk import declared
from trtforge.compiler.graph.widen import HALVES, restore_interface, widened
from trtforge.core.batching import Interface, Part
from trtforge.core.isolation import isolated
from trtforge.core.records.hardware import Target
from trtforge.core.records.loop import SLOTS, TOKENS, Loop
from trtforge.runtime.gpu.lock import HANG_S
from trtforge.runtime.manifest import ENGINE, Manifest, Tensor, host_file
from trtforge.runtime.tensorrt.profiles import open_dims, part_shapes


def build_model(graph: Path, manifest: Manifest, out: Path) -> Built:
    """Write each part's files into `out`, from a lowered graph."""
    interface, how = manifest.interface, (manifest.settings, manifest.tf32)
    if not interface.parts:
        return build_safely(graph, manifest.shapes, *how, out / ENGINE)
    if interface.loop:
        return _build_loop(graph, manifest, interface.loop, out)
    model, seconds = files.load(graph), 0.0
    for number, part in enumerate(interface.parts):
        if part.runs_on == "engine":
            piece, engine = part_graph(model, part), out / manifest.engine_file(number)
            shapes = part_shapes(interface, part, *manifest.batch_range)
            taken = {value.name: shapes[value.name] for value in piece.graph.input}
            with tempfile.TemporaryDirectory() as scratch:
                seconds += build_safely(
                    files.save(piece, Path(scratch)), taken, *how, engine
                ).seconds
        if part.runs_on == "host" or part.ragged:
            for branch, each in enumerate(branches(model, part)):
                wide = widened(piece := part_graph(model, each))
                restore_interface(wide, piece, keep=HALVES)
                content = wide.SerializeToString(deterministic=True)
                (out / host_file(number, branch)).write_bytes(content)
    ports = {value.name: declared(value) for value in model.graph.output}
    outputs = {
        name: Tensor(dtype=ports[name].dtype.name, shape=(-1,) * len(ports[name].dims or ()))
        for name in interface.outputs
    }
    return Built(seconds=seconds, outputs=outputs)


def _build_loop(graph: Path, manifest: Manifest, loop: Loop, out: Path) -> Built:
    """A decoder reads its prompt and its steps in one engine, with a profile for each."""
    interface, seconds = manifest.interface, 0.0
    with tempfile.TemporaryDirectory() as scratch:
        saved = [
            (files.save(piece, Path(scratch) / str(number)), [v.name for v in piece.graph.input])
            for number, piece in enumerate(engine_graphs(files.load(graph), interface, loop))
        ]
        for number, (file, inputs) in enumerate(saved):
            shapes = part_shapes(interface, interface.parts[number], *manifest.batch_range)
            taken = {name: shapes[name] for name in inputs}
            more = [taken | {SLOTS: ((1,), (1,), (1,))}] if loop.prompt > 1 else []
            how = manifest.settings, manifest.tf32, out / manifest.engine_file(number)
            seconds += build_safely(file, taken, *how, *more).seconds
    return Built(seconds=seconds, outputs={TOKENS: Tensor(dtype="int64", shape=(-1, loop.output))})


def parser_refusals(
    target: Target, piece: ModelProto, interface: Interface, part: Part
) -> list[str]:
    """Some of the nodes in one engine's graph that TensorRT does not take, if there are any."""
    sizes = (interface.only_batch or 1, interface.only_batch or 2)
    with tempfile.TemporaryDirectory() as scratch:
        job = (
            files.save(piece, Path(scratch)),
            target,
            open_dims(part_shapes(interface, part, *sizes)),
        )
        return isolated("TensorRT's parser", refused_nodes, *job, seconds=HANG_S)
