"""Every name of TensorRT's that the source uses, against classic TensorRT's own bindings.

Its libraries need a GPU and are gigabytes large. The bindings import against empty ones.
"""

import ast
import inspect
import json
import re
import sys

import pytest
from projects import ROOT, command

RELEASES = {
    "tensorrt-cu12-bindings==10.12.*": 10,
    "tensorrt-cu13-bindings==10.16.*": 10,
    "tensorrt-cu13-bindings==11.*": 11,
}
# The classes whose objects the source holds.
USED = [
    "Builder", "IBuilderConfig", "ICudaEngine", "EngineInspector", "IExecutionContext", "ILayer",
    "ILogger", "INetworkDefinition", "IOutputAllocator", "IPluginRegistry", "IProfiler",
    "IProgressMonitor", "ITensor", "ITimingCache", "OnnxParser", "ParserError", "Runtime",
]  # fmt: skip
# The source reaches these only where the runtime is TensorRT-RTX.
RTX_ONLY = {
    "ComputeCapability", "DynamicShapesKernelSpecializationStrategy", "num_compute_capabilities",
    "set_compute_capability",
}  # fmt: skip
LIST_NAMES = """import json, os, sys
sys.setdlopenflags(os.RTLD_LAZY)
from tensorrt_bindings import tensorrt as api
print(json.dumps({name: dir(getattr(api, name)) for name in dir(api)}))
os._exit(0)
"""


def names_in_the_source():
    """Each attribute and method in a module that touches TensorRT, and each `api.NAME.MEMBER`."""
    attributes, paths = set(), set()
    for file in (ROOT / "src").rglob("*.py"):
        if "trtforge.runtime" not in (text := file.read_text()) or file.stem == "nvjpeg":
            continue
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.FunctionDef):
                attributes.add(node.name)
            elif isinstance(node, ast.Attribute):
                attributes.add(node.attr)
                *_, path = f".{ast.unparse(node)}".partition(".api.")
                paths |= {tuple(path.split("(")[0].split(".")[:2])} if path else set()
    return attributes, paths


@pytest.mark.parametrize("release", RELEASES)
def test_classic_tensorrt_has_every_name_that_is_used(release, tmp_path):
    import tensorrt_rtx

    install = "uv", "pip", "install", "--python", sys.executable, "--no-deps", "--target", tmp_path
    assert (done := command(*install, release)).returncode == 0, done.stdout
    wanted = command("nm", "-Du", "-fposix", tmp_path / "tensorrt_bindings/tensorrt.so").stdout
    functions = re.findall(r"(?m)^((?:get|create|init)\w+) ", wanted)
    (source := tmp_path / "empty.c").write_text(
        "".join(f"int {f}() {{ return 0; }}" for f in functions)
    )
    for library in ("nvinfer", "nvonnxparser", "nvinfer_plugin"):
        stub = tmp_path / f"lib{library}.so.{RELEASES[release]}"
        assert command("gcc", "-shared", "-fPIC", source, "-o", stub).returncode == 0
    (tmp_path / "tensorrt_bindings/__init__.py").write_text("")
    done = command(sys.executable, "-uc", LIST_NAMES, cwd=tmp_path, LD_LIBRARY_PATH=str(tmp_path))
    assert done.returncode == 0, done.stdout
    classic, (attributes, paths) = json.loads(done.stdout), names_in_the_source()

    paths |= {
        (name, member)
        for name in USED
        for member, _ in inspect.getmembers(getattr(tensorrt_rtx, name))
        if member in attributes and not member.startswith("_")
    }
    assert {("IExecutionContext", "execute_async_v3"), ("TensorLocation", "DEVICE")} <= paths
    missing = {
        path
        for path in paths
        if path[0] not in classic or not {*path[1:]} <= {*classic[path[0]]}
        if RTX_ONLY.isdisjoint(path)
    }
    assert missing == set()
