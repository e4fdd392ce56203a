"""How each stage's time grows with the graph: chains of 300 and of 3,000 nodes.

    python benchmarks/graph_size.py [PRECISION ...]

The target: no stage takes over 12 times as long for 10 times the nodes. Stages run in this process,
after a small run that pays for the imports, so that no fixed cost flatters a ratio.
"""

import contextlib
import io
import sys
import tempfile
import time
from pathlib import Path

from common import Project, graph, normal

from trtforge.project.declared import PIPELINE
from trtforge.project.params.load import load_params
from trtforge.project.run.jobs import plan

MOST = 12
TOO_SHORT_S = 1


def seconds(nodes: int, precisions: list[str]) -> dict[str, float]:
    """For each job, on blocks of MatMul, Tanh and a residual Add."""
    count, found = nodes // 3, {}
    blocks = (
        f"m{n} = MatMul(x{n}, w{n})\nt{n} = Tanh(m{n})\nx{n + 1} = Add(x{n}, t{n})\n"
        for n in range(count)
    )
    text = f"(float[batch, 32] x0) => (float[batch, 32] x{count}) {{ {''.join(blocks)} }}"
    model = graph(text, **{f"w{n}": normal(32, 32, seed=n, scale=0.002) for n in range(count)})
    with tempfile.TemporaryDirectory() as folder:
        project = Project(folder, precisions=precisions).give(model, x0=normal(24, 32))
        project.stage("probe")
        for job in plan(PIPELINE, load_params(Path(folder, "params.yaml"))):
            started = time.perf_counter()
            with contextlib.redirect_stdout(io.StringIO()):
                project.stage(job.stage.name, job.cell.model, job.cell.precision, job.cell.batch)
            found[job.name] = time.perf_counter() - started
    return found


def main(precisions: list[str]) -> int:
    _, small, large = (seconds(nodes, precisions) for nodes in (6, 300, 3000))
    ratios = {name: large[name] / small[name] for name in large if large[name] > TOO_SHORT_S}
    for name, ratio in ratios.items():
        print(f"{name:28} {small[name]:6.2f} s {large[name]:7.2f} s {ratio:5.1f} times")
    return int(max(ratios.values()) > MOST)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or ["fp32", "fp16", "bf16", "int8"]))
