"""What is decided about runtimes and cards before TensorRT is asked anything."""

import pytest

from trtforge import TrtforgeError
from trtforge.compiler.build import network
from trtforge.compiler.build.machine import advice
from trtforge.core.batching import Interface
from trtforge.core.errors import UnsupportedError
from trtforge.core.records.hardware import BuildSettings, Gpu, Machine, Runtime
from trtforge.project.steps.search import SearchSettings, search_width
from trtforge.runtime.manifest import Manifest
from trtforge.runtime.tensorrt import library

RTX = Runtime(name="tensorrt-rtx", version="1.6.1.120")
CLASSIC = Runtime(name="tensorrt", version="10.14.1")


def card(name="H100", capability="9.0", driver="CUDA 13.0"):
    return Gpu(name=name, compute_capability=capability, memory_mib=1, driver=driver)


def built(using, gpu):
    target = Machine(cpu="", runtime=using, gpu=gpu).target()
    return Manifest(
        model="net",
        precision="fp16",
        settings=BuildSettings(target=target),
        interface=Interface(inputs={}, outputs={}),
        batch_range=(1, 1),
        shapes={},
    )


def test_a_post_release_loads_the_same_engines():
    manifest = built(RTX, None)
    manifest.check_runtime(Runtime(name="tensorrt-rtx", version="1.6.1.120.post1"))
    with pytest.raises(TrtforgeError, match=r"this machine has TensorRT-RTX 1\.6\.1\.121"):
        manifest.check_runtime(Runtime(name="tensorrt-rtx", version="1.6.1.121"))


def test_a_classic_engine_on_another_model_of_card_is_warned_of(caplog):
    manifest = built(CLASSIC, card())
    manifest.check_gpu(card())
    assert caplog.messages == []
    manifest.check_gpu(card("H200"))
    assert "built and validated on H100, and this GPU is H200" in caplog.text


@pytest.mark.parametrize(("made_on", "run_on"), [("7.5", "8.6"), ("8.6", "7.5")])
def test_engines_for_turing_and_for_later_cards_are_kept_apart(made_on, run_on):
    manifest = built(RTX, card(capability=made_on))
    manifest.check_gpu(card(capability=made_on))
    with pytest.raises(TrtforgeError, match="the engine was built for"):
        manifest.check_gpu(card(capability=run_on))


@pytest.mark.parametrize(
    ("precision", "lacking", "having"),
    [("fp8", "8.6", "8.9"), ("bf16", "7.5", "8.0"), ("int4", "7.5", "8.0")],
)
def test_a_precision_that_the_card_lacks_is_refused_before_loading(precision, lacking, having):
    def check(capability):
        manifest = built(RTX, gpu := card(capability=capability))
        manifest.model_copy(update={"precision": precision}).check_gpu(gpu)

    check(having)
    with pytest.raises(UnsupportedError, match=f"{precision} needs compute capability {having}"):
        check(lacking)


def test_only_classic_tensorrt_is_given_plugins():
    targets = (Machine(cpu="", runtime=r, gpu=card()).target(["a.so"]) for r in (CLASSIC, RTX))
    assert [target.plugins for target in targets] == [["a.so"], []]


def test_a_plugins_own_error_is_passed_on():
    missing = 'creator && "Plugin not found, are the plugin name, version, and namespace correct?"'
    assert network._cause("Mine", missing, CLASSIC) == "it has no such operator."
    assert "Could not create the plugin" in network._cause(
        "Mine", "Could not create the plugin.", CLASSIC
    )


def test_classic_tensorrt_builds_one_trial_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setenv("TRTFORGE_CORES", "4")
    (weights := tmp_path / "weights.bin").touch()
    gpu, widths = card().model_copy(update={"memory_mib": 80_000}), []
    for using in (CLASSIC, RTX):
        settings = SearchSettings(
            lower={"precision": "auto"}, build=built(using, gpu).settings, gpu=gpu
        )
        widths.append(search_width(settings, weights))
    assert widths[0] == 1 < widths[1]


def test_an_old_driver_is_refused_before_the_runtime_starts():
    present = library.installed("tensorrt-rtx")
    library.check_driver(present, card())
    with pytest.raises(TrtforgeError, match=r"supports only CUDA 12\.4.*\n.*driver 580"):
        library.check_driver(present, card(driver="CUDA 12.4"))


@pytest.mark.parametrize(
    ("gpu", "said"),
    [
        (card(), "tensorrt-rtx==1.6.1"),
        (card(driver="CUDA 12.4"), "driver 580"),
        (card("V100", "7.0"), "Neither TensorRT runtime"),
        (card("A100", "8.0"), "Install classic TensorRT"),
    ],
)
def test_a_refused_gpu_gets_advice_that_would_work(gpu, said):
    assert said in advice(gpu, RTX)


def test_operators_that_classic_tensorrt_gained_late():
    assert [library.lacks(CLASSIC, op) for op in ("Attention", "RMSNormalization", "Relu")] == [
        False,
        True,
        False,
    ]
    assert not library.lacks(RTX, "RMSNormalization")


def test_a_classic_engine_is_not_loaded_under_a_tf32_override(monkeypatch):
    monkeypatch.setenv(library.TF32_OVERRIDE, "0")
    with pytest.raises(TrtforgeError, match="NVIDIA_TF32_OVERRIDE is set"):
        library.commit_process(CLASSIC, tf32=True)


def test_a_runtime_that_is_not_installed_is_named(monkeypatch):
    monkeypatch.setattr("sys.path", [])
    with pytest.raises(TrtforgeError, match=r"pip install 'tensorrt>=10\.12'"):
        library.choose("tensorrt", has_gpu=True)
