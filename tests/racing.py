"""An engine whose kernels race: ResNet-18 in fp16 at batch size 8, with no auxiliary streams."""

import contextlib
import functools

import pytest
import torch
import torchvision
from graphs import normal
from projects import Project

from trtforge.compiler.build import engine as build
from trtforge.project import Cell
from trtforge.runtime.manifest import ENGINE, Manifest
from trtforge.runtime.tensorrt import library


def resnet18(folder, **params):
    """A project with seeded weights, up to its build."""
    project = Project(folder, batch_sizes=[8], **params).model(task="other")
    torch.manual_seed(0)
    ports = {"input_names": ["x"], "output_names": ["y"], "dynamic_axes": {"x": {0: "batch"}}}
    net, example = torchvision.models.resnet18().eval(), (torch.zeros(2, 3, 224, 224),)
    torch.onnx.export(net, example, project.folder / "data/net.onnx", dynamo=False, **ports)
    return project.give(x=normal(12, 3, 224, 224)).until("build")


def rebuild_on_one_stream(project):
    """Without auxiliary streams, a shortcut's convolution runs just before the one that adds it."""
    cell = Cell("net", "fp16", 8)
    with contextlib.chdir(project.folder), pytest.MonkeyPatch.context() as patch:
        manifest = Manifest.load(cell.engine)
        import polygraphy.config

        polygraphy.config.USE_TENSORRT_RTX = library.load(
            manifest.settings.target.runtime.name
        ).is_rtx
        from polygraphy.backend import trt

        patch.setattr(trt, "CreateConfig", functools.partial(trt.CreateConfig, max_aux_streams=0))
        serialized = build.build(cell.lowered / "model.onnx", manifest.shapes, manifest.settings)
        (cell.engine / ENGINE).write_bytes(serialized)
        (cell.engine / Manifest.FILE).unlink()
        manifest.seal(cell.engine, [])
        manifest.save(cell.engine)
    return project
