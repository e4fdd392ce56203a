"""The kernels into which TensorRT-RTX fuses a graph, in their order. It needs no GPU.

    python benchmarks/list_kernels.py PROJECT MODEL PRECISION BATCH

The cell must be built, as one engine. A name that holds Move, Tran or Repl is a copy.
"""

import os
import re
import sys

import tensorrt_rtx as trt

from trtforge.engine.manifest import Manifest
from trtforge.precision.records import graph_folder
from trtforge.project import Cell
from trtforge.project.declared.engines import SEARCH

KERNEL = re.compile(r"^Name: (.*?), LayerType: (\w+), .*?Outputs: (.*)", re.MULTILINE)


class Transcript(trt.ILogger):
    lines: list[str] = []

    def log(self, _: object, message: str) -> None:
        self.lines.append(message)


def main(project: str, model: str, precision: str, batch: str) -> None:
    os.chdir(project)
    cell, transcript = Cell(model, precision, int(batch)), Transcript()
    shapes, builder = Manifest.load(cell.engine).shapes, trt.Builder(transcript)
    network, config = builder.create_network(0), builder.create_builder_config()
    parser = trt.OnnxParser(network, transcript)
    parser.parse_from_file(str(graph_folder(SEARCH.path(cell), cell.lowered) / "model.onnx"))
    for tensor in map(network.get_input, range(network.num_inputs)):
        tensor.shape = shapes[tensor.name][1]
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    builder.build_serialized_network(network, config)
    for name, kind, outputs in KERNEL.findall("\n".join(transcript.lines)):
        print(f"{kind:16}", name[-80:], *re.findall(r"Dimensions: (\[.*?\])", outputs))


if __name__ == "__main__":
    main(*sys.argv[1:])
