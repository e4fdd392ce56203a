"""The stages that measure: that they work, never how fast."""

import csv

import numpy as np
import pytest
from graphs import convnet, mlp, normal
from projects import QUICK
from slow_layers import LAYERS

from trtforge import TrtforgeError
from trtforge.runtime.gpu import cuda

pytestmark = pytest.mark.gpu


def test_streams_cold_cache_raw_times_and_history(project):
    method = QUICK | {"iterations": 20, "streams": [1, 3], "cold_l2": True, "export_times": True}
    project.configure(benchmark=method).give(mlp(), x=normal(20, 16))
    row = project.run()["fp16", 4]
    assert [each["streams"] for each in row["streams"]] == [1, 3]
    assert project.results()["models"]["net"]["serving"]["batch"] == 4
    times = project.read("results/timing/net/fp16/4/times.json")
    assert max(entry["computeMs"] for entry in times) == row["latency_ms"]["max"]
    with (project.folder / "reports/history.csv").open() as file:
        assert [line["name"] for line in csv.DictReader(file)] == ["net fp16", "net ONNX Runtime"]


def test_auto_times_every_recipe_that_builds(project):
    """The list of precisions ends the search, so a busy machine makes as many trials."""
    project.configure(precisions=["auto"], auto={"seconds": 3600, "precisions": ["fp16", "bf16"]})
    row = project.give(convnet(), image=normal(40, 3, 8, 8)).run()["auto", 4]
    built = [t for t in row["trials"] if t["fate"] not in ("unsupported", "out of time")]
    assert (row["status"], row["validated_on"]) == ("passed", "engine")
    assert len(built) > 1
    assert all(trial["latency_ms"] > 0 for trial in built)


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_in_its_faster_form_passes_on_its_engine(project, name):
    model, shape, _ = LAYERS[name](np.random.default_rng(0))
    project.configure(precisions=["auto"]).model(recipes={4: {"rewrites": [name]}})
    row = project.give(model, x=normal(40, *shape)).run()["auto", 4]
    assert (row["status"], row["validated_on"]) == ("passed", "engine"), row["reason"]
    assert not any("changed nothing" in note for note in row["notes"])


@pytest.mark.alone
def test_gpu_memory_running_out_fails_the_stage_and_is_not_stored(project):
    project.give(mlp(), x=normal(20, 16)).run()
    stored = project.read("results/validation/net/fp16/4/validation.json")
    hog = cuda.DeviceMemory(cuda.free_bytes() - 2**26)
    with pytest.raises(TrtforgeError, match=r"out of memory|Free some"):
        project.stage("validate", "net", "fp16", 4)
    del hog
    assert project.read("results/validation/net/fp16/4/validation.json") == stored
    assert project.run()["fp16", 4]["status"] == "passed"
