"""Which kind of model a `source` names, and what its content hangs on."""

from pathlib import Path
from typing import Literal

from trtforge.core import usercode
from trtforge.core.errors import TrtforgeError, explained
from trtforge.core.inputs import existing_file

Kind = Literal["onnx", "pt2", "keras", "timm", "hf", "module"]
SUFFIXES: dict[str, Kind] = {".onnx": "onnx", ".pt2": "pt2", ".keras": "keras"}
CHECKPOINTS = {".pt", ".pth", ".ckpt", ".safetensors", ".bin"}


def kind_of(source: str) -> Kind:
    """Which exporter a `source` value needs."""
    if source.startswith("timm:"):
        return "timm"
    if source.startswith("hf:"):
        return "hf"
    if usercode.is_reference(source):
        return "module"
    suffix = Path(source).suffix.lower()
    if suffix in CHECKPOINTS:
        raise TrtforgeError(
            f"{source} holds weights, but not the code of the model.",
            "Set `source: module:function` to the function that makes it, and name this file "
            "as `checkpoint`.",
        )
    if suffix not in SUFFIXES:
        raise TrtforgeError(
            f'the source "{source}" is of no known kind.',
            "Give a .onnx, .pt2 or .keras file, timm:NAME, hf:ORG/NAME or module:function.",
        )
    return SUFFIXES[suffix]


def source_files(source: str) -> list[Path]:
    """The local files that make up a source."""
    kind = kind_of(source)
    if kind == "onnx":
        from trtforge.compiler.graph.files import weight_files

        file = existing_file(source, "the model")
        return [
            file,
            *(existing_file(part, f"the weights of {file}") for part in weight_files(file)),
        ]
    if kind == "hf" and (folder := Path(source.removeprefix("hf:"))).is_dir():
        return [folder]
    return [existing_file(source, "the model")] if kind in ("pt2", "keras") else []


def hub_file(source: str, revision: str | None) -> Path:
    """The cached file that stands for a hub model. Its folder is named for the commit.

    The hub is asked only when nothing is cached, so a project does not move under its user.
    """
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    scheme, name = source.split(":", 1)
    file = "model.safetensors" if scheme == "timm" else "config.json"
    way_out = (
        "Check the name, the `revision` and the network. A private model needs `hf auth login`."
    )
    with explained(f"cannot download {source}.", way_out):
        repository = name if scheme == "hf" else _timm_repository(name)
        cached = try_to_load_from_cache(repository, file, revision=revision)
        return Path(
            cached
            if isinstance(cached, str)
            else hf_hub_download(repository, file, revision=revision)
        )


def _timm_repository(name: str) -> str:
    if "." in name:
        return f"timm/{name}"
    import timm

    if not timm.is_model_pretrained(name):
        raise TrtforgeError(f'timm has no pretrained "{name}".', "See timm.list_pretrained().")
    return timm.get_pretrained_cfg(name).hf_hub_id
