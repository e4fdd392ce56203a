"""What a bundle of any release says about its items and its answers."""

from pathlib import Path

from trtforge.core.batching import Input, Interface, Pixels
from trtforge.core.config.data import Range
from trtforge.core.errors import TrtforgeError, explained
from trtforge.core.records.preprocessing import Preprocessing
from trtforge.runtime.checks.integrity import read_record
from trtforge.runtime.engine import Device, open_contexts
from trtforge.runtime.manifest import Manifest
from trtforge.serve.model import Model
from trtforge.tasks import TASKS, task_class
from trtforge.tasks.task import Task

LABELS = "labels.txt"
PREPROCESSING = "preprocessing"


def open_bundle(
    folder: Path,
    manifest: Manifest,
    device: Device,
    gpu_decoding: bool = True,
    seed: int | None = 0,
) -> Model:
    """The GPU decodes JPEG files only if that passed the bundle's validation.

    Its other kernels compute what the CPU does, so they run unless validation saw them differ.
    """
    task = open_task(read_preprocessing(folder, manifest.interface), folder / PREPROCESSING)
    contexts, ports = (
        open_contexts(folder, manifest, device),
        _given_ports(manifest.interface.served),
    )
    model = Model(contexts, task, ports, takes_arrays=not has_preprocessing(folder), seed=seed)
    verdict = read_record(folder)["result"].get("gpu_decoding") or {}
    if verdict.get("kernels_passed") is not False:
        model.use_gpu(decode=gpu_decoding and verdict.get("passed", False))
    return model


def has_preprocessing(bundle: Path) -> bool:
    """Whether its items are images, texts or audio clips, rather than arrays."""
    file = bundle / PREPROCESSING / Preprocessing.FILE
    return file.exists() and Preprocessing.load(file).kind != "arrays"


def read_preprocessing(bundle: Path, interface: Interface) -> Preprocessing:
    """Earlier releases kept the sizes, the task and the classes elsewhere in the bundle."""
    task = read_record(bundle)["data"]["task"]
    if has_preprocessing(bundle):
        preprocessing = Preprocessing.load(bundle / PREPROCESSING)
        preprocessing.task = preprocessing.task or task
        preprocessing.sizes = preprocessing.sizes or _sizes(
            preprocessing, interface.inputs[preprocessing.inputs[0]]
        )
    elif (bundle / PREPROCESSING / Preprocessing.FILE).exists():
        preprocessing = Preprocessing.load(bundle / PREPROCESSING)
    else:
        # Only a task that reads its answers from the outputs alone can serve arrays.
        task = task if task in TASKS and task_class(task).takes is None else None
        preprocessing = Preprocessing(kind="arrays", inputs=list(interface.given), task=task)
    if not preprocessing.classes and (bundle / LABELS).exists():
        preprocessing.classes = (bundle / LABELS).read_text("utf-8").removesuffix("\n").split("\n")
    return preprocessing


def open_task(preprocessing: Preprocessing, folder: Path) -> Task:
    """`folder` holds the tokenizer or the processor, if there is one."""
    if (preprocessing.task or "other") not in TASKS:
        raise TrtforgeError(
            f'this trtforge has no task "{preprocessing.task}".', "Upgrade trtforge."
        )
    way_out = "Install trtforge-serving with the extra for its items: images, text or audio."
    with explained(f"cannot load the task {preprocessing.task}.", way_out):
        return task_class(preprocessing.task)(preprocessing, folder)


def _given_ports(interface: Interface) -> dict[str, Input]:
    """The inputs as a bundle's preprocessing fills them: for a uint8 engine it stops at pixels."""
    unchanged = {"pixels": Pixels(gain=[1], offset=[0], channels_last=False)}
    return {
        name: port.model_copy(update=unchanged) if port.pixels else port
        for name, port in interface.given.items()
    }


def _sizes(preprocessing: Preprocessing, port: Input) -> list[Range]:
    axes = (
        (1,) if preprocessing.kind != "image" else (1, 2) if preprocessing.channels_last else (2, 3)
    )
    return [Range(min=port.min_shape[a], opt=port.shape[a], max=port.max_shape[a]) for a in axes]
