"""The graph that runs where a caller asks for the CPU."""

import shutil
from collections.abc import Iterable
from pathlib import Path

from trtforge.compiler.graph import files
from trtforge.compiler.graph.parts import part_graph
from trtforge.compiler.graph.widen import widened
from trtforge.core.records.graph import PreparedInfo
from trtforge.runtime.cpu import CPU, OPERATORS, graph_files


def write_cpu_graph(prepared: Path, libraries: Iterable[str], folder: Path) -> Path:
    """The prepared graph in fp32, with its custom operators, where `open_on_cpu` looks for it."""
    out = folder / CPU
    model, interface = (
        widened(files.load(prepared / files.MODEL)),
        PreparedInfo.load(prepared).interface,
    )
    for number, file in enumerate(graph_files(folder, interface)):
        graph = part_graph(model, interface.parts[number]) if interface.loop else model
        files.save(graph, file.parent)
    for library in map(Path, libraries):
        (out / OPERATORS).mkdir(exist_ok=True)
        shutil.copyfile(library, out / OPERATORS / library.name)
    return out
