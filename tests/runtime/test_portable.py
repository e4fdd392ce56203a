"""Engines that are built on one machine and run on another."""

import pytest
from graphs import mlp, normal
from projects import new_dvc_project

pytestmark = pytest.mark.gpu


def test_an_engine_built_with_no_gpu_is_validated_on_one_without_a_rebuild(tmp_path):
    project = new_dvc_project(tmp_path / "project", build={"runtime": "tensorrt-rtx"})
    project.give(mlp(), x=normal(20, 16)).repro(CUDA_VISIBLE_DEVICES="")
    before = project.rows()["fp16", 4]
    ran = {stage.split("@")[0] for stage in project.repro()}
    after = project.rows()["fp16", 4]
    assert ran == {"probe", "validate", "benchmark", "report", "gate", "package"}
    assert (before["validated_on"], after["validated_on"]) == ("emulation", "engine")
    assert (after["status"], after["engine_sha256"]) == ("passed", before["engine_sha256"])
