"""Bundles and Triton repositories."""

import importlib.metadata
import importlib.util
import json
import random
import shutil
import sys
import tomllib

import pytest
import transformers
from conftest import no_gpu_reason
from google.protobuf import text_format
from graphs import convnet, graph, normal
from PIL import Image
from projects import ROOT, Project, command

from trtforge import Engine, TrtforgeError
from trtforge.core.records.preprocessing import Preprocessing
from trtforge.report.package import triton
from trtforge.runtime.checks.integrity import check_bundle
from trtforge.runtime.manifest import Manifest
from trtforge.tasks.modalities.images import ImageEncoder

BUNDLE = "models/package/bundles/net_batch_4"
SERVING_ONLY = """import sys
class Blocker:
    def find_spec(self, name, path, target=None):
        ours = ("_", "trtforge", "numpy", "ml_dtypes", "cuda", "tensorrt", "nvidia", "pydantic",
                "diskcache",
                "annotated_types", "typing_")
        if not (name.startswith(ours) or name.split(".")[0] in sys.stdlib_module_names):
            raise ModuleNotFoundError(name)
sys.meta_path.insert(0, Blocker())
import numpy, trtforge, trtforge.runtime.gpu.dlpack
try:
    print(trtforge.Engine.load(sys.argv[1]).run(numpy.ones((5, 3, 8, 8), "f"))["logits"].shape)
except trtforge.TrtforgeError as error:
    print(error)
"""


def package(project):
    project.run()
    project.stage("gate")
    project.stage("package")
    return project


@pytest.fixture(scope="module")
def packaged(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("package"), package={"allow_emulated": True})
    for number in range(12):
        pixels = (normal(8, 8, 3, seed=number) * 60 + 128).clip(0, 255).astype("u1")
        Image.fromarray(pixels).save(project.folder / f"data/{number}.png")
    project.give(convnet()).model(data="data", classes=list("abcé"), task="classification")
    return package(project)


@pytest.fixture
def copy(packaged, tmp_path):
    project = Project(shutil.copytree(packaged.folder, tmp_path / "copy"))
    return project.configure(**json.loads(json.dumps(packaged.params)))


def test_a_bundle_holds_what_serving_needs(packaged):
    bundle = packaged.folder / BUNDLE
    assert (bundle / "labels.txt").read_text("utf-8") == "a\nb\nc\né\n"
    assert json.loads((bundle / "preprocessing/preprocessing.json").read_text())["kind"] == "image"
    row = packaged.rows()["fp16", 4]
    row["accuracy"]["outputs"]["logits"] |= {"worst_sample": None, "worst_sample_name": None}
    assert json.loads((bundle / "bundle.json").read_text())["result"] == row
    checked = command("sha256sum", "--check", "SHA256SUMS", cwd=bundle)
    assert (checked.returncode, checked.stdout.count(": OK")) == (0, 9)
    check_bundle(bundle)


def test_a_flipped_bit_or_a_missing_file_anywhere_is_refused(copy):
    bundle, rng = copy.folder / BUNDLE, random.Random(0)
    for file in (file for file in sorted(bundle.rglob("*")) if file.is_file()):
        whole = file.read_bytes()
        places = range(len(whole)) if file.name == "SHA256SUMS" else [rng.randrange(len(whole))]
        for place in places:
            damaged = bytearray(whole)
            damaged[place] ^= 1 << rng.randrange(8)
            file.write_bytes(damaged)
            with pytest.raises(TrtforgeError, match="The bundle is damaged"):
                Engine.load(bundle)
        file.unlink()
        with pytest.raises(TrtforgeError, match=r"The bundle is damaged|Copy the engine's whole"):
            Engine.load(bundle)
        file.write_bytes(whole)


def test_a_bundle_loads_with_only_the_serving_dependencies(packaged):
    printed = command(sys.executable, "-c", SERVING_ONLY, packaged.folder / BUNDLE).stdout
    assert printed.startswith("an engine needs an NVIDIA GPU" if no_gpu_reason() else "(5, 4)")


def test_the_serving_distribution_follows_the_main_one():
    main, serving = (
        tomllib.loads((folder / "pyproject.toml").read_text())["project"]
        for folder in (ROOT, ROOT / "serving")
    )
    assert serving["version"] == main["version"]
    extras = serving["optional-dependencies"]
    needed = {each for group in (serving["dependencies"], *extras.values()) for each in group}
    # Triton before 24.11 cannot use NumPy 2.
    optional = (each for group in main["optional-dependencies"].values() for each in group)
    assert needed - {*main["dependencies"], *optional} == {"numpy>=1.26"}


def test_emulation_alone_packages_nothing_by_default(copy):
    package(copy.configure(package={}))
    assert (copy.folder / BUNDLE).exists() == (not no_gpu_reason())
    contents = (copy.folder / "models/package/contents.txt").read_text()
    assert ("package.allow_emulated" in contents) == bool(no_gpu_reason())


def test_a_failed_engine_is_not_packaged_and_takes_the_old_package_away(copy):
    copy.model(accuracy={"relative_error": 1e-7}).run()
    assert not (copy.folder / "models/package").exists()
    with pytest.raises(TrtforgeError, match="the gate is closed"):
        copy.stage("gate")
    with pytest.raises(TrtforgeError, match="the gate has not passed this report"):
        copy.stage("package")


def test_an_engine_that_changed_after_validation_is_not_packaged(copy):
    with (copy.folder / copy.rows()["fp16", 4]["engine"]).open("ab") as engine:
        engine.write(b"\0")
    with pytest.raises(TrtforgeError, match="does not match its checksum"):
        copy.stage("package")


@pytest.mark.parametrize("processor", [False, True])
def test_a_uint8_bundles_preprocessing_stops_at_pixels(copy, processor):
    if processor:
        config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1])
        transformers.ResNetForImageClassification(config).save_pretrained(copy.folder / "hub")
        transformers.ViTImageProcessor(size={"height": 8, "width": 8}).save_pretrained(
            copy.folder / "hub"
        )
        copy.model(source="hf:hub", classes=None)
    else:
        copy.model(preprocess={"mean": [0.5, 0.4, 0.3], "std": 0.2})
    package(copy.configure(precisions=["auto"]).model(input_type="uint8", recipes={4: {}}))
    folder, picture = copy.folder / BUNDLE / "preprocessing", Image.new("RGB", (9, 9), (9, 99, 199))
    (pixels,) = ImageEncoder(Preprocessing.load(folder), folder).arrays(picture, 8, 8).values()
    assert pixels[0, :, 4, 4].tolist() == [9, 99, 199]


@pytest.fixture(scope="module")
def parse():
    """With Triton's own schema. Importing it as a module would need gRPC."""
    file = importlib.metadata.distribution("tritonclient").locate_file("tritonclient/grpc")
    spec = importlib.util.spec_from_file_location("schema", file / "model_config_pb2.py")
    spec.loader.exec_module(schema := importlib.util.module_from_spec(spec))
    return lambda text: text_format.Parse(text, schema.ModelConfig())


def test_the_triton_repository_has_a_valid_config_and_the_engine(packaged, parse):
    folder = packaged.folder / "models/package/triton/net_batch_4"
    config = parse((folder / "config.pbtxt").read_text())
    assert (config.name, [port.name for port in config.output]) == (folder.name, ["logits"])
    assert (
        folder / "1" / {"python": "model.py", "tensorrt": "model.plan"}[config.backend]
    ).exists()


@pytest.mark.parametrize(
    ("runtime", "least", "overlaps", "backend", "max_batch", "dims"),
    [
        ("tensorrt", 4, 0, "tensorrt", 0, [4, 3, 8, 8]),
        ("tensorrt", 1, 0, "tensorrt", 4, [3, 8, 8]),
        ("tensorrt", 2, 0, "tensorrt", 0, [-1, 3, 8, 8]),
        ("tensorrt", 4, 21, "python", 4, [3, 8, 8]),
        ("tensorrt", 4, None, "python", 4, [3, 8, 8]),
        ("tensorrt-rtx", 4, 0, "python", 4, [3, 8, 8]),
    ],
)
def test_triton_batches_only_what_the_engine_can(
    packaged, parse, runtime, least, overlaps, backend, max_batch, dims
):
    manifest, name = Manifest.load(packaged.folder / BUNDLE), 'a"} \\ é\n'
    manifest.settings.target.runtime.name, manifest.batch_range = runtime, (least, 4)
    manifest.shapes = {name: ((least, 3, 8, 8), *manifest.shapes["image"][1:])}
    manifest.interface.inputs = {name: manifest.interface.inputs["image"]}
    config = parse(triton.config(manifest, "net", triton.runs_natively(manifest, overlaps)))
    assert (config.backend, config.max_batch_size) == (backend, max_batch)
    assert (config.input[0].name, config.input[0].dims) == (name, dims)


@pytest.mark.parametrize(
    ("node", "batch", "max_batch", "dims"),
    [
        ("Squeeze(x)", 1, 1, [3, 5]),
        ("Squeeze(x)", 4, 4, [3, 5]),
        ("Flatten<axis=2>(x)", 4, 0, [-1, 5]),
    ],
)
def test_triton_is_told_the_shape_that_the_engine_returns(
    project, parse, node, batch, max_batch, dims
):
    model = graph(f"(float[batch, 3, 5] x) => (float[?, ?] y) {{ y = {node} }}")
    project.configure(precisions=["fp32"], batch_sizes=[batch]).give(model, x=normal(20, 3, 5))
    engine = project.folder / project.run()["fp32", batch]["engine"]
    manifest = Manifest.load(engine.parent)
    config = parse(triton.config(manifest, "net", native=False))
    assert (config.max_batch_size, config.output[0].dims) == (max_batch, dims)
