"""PyTorch to ONNX, and the proof that the graph computes what the framework does."""

import ast
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any
from unittest import mock

import numpy as np
import onnx_ir as ir
import torch
from onnx import ModelProto, helper
from torch.utils import _pytree

from trtforge.compiler.graph import edit
from trtforge.compiler.graph.batch_axes import alike
from trtforge.compiler.graph.session import Session
from trtforge.compiler.graph.walk import declared, declared_inputs
from trtforge.core.errors import RunError, TrtforgeError, explained
from trtforge.core.inputs import existing_file
from trtforge.core.tensors import Array, contiguous, is_float, relative_error

Tensors = dict[str, Any]
Axes = Mapping[str, Mapping[int, str]]
SAME_AS_FRAMEWORK = 1e-3
EXPORT_BATCH = 2  # torch.export takes a size of 1 to be fixed.
CHECK_BATCHES = (1, 3)


def trace_options(module: Any, example: Tensors, axes: Axes) -> dict[str, Any]:
    """The arguments with which `torch.export` keeps the named axes dynamic."""
    shapes, args = torch.export.ShapesCollection(), tuple(example.values())
    for name, tensor in example.items():
        shapes[tensor] = dict.fromkeys(axes.get(name, ()), torch.export.Dim.AUTO)
    return {"args": args, "dynamic_shapes": shapes.dynamic_shapes(module, args)}


def to_onnx(
    program: Any, example: Tensors, axes: Axes, opset: int, outputs: Sequence[str] | None = None
) -> ModelProto:
    """Export a module, or an ExportedProgram, with the named axes dynamic."""
    options: dict[str, Any] = {}
    if not isinstance(program, torch.export.ExportedProgram):
        options = trace_options(program, example, axes)
    way_out = "Make `torch.export.export` accept it, or export it yourself and give the .onnx file."
    with explained("PyTorch cannot export the model.", way_out), _without_quadratic_rule():
        exported = torch.onnx.export(program, opset_version=opset, verbose=False, **options)
        model = _serialized(exported.model)
    name_ports(model, example, axes, outputs)
    _name_nodes_after_modules(model)
    # Stack traces would put this machine's paths into the file, and so into its checksum.
    for part in (model.graph, *model.graph.node):
        part.ClearField("metadata_props")
    return model


def _without_quadratic_rule() -> AbstractContextManager[object]:
    """onnxscript's rule that joins two Slices walks the whole graph once for each node."""
    from onnxscript import rewriter
    from onnxscript.rewriter.rules.common import slice_split_rule

    name = "_DEFAULT_REWRITE_RULES"
    rules = tuple(rule for rule in getattr(rewriter, name, ()) if rule is not slice_split_rule)
    return mock.patch.object(rewriter, name, rules, create=True)


def _serialized(model: ir.Model) -> ModelProto:
    """The exporter leaves each linear layer's weights as a transposed view, which copies slowly."""

    def copied(view: ir.TensorProtocol) -> ir.TensorProtocol:
        return ir.Tensor(contiguous(view.numpy()), view.dtype)

    for value in model.graph.initializers.values():
        if type(view := value.const_value) is ir.Tensor and len(view.shape) == 2:
            value.const_value = ir.LazyTensor(partial(copied, view), view.dtype, view.shape)
    return ir.to_proto(model)


def name_ports(
    model: ModelProto, example: Tensors, axes: Axes, outputs: Sequence[str] | None
) -> None:
    """Name inputs, open axes and outputs. An output with an input's name gains `_output`."""
    # The exporter's own renaming can give an output the name of a tensor inside.
    names = dict(zip((value.name for value in model.graph.input), example, strict=True))
    outputs = outputs or [value.name for value in model.graph.output]
    wanted = [f"{name}_output" if name in example else name for name in outputs]
    for value, name in zip(model.graph.output, wanted, strict=False):
        if value.name in names:  # It is an input, or an earlier output, under a second name.
            model.graph.node.append(helper.make_node("Identity", [value.name], [f"{name}/copy"]))
            value.name = f"{name}/copy"
        names[value.name] = name
    edit.rename(model.graph, {name: f"{name}/inner" for name in names.values()} | names)
    for value in model.graph.input:
        open_axes = axes.get(value.name, {})
        dims = enumerate(declared(value).dims or ())
        edit.set_dims(value, [d if isinstance(d, int) else open_axes.get(a, d) for a, d in dims])


def renaming_notes(outputs: Sequence[str] | None, inputs: Collection[str]) -> list[str]:
    """Return a note for each output that `name_ports` gives another name."""
    return [
        f'Output "{name}" has the name of an input, and is now called "{name}_output".'
        for name in outputs or ()
        if name in inputs
    ]


def _name_nodes_after_modules(model: ModelProto) -> None:
    """`layer1.0.conv1/Conv` tells users more than `node_Conv_292`, and lasts across exports."""
    seen: Counter[str] = Counter()
    for node in model.graph.node:
        scopes = {p.key: p.value for p in node.metadata_props}.get(
            "pkg.torch.onnx.name_scopes", "[]"
        )
        weights = [name.removesuffix(".weight") for name in node.input if name.endswith(".weight")]
        module = next(iter([*weights, *ast.literal_eval(scopes)[-2:-1]]), "")
        name = f"{module.removeprefix('wrapped').lstrip('.')}/{node.op_type}".lstrip("/")
        node.name = f"{name}_{seen[name]}" if seen[name] else name
        seen[name] += 1


def check_export(
    model: ModelProto, forward: Callable[..., Any], feeds: Iterable[Tensors], asked: bool = False
) -> float:
    """The largest relative error over the feeds that fit the graph's fixed sizes.

    Where their sizes were `asked` for in `shapes`, one at which neither side runs is left to the
    dataset stage, which names the nearest that do.
    """
    session, worst = Session(model), list[float]()
    is_ranked = any(node.op_type == "TopK" for node in model.graph.node)
    for feed in feeds:
        if not _fits(model, feed):
            continue
        actual, why = None, ""
        try:
            actual = session({name: tensor.numpy() for name, tensor in feed.items()})
        except RunError as failure:
            why = failure.cause
        try:
            results = _in_framework(forward, feed)
        except TrtforgeError:
            if asked and worst and actual is None:
                continue
            raise
        if actual is None:
            raise TrtforgeError(
                f"the model runs at input shapes {_shapes(feed)}, and its export does not.",
                why,
                "Its code branches on a size, and an export holds one branch. Give one size under "
                "`shapes`, or sizes that it treats alike, such as multiples of its window.",
            )
        wanted: Sequence[Array] = [torch.as_tensor(result).detach().numpy() for result in results]
        pairs = zip(actual.values(), wanted, strict=True)
        if is_ranked and not all(alike(*pair, SAME_AS_FRAMEWORK) for pair in pairs):
            wanted = _in_order_of(list(actual.values()), wanted)
        for (name, array), expected in zip(actual.items(), wanted, strict=True):
            if array.shape == (1, *expected.shape):  # `squeeze()` also drops a batch of one.
                expected = expected[None]
            error = relative_error(array, expected) if is_float(expected.dtype) else 0.0
            difference = f"relative error {error:.2g}"
            if array.shape != expected.shape:
                difference = f"its shape is {list(array.shape)}, and not {list(expected.shape)}"
            if not alike(array, expected, SAME_AS_FRAMEWORK):
                raise TrtforgeError(
                    f'the export differs from the framework in output "{name}" at input shapes '
                    f"{_shapes(feed)} ({difference}).",
                    "Look for randomness, or for Python code that branches on a size or a value. "
                    "Adaptive pooling exports for one size only, so give it one under `shapes`.",
                )
            worst.append(error)
    return max(worst)


def _in_framework(forward: Callable[..., Any], feed: Tensors) -> list[Any]:
    what = f"the model does not run in its framework at input shapes {_shapes(feed)}."
    with torch.no_grad(), explained(what, "Check `shapes`, and any `inputs`, in params.yaml."):
        return [leaf for leaf in _pytree.tree_leaves(forward(*feed.values())) if leaf is not None]


def _shapes(feed: Tensors) -> list[list[int]]:
    return [list(tensor.shape) for tensor in feed.values()]


def _in_order_of(actual: Sequence[Array], expected: Sequence[Array]) -> Sequence[Array]:
    """Rows that a model ranks, such as a detector's queries, change places at a near-tie."""
    from scipy.optimize import linear_sum_assignment
    from scipy.spatial.distance import cdist

    shapes = {array.shape[:-1] for array in (*actual, *expected)}
    is_rows = len(shapes) == 1 and len(shapes.pop()) == 2
    if not (is_rows and all(np.isfinite(array).all() for array in (*actual, *expected))):
        return expected
    pairs = zip(*(np.concatenate(side, 2) for side in (actual, expected)), strict=True)
    order = np.stack([linear_sum_assignment(cdist(*pair))[1] for pair in pairs])
    return [np.take_along_axis(array, order[..., None], 1) for array in expected]


def load_checkpoint(path: str) -> dict[str, Any]:
    """A state dict from safetensors, or from a file that holds nothing but tensors."""
    file = existing_file(path, "the checkpoint")
    way_out = (
        "trtforge does not unpickle objects. Save the weights alone, with safetensors or "
        "torch.save(model.state_dict(), FILE)."
    )
    with explained(f"cannot read {file} as weights.", way_out):
        if file.suffix.lower() == ".safetensors":
            from safetensors.torch import load_file

            state = load_file(file)
        else:
            state = torch.load(file, map_location="cpu", weights_only=True)
        for key in ("state_dict", "model_state_dict", "model"):
            if isinstance(state.get(key), Mapping):
                return dict(state[key])
        return dict(state)


def load_weights(module: Any, state: dict[str, Any], path: str) -> None:
    """Every weight must be there: one left random would make a wrong model that validates."""
    for prefix in ("module.", "_orig_mod.", "model."):
        if state.keys() != module.state_dict().keys() and all(k.startswith(prefix) for k in state):
            state = {key.removeprefix(prefix): value for key, value in state.items()}
    with explained(f"{path} does not fit the model.", "Give the checkpoint of this very model."):
        module.load_state_dict(state, strict=True)


def _fits(model: ModelProto, feed: Tensors) -> bool:
    return all(
        not isinstance(dim, int) or dim == size
        for name, port in declared_inputs(model).items()
        for dim, size in zip(port.dims or (), feed[name].shape, strict=False)
    )


def export_checked(
    module: Any,
    make_feed: Callable[[int, str], Tensors],
    axes: Axes,
    opset: int,
    outputs: Sequence[str] | None = None,
    asked: bool = False,
) -> tuple[ModelProto, float]:
    """Export on `make_feed(batch, "opt")`, and check at other batch sizes and at both ends."""
    torch.manual_seed(0)
    module = module.cpu().float().eval()
    example = make_feed(EXPORT_BATCH, "opt")
    try:
        model = to_onnx(module, example, axes, opset, outputs)
    except TrtforgeError:
        _in_framework(module, example)  # A model that does not run says best why.
        # PyTorch's fused attention gives strides that some models' next `view` cannot take.
        owner = next((m for m in module.modules() if hasattr(m, "set_attn_implementation")), None)
        if owner is None or owner.config._attn_implementation == "eager":
            raise
        owner.set_attn_implementation("eager")
        model = to_onnx(module, example, axes, opset, outputs)
    return model, check_export(model, module, [example, *further_feeds(make_feed)], asked)


def further_feeds(make_feed: Callable[[int, str], Tensors]) -> list[Tensors]:
    """Return feeds at other batch sizes than the export's, and at both ends of each range."""
    return [make_feed(batch, at) for batch, at in zip(CHECK_BATCHES, ("max", "min"), strict=True)]
