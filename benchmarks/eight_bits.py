"""One large product and one convolution, each alone, at fp16, int8 and fp8 on a GPU.

    python benchmarks/eight_bits.py FOLDER

A kernel's time is from the layer profile, and leaves out the casts and quantising around it. If no
8-bit kernel is faster than fp16's, no form of a graph can gain. With no GPU, nothing is timed.
"""

import sys
from pathlib import Path

from common import Project, graph, normal

from trtforge.evaluate.benchmark.statistics import Timing
from trtforge.project import Cell
from trtforge.report.figures import shares

BATCH, PRECISIONS = 32, ["fp16", "int8", "fp8"]
# The node, a sample's shape and the weight's.
LAYERS = {
    "product": ("MatMul(x, w)", (256, 4096), (4096, 4096)),
    "convolution": ("Conv<pads=[1, 1, 1, 1]>(x, w)", (256, 56, 56), (256, 256, 3, 3)),
}


def measure(folder: Path, name: str) -> None:
    node, sample, weight = LAYERS[name]
    tensor = f"float[batch, {', '.join(map(str, sample))}]"
    model = graph(f"({tensor} x) => ({tensor} y) {{ y = {node} }}", w=normal(*weight, scale=0.02))
    project = Project(folder / name, precisions=PRECISIONS, batch_sizes=[BATCH])
    project.configure(benchmark={"duration_s": 1}).give(model, x=normal(8, *sample))
    kernel_ms = {}
    for (precision, _), row in project.run().items():
        said = f"{row['status']}, multiplies in {shares(row['multiply_add_share']) or 'nothing'}"
        layers = Timing.load(project.folder / Cell("net", precision, BATCH).timing).layers
        if layers:
            ms = kernel_ms[precision] = max(each.ms or 0 for each in layers)
            said += f"; its longest kernel {ms:.3f} ms, {kernel_ms['fp16'] / ms:.2f} times fp16's"
            said += f" speed; the engine {row['latency_ms']['median']:.3f} ms"
        print(f"{name}, {precision}: {said}{'' if layers else '; not timed'}", flush=True)


if __name__ == "__main__":
    for each in LAYERS:
        measure(Path(sys.argv[1]).resolve(), each)
