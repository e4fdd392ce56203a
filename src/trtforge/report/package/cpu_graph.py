"""The graph that runs where a caller asks for the CPU."""

import shutil
from collections.abc import Iterable
from pathlib import Path

from trtforge.compiler.graph import files
from trtforge.compiler.graph.parts import part_graph
from trtforge.compiler.graph.widen import widened
from trtforge.core.records.graph import PreparedInfo
from trtforge.runtime.backends.onnxruntime import CPU, OPERATORS, cpu_graph_file
from trtforge.runtime.drivers import make_driver


def write_cpu_graph(prepared: Path, libraries: Iterable[str], folder: Path) -> Path:
    """The prepared graph in fp32, with its custom operators, where `open_on_cpu` looks for it."""
    out = folder / CPU
    model, interface = (
        widened(files.load(prepared / files.MODEL)),
        PreparedInfo.load(prepared).interface,
    )
    for number, part in enumerate(make_driver(interface.driver).unsplit(interface).graphs):
        files.save(part_graph(model, part), cpu_graph_file(folder, number, part).parent)
    for library in map(Path, libraries):
        (out / OPERATORS).mkdir(exist_ok=True)
        shutil.copyfile(library, out / OPERATORS / library.name)
    return out
