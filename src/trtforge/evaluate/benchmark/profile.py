"""The time and type of each of an engine's layers, from a run apart from the timed ones."""

import re
import statistics
from collections import defaultdict
from typing import Any

from trtforge.core.tensors import Arrays
from trtforge.evaluate.benchmark.limits import kind_of
from trtforge.evaluate.benchmark.statistics import Layer
from trtforge.runtime.tensorrt.runner import Runner

RUNS = 15


def profile_layers(runner: Runner, feed: Arrays) -> list[Layer]:
    """Layers are launched one by one here, so their times sum to more than a graph launch."""
    times = defaultdict(list)
    own = Runner(runner.plan)
    own.run(feed)
    own.launcher.launch_layer_by_layer(lambda name, ms: times[name].append(ms))
    for _ in range(RUNS):
        own.launch(transfers=False)
        own.stream.wait()
    described = {layer["Name"]: layer for layer in runner.plan.layers() if isinstance(layer, dict)}
    return [
        _layer(name, described.get(name, {}), statistics.median(ms)) for name, ms in times.items()
    ]


def _layer(name: str, description: dict[str, Any], ms: float) -> Layer:
    fused = dict.fromkeys(re.findall(r"\[ONNX Layer: (.*?)\]", description.get("Metadata", "")))
    tensors = description.get("Inputs", ())
    types = dict.fromkeys(t.get("Datatype") or t.get("Format/Datatype", "") for t in tensors)
    kind = kind_of(description.get("LayerType", ""), name) if description else ""
    return Layer(name=" + ".join(fused) or name, input_types=", ".join(types), ms=ms, kind=kind)
