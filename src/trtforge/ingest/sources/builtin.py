"""The kinds of source that trtforge comes with. Each one's export is in a module of its own."""

import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

from trtforge.core import usercode
from trtforge.core.inputs import existing, existing_file
from trtforge.ingest.sources.adapter_base import adapter_base, base_name
from trtforge.ingest.sources.hub import hub_commit
from trtforge.ingest.sources.source import Source
from trtforge.ingest.sources.timm_weights import IN_A_FOLDER, weights_file
from trtforge.tasks import TASKS, task_class


class OnnxFile(Source):
    """An ONNX file, with any weights that it keeps beside it."""

    form, suffix, is_exported = "a .onnx file", ".onnx", True
    exporter = "trtforge.ingest.sources.from_onnx:export_onnx"

    def files(self) -> list[Path]:
        """The graph, and its external weights."""
        from trtforge.compiler.graph.files import weight_files

        (file,) = super().files()
        return [
            file,
            *(existing_file(part, f"the weights of {file}") for part in weight_files(file)),
        ]


class TorchSource(Source):
    """A model that PyTorch's exporter turns into ONNX."""

    libraries: ClassVar[Sequence[str]] = ("onnxscript", "safetensors", "scipy", "torch")
    extra = "torch"
    warm_imports: ClassVar[Sequence[str]] = ("torch.onnx._internal.exporter._compat",)


class ExportedProgram(TorchSource):
    """A program from `torch.export.save`."""

    form, suffix = "a .pt2 file", ".pt2"
    exporter = "trtforge.ingest.sources.from_pt2:export_pt2"


class TorchScriptFile(TorchSource):
    """A module from `torch.jit.save`."""

    form, keys = "a TorchScript file", ("inputs",)
    exporter = "trtforge.ingest.sources.from_torchscript:export_torchscript"
    warm_imports = ("torch",)

    @classmethod
    def recognises(cls, name: str) -> bool:
        """Checkpoints share two of its suffixes, and differ in that they hold no code."""
        file = Path(name).expanduser()
        if file.suffix.lower() not in (".pt", ".pth"):
            return file.suffix.lower() in (".ts", ".torchscript")
        if not file.is_file():
            return True  # Then `files` says that it is missing.
        try:
            with zipfile.ZipFile(file) as archive:
                return any(each.endswith("/constants.pkl") for each in archive.namelist())
        except zipfile.BadZipFile:
            return False


class KerasFile(TorchSource):
    """A Keras 3 model, which runs on PyTorch."""

    form, suffix = "a .keras file", ".keras"
    exporter = "trtforge.ingest.sources.from_keras:export_keras"
    extra, libraries = "keras", (*TorchSource.libraries, "keras")
    warm_imports = ()  # Keras chooses its backend as it is imported, and that is for the stage.


class Function(TorchSource):
    """A PyTorch module that a function of the user's makes."""

    form, keys = "module:function", ("checkpoint", "inputs")
    exporter = "trtforge.ingest.sources.from_module:export_module"

    @classmethod
    def recognises(cls, name: str) -> bool:
        """Whether it has the form `module:function`."""
        return usercode.is_reference(name)

    def files(self) -> list[Path]:
        """None are known until the function has run."""
        return []

    @property
    def function(self) -> str:
        """The source itself."""
        return self.name


class HubSource(TorchSource):
    """A model with a name on the Hugging Face hub, written after a scheme such as `hf:`."""

    @classmethod
    def recognises(cls, name: str) -> bool:
        """Whether it starts with this source's scheme."""
        return name.startswith(f"{cls.form.partition(':')[0]}:")

    @property
    def model_name(self) -> str:
        """What follows the scheme."""
        return self.name.partition(":")[2]


class Timm(HubSource):
    """One of timm's architectures, with its pretrained weights or a checkpoint."""

    form, keys = "timm:NAME", ("revision", "checkpoint")
    exporter = "trtforge.ingest.sources.from_timm:export_timm"
    library = "trtforge.ingest.libraries.in_timm:Timm"
    extra, libraries = "timm", (*TorchSource.libraries, "huggingface-hub", "timm")

    def files(self) -> list[Path]:
        """Its folder, if it is one."""
        if not self.model_name.startswith(IN_A_FOLDER):
            return []
        return [existing(self.model_name.removeprefix(IN_A_FOLDER), "the model")]

    def commit(self, revision: str | None) -> str | None:
        """That of the cached weights, which are downloaded if there are none."""
        file = None if self.files() else weights_file(self.model_name, revision)
        return file.parent.name if file else None


class HuggingFace(HubSource):
    """A model of transformers, on the hub or in a folder."""

    form, keys, free_axes = "hf:ORG/NAME", ("revision",), ("sequence",)
    exporter = "trtforge.ingest.sources.from_hf:export_hf"
    library = "trtforge.ingest.libraries.in_hf:open_hf"
    # Without torchvision, transformers would silently resize images in another way.
    libraries = (*TorchSource.libraries, "huggingface-hub", "torchvision", "transformers")
    extra = "hf"
    data_libraries = ("torch", "torchvision")

    def files(self) -> list[Path]:
        """Its folder, if it is one, and that of an adapter's base."""
        names = [self.model_name, *filter(None, [base_name(self.model_name)])]
        return [Path(name) for name in names if Path(name).is_dir()]

    def commit(self, revision: str | None) -> str | None:
        """That of the cached copy, which is downloaded if need be. An adapter has its base's."""
        if not Path(self.model_name).is_dir():
            return hub_commit(self.model_name, revision)
        base = adapter_base(self.model_name, revision)
        return base[1] if base else None

    @property
    def tasks(self) -> Sequence[str]:
        """Any, since its config says which only once it is exported."""
        return list(TASKS)

    def export_task(self, task: str | None) -> str | None:
        """One that takes a head which has another task by default."""
        return task if task_class(task).named_heads else None
