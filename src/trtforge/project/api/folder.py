"""The arguments of `optimize` as the files of a project."""

import fcntl
import io
import os
import pickle
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
from pydantic_core import to_jsonable_python
from ruamel.yaml import YAML

from trtforge.core import usercode
from trtforge.core.config.data import MAX_SAMPLES
from trtforge.core.errors import TrtforgeError, explained, nearest
from trtforge.core.stored import write_atomically
from trtforge.core.tensors import portable
from trtforge.project.api import stored
from trtforge.project.generated import generated_files
from trtforge.project.layout import DVC_YAML, MODELS, PARAMS
from trtforge.project.owner import refuse_if_owned
from trtforge.project.params.load import checked_params
from trtforge.project.params.schema import Model, Params

NAME = "model"
CALL = "the call of optimize"
CALL_LOCK = MODELS / ".call"
HEADER = "# Written by trtforge.optimize, which replaces it on every call.\n"
PATH_KEYS = ("source", "data", "calibration_data", "checkpoint", "labels", "classes", "tokenizer")
PATH_LISTS = ("plugins", "onnxruntime_ops", "depends_on")


@contextmanager
def sole_use(folder: Path) -> Iterator[None]:
    """Keep other calls out of the folder, from writing its project until keeping the result."""
    _claim(folder)
    with explained(f"cannot write to {folder}.", "Name another `out`."):
        (folder / MODELS).mkdir(exist_ok=True)
        lock = (folder / CALL_LOCK).open("a")
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise TrtforgeError(
                f"another run is at work in {folder}.", "Wait for it to end, or name another `out`."
            ) from None
        try:
            yield
        finally:  # A DataLoader's lasting workers share the open file, so closing is not enough.
            fcntl.flock(lock, fcntl.LOCK_UN)


def write_project(folder: Path, model: Any, data: Any, given: dict[str, Any]) -> None:
    """Write the parameters, data and stage scripts for one call of `optimize`.

    `given` holds keys of the model and of the project, which share no name.
    """
    sections = {field.alias or name for name, field in Params.model_fields.items()} - {"models"}
    for key in given.keys() - sections - (Model.model_fields.keys() - {"source", "data"}):
        known = sorted([*sections, *Model.model_fields])
        raise TrtforgeError(f'optimize has no argument "{key}".', nearest(key, known))
    own = {key: value for key, value in given.items() if key not in sections}
    own |= {"source": model, "data": data}
    own |= {key: _from_here(own[key]) for key in (*PATH_KEYS, *PATH_LISTS) if key in own}
    for key in (key for key in PATH_LISTS if isinstance(own.get(key), list | tuple)):
        own[key] = list(map(_from_here, own[key]))
    kept = [own["depends_on"]] if isinstance(own.get("depends_on"), str) else own.get("depends_on")
    depends_on, first = list(kept or []), None
    if own.get("call") is not None:
        depends_on += _store_program(own, folder)
    for key in ("calibration_data", "data"):
        if not isinstance(own.get(key), str | None):
            own[key], file, first = _store_data(own[key], key, folder, _most(given))
            depends_on += [file] if usercode.is_reference(own[key]) else []
    if callable(own.get("metric")):
        with explained("cannot save the metric.", "Give it as module:function."):
            write_atomically(folder / stored.METRIC, _pickled(own["metric"]))
        own["metric"], depends_on = f"{stored.__name__}:metric", [*depends_on, stored.METRIC]
    module = None if isinstance(own["source"], str) else own["source"]
    own |= {"source": "data/model.onnx"} if module is not None else {}
    own |= {"depends_on": depends_on} if depends_on else {}
    document = {"models": {NAME: own}, **{k: v for k, v in given.items() if k in sections}}
    document = to_jsonable_python(document, fallback=_plain)
    params = checked_params(document, CALL)
    if module is not None:
        from trtforge.project.api.torch_module import export_once

        example = first if isinstance(data, Iterable) and not isinstance(data, str) else own["data"]
        export_once(
            module, params.models[NAME], params.export.opset, example, folder / own["source"]
        )
        for key in ("inputs", "checkpoint"):  # They are in the export now.
            document["models"][NAME].pop(key, None)
    YAML().dump(document, text := io.StringIO())
    for path, content in (generated_files() | {PARAMS: HEADER + text.getvalue()}).items():
        if path != DVC_YAML:
            write_atomically(folder / path, content.encode())


def _claim(folder: Path) -> None:
    """Make sure that nothing of the user's is overwritten, and that no run is reading there."""
    ours = (folder / PARAMS).is_file() and (folder / PARAMS).read_text("utf-8").startswith(HEADER)
    names = (PARAMS, DVC_YAML, "data", "models", "reports", "stages")
    taken = [name for name in names if (folder / name).exists()]
    if folder.is_file() or (taken and not ours):
        what = "is a file" if folder.is_file() else f'already has "{taken[0]}"'
        raise TrtforgeError(
            f"{folder} {what}, which optimize did not write.", "Name another `out`."
        )
    with explained(f"cannot write to {folder}.", "Name another `out`."):
        if not ours:
            write_atomically(folder / PARAMS, HEADER.encode())
        # These hold copies of the samples, which `git add -A` must not find.
        for name in ("data", "models", "reports"):
            ignored = "report.html\nstale/\n" if name == "reports" else "*\n"
            write_atomically(folder / name / ".gitignore", ignored.encode())
    refuse_if_owned(folder)


def _from_here(value: Any) -> Any:
    """The project's paths start from `out`, and the caller's from its own folder."""
    if isinstance(value, os.PathLike):
        return str(Path(value).expanduser().absolute())
    if not isinstance(value, str):
        return value
    scheme = "hf:" if value.startswith("hf:") else ""
    path = Path(value.removeprefix(scheme)).expanduser()
    # A file that is missing is made absolute too, so that the error says where it was looked for.
    is_path = os.path.exists(path) or (":" not in value and path.suffix)  # noqa: PTH110
    return f"{scheme}{path.absolute()}" if is_path and value != "none" else value


def _most(given: dict[str, Any]) -> int:
    """How many items of an iterable could be wanted. Each holds at least one sample."""
    least = {
        "models": {NAME: {"source": "", "data": ""}},
        "precisions": ["fp32"],
        "batch_sizes": [1],
    }
    wanted = checked_params(least | {"dataset": given.get("dataset")}, CALL).dataset
    return (wanted.evaluation_samples or MAX_SAMPLES) + 8 * wanted.calibration_samples


def _store_data(data: Any, key: str, folder: Path, most: int) -> tuple[str, str, Any]:
    """The `data` value for arrays or an iterable, their file, and their first item."""
    labelled = isinstance(data, tuple) and len(data) == 2 and all(map(_is_arrays, data))
    (folder / "data").mkdir(exist_ok=True)
    if labelled or _is_arrays(data):
        feed, labels = _as_numpy(data) if labelled else (_as_numpy(data), None)
        named = dict(feed) if isinstance(feed, Mapping) else {"array": feed}
        named |= {} if labels is None else {"labels": labels}
        with explained(f"cannot save `{key}`.", "Its arrays must hold numbers."):
            np.savez(folder / (file := f"data/{key}.npz"), allow_pickle=False, **named)
        return file, file, feed
    if not isinstance(data, Iterable):
        raise TrtforgeError(
            f"`{key}` is {type(data).__name__}.", "Give a path, arrays, or an iterable of samples."
        )
    first = None
    with (folder / (file := stored.SAMPLES[key])).open("wb") as stream:
        for item in map(_as_numpy, islice(data, most)):
            pickle.dump(item, stream)
            first = item if first is None else first
    if first is None:
        raise TrtforgeError(f"`{key}` gave nothing.", "A generator can be used only once.")
    return f"{stored.__name__}:{key}", file, first[0] if isinstance(first, tuple) else first


def _store_program(own: dict[str, Any], folder: Path) -> list[str]:
    """Save whatever of a `call`, its model and its items is in memory. Returns their files."""
    import torch

    saved, (call, model, items) = [], (own[key] for key in ("call", "source", "data"))
    if callable(call):
        with explained("cannot save `call`.", "Give it as module:function."):
            write_atomically(folder / stored.CALL, _pickled(call))
        own["call"] = f"{stored.__name__}:call"
        saved.append(stored.CALL)
    if not isinstance(model, str):
        way_out = "Give it as module:function, the name of a function that makes it."
        with explained("cannot save the model.", way_out):
            torch.save(model, folder / stored.MODEL, pickle_module=cloudpickle)
        own["source"] = f"{stored.__name__}:model"
        saved.append(stored.MODEL)
    if not isinstance(items, str):
        if isinstance(items, Mapping) or not isinstance(items, Iterable):
            raise TrtforgeError(
                f"`data` is {type(items).__name__}.", "With `call`, give a list of items."
            )
        with (
            explained("cannot save `data`.", "Give items that can be pickled."),
            (folder / stored.SAMPLES["data"]).open("wb") as stream,
        ):
            for item in islice(items, MAX_SAMPLES):
                # A row of a tensor would be saved with the whole of it.
                cloudpickle.dump(item.clone() if torch.is_tensor(item) else item, stream)
        own["data"] = f"{stored.__name__}:data"
        saved.append(stored.SAMPLES["data"])
    return saved


def _is_arrays(value: Any) -> bool:
    items = value.values() if isinstance(value, Mapping) else [value]
    return all(hasattr(item, "__array__") for item in items)


def _as_numpy(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _as_numpy(item) for name, item in value.items()}
    if isinstance(value, tuple | list) and any(map(_is_arrays, value)):
        # A DataLoader gives a list even where its data set has one tensor.
        return _as_numpy(value[0]) if len(value) == 1 else tuple(map(_as_numpy, value))
    if hasattr(value, "detach"):
        tensor = value.detach().cpu()
        value = tensor.float() if str(tensor.dtype) == "torch.bfloat16" else tensor
    return portable(np.asarray(value))


def _pickled(function: Any) -> bytes:
    """With its code, so that an edit reruns what it scored."""
    module = sys.modules.get(getattr(function, "__module__", ""))
    is_own = module and "site-packages" not in str(getattr(module, "__file__", "site-packages"))
    if module and is_own and module.__name__ != "__main__":
        cloudpickle.register_pickle_by_value(module)
    return cloudpickle.dumps(function)


def _plain(value: Any) -> Any:
    if isinstance(value, range | np.ndarray | np.generic):
        return np.asarray(value).tolist()
    raise TrtforgeError(f"optimize cannot take {value!r}.", "Give numbers, text, lists and dicts.")
