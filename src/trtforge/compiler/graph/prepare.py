"""Fit a normalised graph to its data: open the batch axis, and prove that nothing changed."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice

import numpy as np
from onnx import ModelProto

from trtforge.compiler.graph import edit
from trtforge.compiler.graph.baked import following_the_batch
from trtforge.compiler.graph.batch_axes import MixedSamples, find_outputs, find_outputs_at
from trtforge.compiler.graph.editor import Editor, edited
from trtforge.compiler.graph.expansions.quantized import goes_back_to_floats
from trtforge.compiler.graph.normalize import normalized, tidied, with_plain_control_flow
from trtforge.compiler.graph.per_sample.rewrite import (
    for_a_batch,
    may_mix_unseen,
    mixes_only_at_times,
)
from trtforge.compiler.graph.proof import prove
from trtforge.compiler.graph.ragged import trace_flow
from trtforge.compiler.graph.session import Session
from trtforge.compiler.graph.switches import resolve_switches
from trtforge.compiler.graph.values import padded
from trtforge.compiler.graph.walk import activations, declared_inputs
from trtforge.compiler.graph.widen import widened
from trtforge.core.batching import Input, Interface, Output, join
from trtforge.core.errors import GraphError, RunError, TrtforgeError, listed
from trtforge.core.tensors import Arrays


@dataclass
class Prepared:
    """The graph that engines are made from, how it is called, and notes on what was changed."""

    model: ModelProto
    interface: Interface
    notes: list[str]


def prepare(
    source: ModelProto,
    inputs: Mapping[str, Input],
    samples: Sequence[Arrays],
    shape_inputs: Sequence[str] = (),
    libraries: Sequence[str] = (),
    split: Callable[[ModelProto, Interface], list[str]] = lambda model, interface: [],
) -> Prepared:
    """Return the graph that engines are made from. `split` may change it, and returns notes."""
    model, notes = normalized(source)
    frozen = _freeze(model, shape_inputs, inputs, samples)
    if frozen:
        notes.append(f"Inputs that set a shape became constants: {listed(frozen)}.")
    native = native_batch(source, inputs)
    feed = join(inputs, samples[:1], native or 1)
    shared = (name for name in declared_inputs(model) if inputs[name].batch_axis is None)
    settings = [name for name in shared if _is_constant(name, samples)]
    has_fixed_sizes = all(port.min_shape == port.max_shape for port in inputs.values())
    model, chosen, said = resolve_switches(model, settings, feed, has_fixed_sizes, libraries)
    frozen |= {name: feed[name].tolist() for name in chosen}
    notes += said
    ports = {
        name: inputs[name].model_copy(update={"dtype": port.dtype.name})
        for name, port in declared_inputs(model).items()
    }
    interface = Interface(inputs=ports, outputs={}, frozen=frozen)
    interface.was_quantized = goes_back_to_floats(source)
    model = _open_batch(model, interface, samples, native, libraries, notes)
    notes += split(model, interface)
    if not interface.was_quantized:  # The reference stage measures how far that moved it.
        # No other check shows that a batch's ragged outputs are those of the source.
        sizes = [native or 1] if interface.separable or interface.only_batch else [1, 2]
        notes += prove(source, model, inputs, samples, sizes, libraries)
    return Prepared(model, interface, notes)


def native_batch(model: ModelProto, inputs: Mapping[str, Input]) -> int | None:
    """Return the batch size written into the graph's inputs, if one is."""
    for name, port in declared_inputs(model).items():
        axis = inputs[name].batch_axis
        if axis is not None and port.dims and isinstance(size := port.dims[axis], int):
            return size
    return None


def _freeze(
    model: ModelProto, names: Sequence[str], inputs: Mapping[str, Input], samples: Sequence[Arrays]
) -> dict[str, object]:
    """One that the data gives for each sample stays an input, and the host then applies it."""
    fixed = {
        name: samples[0][name]
        for name in names
        if inputs[name].batch_axis is None and _is_constant(name, samples)
    }
    edit.freeze(model.graph, fixed)
    return {name: array.tolist() for name, array in fixed.items()}


def _is_constant(name: str, samples: Sequence[Arrays]) -> bool:
    return all(np.array_equal(sample[name], samples[0][name]) for sample in samples)


def _open_batch(
    model: ModelProto,
    interface: Interface,
    samples: Sequence[Arrays],
    native: int | None,
    libraries: Sequence[str],
    notes: list[str],
) -> ModelProto:
    """Fill in the interface's outputs, and return the graph that takes the most batch sizes."""
    inputs = interface.inputs
    _declare(model, inputs, "batch")
    model = with_plain_control_flow(model)  # The data has now fixed more inputs and sizes.
    ragged = trace_flow(model).ragged.intersection(value.name for value in model.graph.output)
    if native and ragged:
        problem = (
            f"Its batch size is fixed, and the data decides the size of {listed(sorted(ragged))}."
        )
    elif not _batches(inputs, samples):
        problem = "Its inputs have no batch axis, or one without it differs between samples."
    else:
        problem = ""
        candidates = _candidates(model, inputs, samples, native, libraries)
        for candidate, changes in islice(candidates, 1 if ragged else None):
            try:
                infer = Session(widened(candidate), libraries)
                outputs = find_outputs(infer, inputs, samples, ragged)
            except MixedSamples as mixed:
                problem = problem or _mixing(mixed)
                if not (native or changes):  # It runs batches as exported, so that is the model.
                    break
            except GraphError as error:
                if not (changes or isinstance(error, RunError)):
                    raise
                problem = problem or error.cause
            else:
                if native:
                    notes.append(f"The batch size was fixed at {native}, and is now dynamic.")
                notes += changes
                interface.outputs = outputs
                return candidate
    batch = native or 1
    _declare(model, inputs, batch)
    model = with_plain_control_flow(model)
    interface.only_batch = batch
    interface.only_batch_reason = problem or "On some data, a batch would mix its samples."
    interface.outputs = outputs_at(model, inputs, samples, batch, libraries)
    return model


def _candidates(
    model: ModelProto,
    inputs: Mapping[str, Input],
    samples: Sequence[Arrays],
    native: int | None,
    libraries: Sequence[str],
) -> Iterator[tuple[ModelProto, list[str]]]:
    """Graphs that may take a batch. As a rule the least changed comes first."""
    slightly_changed = _with_constants_opened(model, inputs, samples, native or 1, libraries)
    if native not in (None, 1):
        return slightly_changed
    rewritten = _rewritten(model, inputs, samples[0], libraries)
    mixes = mixes_only_at_times(model, inputs)
    if native and mixes:  # Opening its batch axis could pass a trial, and mix other samples.
        return rewritten
    if may_mix_unseen(model, inputs) if native else mixes:
        return chain(rewritten, slightly_changed)
    return chain(slightly_changed, rewritten)


def _rewritten(
    model: ModelProto, inputs: Mapping[str, Input], sample: Arrays, libraries: Sequence[str]
) -> Iterator[tuple[ModelProto, list[str]]]:
    """The graph for one sample, rewritten node by node."""
    single = edit.copy(model)
    _declare(single, inputs, 1)
    for candidate, notes in for_a_batch(with_plain_control_flow(single), inputs, sample, libraries):
        _declare(candidate, inputs, "batch")
        yield candidate, notes


def _with_constants_opened(
    model: ModelProto,
    inputs: Mapping[str, Input],
    samples: Sequence[Arrays],
    batch: int,
    libraries: Sequence[str],
) -> Iterator[tuple[ModelProto, list[str]]]:
    """The graph as it is, then with more and more of its constants following the batch."""
    yield model, []
    starts = [(model, list[str]())]
    opened = edited(model, partial(_open_reshapes, moving=activations(model.graph), batch=batch))
    if opened is not model:
        starts.insert(
            0, (opened, ["Reshape nodes that had a batch size written in now follow it."])
        )
        yield starts[0]
    for start, notes in starts:
        if found := following_the_batch(start, inputs, samples, batch, libraries):
            note = (
                f"Constants that had a batch size written in now follow it, at {listed(found[1])}."
            )
            yield tidied(found[0]), [*notes, note]


def outputs_at(
    model: ModelProto,
    inputs: Mapping[str, Input],
    samples: Sequence[Arrays],
    batch: int,
    libraries: Sequence[str],
) -> dict[str, Output]:
    """Return how the outputs split into samples at one batch size. At size 1 each is whole."""
    if batch == 1:
        return {output.name: Output(batch_axis=None) for output in model.graph.output}
    try:
        infer = Session(widened(model), libraries)
        return find_outputs_at(infer, inputs, samples, batch, trace_flow(model).ragged)
    except MixedSamples as mixed:
        raise TrtforgeError(
            f"the model has a fixed batch size of {batch}. {_mixing(mixed)}",
            "Export it in evaluation mode, with a dynamic batch axis or at batch size 1.",
        ) from None


def _mixing(mixed: MixedSamples) -> str:
    return f'Output "{mixed.output}" for one sample changes with the other samples in the batch.'


def _batches(inputs: Mapping[str, Input], samples: Sequence[Arrays]) -> bool:
    shared = [name for name, port in inputs.items() if port.batch_axis is None]
    return len(shared) < len(inputs) and all(_is_constant(name, samples) for name in shared)


def _declare(model: ModelProto, inputs: Mapping[str, Input], batch: int | str) -> None:
    """Name each open axis uniquely: TensorRT takes axes that share a name to be equal."""
    for value in model.graph.input:
        port = inputs[value.name]
        dims: list[int | str] = [
            low if low == high else f"{value.name}_{axis}"
            for axis, (low, high) in enumerate(zip(port.min_shape, port.max_shape, strict=True))
        ]
        if port.batch_axis is not None:
            dims[port.batch_axis] = batch
        edit.set_dims(value, dims)


def _open_reshapes(op: Editor, moving: set[str], batch: int) -> None:
    """Make each Reshape whose constant target starts with the batch size follow the batch."""
    for node in op.nodes("Reshape"):
        x, shape = padded(node.inputs, 2)
        target = op.weight(shape)
        if x.name in moving and target is not None and target.size and target[0] == batch:
            opened = [0 if -1 in target else -1, *target[1:]]
            op.set_input(node, 1, op.tensor(opened, f"{node.name}/shape"))
            node.attributes.clear()  # With `allowzero`, 0 would not mean "as in the input".
