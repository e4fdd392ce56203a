"""Making the self-check that a bundle carries, from an engine or an emulation that passed."""

from collections.abc import Callable

from onnx import ModelProto

from trtforge.compiler.graph import edit, files
from trtforge.compiler.graph.discrete_outputs import COMPARISONS
from trtforge.compiler.graph.parts import part_graph
from trtforge.compiler.graph.session import Session, host_program
from trtforge.compiler.graph.walk import activations, attribute, declared_inputs, downstream
from trtforge.compiler.graph.widen import FLOAT, OTHER_FLOATS, widened
from trtforge.core.batching import Interface
from trtforge.core.precisions import PRECISIONS
from trtforge.core.samples import Infer
from trtforge.evaluate.validate.prepared import PreparedReference
from trtforge.runtime.checks.self_check import (
    Discontinuities,
    SelfCheck,
    candidate_cases,
    compared_outputs,
    most_telling,
    part_ports,
    whole_ports,
)
from trtforge.runtime.drivers import make_driver
from trtforge.runtime.manifest import Manifest

CHOICES = {"ArgMax", "ArgMin", "Hardmax", "TopK"}
THRESHOLDS = {*COMPARISONS, "Ceil", "Equal", "Floor", "Round", "Sign"}


def make_self_check(
    manifest: Manifest, prepared: PreparedReference, part: Callable[[int | None], Infer]
) -> SelfCheck | None:
    """None where the model, or one of its engines, shows nothing on any seeded input.

    `part` gives what runs one engine of a split model or, for None, the whole model.
    """
    model, interface = files.load(prepared.file), manifest.interface
    tightest, cases = PRECISIONS[manifest.built_precision].relative_error, []
    driver = make_driver(interface.driver)
    for number in driver.checked_parts(interface):
        if number is None:
            graph, ports = model, whole_ports(manifest)
        else:
            graph = part_graph(model, interface.parts[number])
            dtypes = {
                name: interface.inputs[name].dtype if name in interface.inputs else port.dtype.name
                for name, port in declared_inputs(graph).items()
            }
            ports = part_ports(manifest, number, dtypes)
        reference = _reference(graph, interface, number, prepared)
        jumps = Discontinuities() if driver.checked_outputs else _discontinuities(graph)
        candidates = candidate_cases(
            manifest, number, ports, reference, part(number), tightest, jumps
        )
        if not (case := most_telling(candidates, len(compared_outputs(manifest, number)))):
            return None
        cases.append(case)
    return SelfCheck(cases=cases)


def _reference(
    graph: ModelProto, interface: Interface, part: int | None, prepared: PreparedReference
) -> Infer:
    wide, ports, libraries = widened(graph), interface.inputs, prepared.libraries
    infer = (
        host_program(wide, interface, libraries).run if part is None else Session(wide, libraries)
    )
    return lambda feed: infer(
        {name: ports[name].as_exported(a) if name in ports else a for name, a in feed.items()}
    )


def _discontinuities(model: ModelProto) -> Discontinuities:
    graph, floats = model.graph, (FLOAT, *OTHER_FLOATS)
    types, moving = edit.element_types(model), activations(graph)
    choices, thresholds = list[str](), list[str]()
    for node in graph.node:
        if not any(name in moving and types.get(name) in floats for name in node.input):
            continue
        if node.op_type in CHOICES:
            choices += node.output[-1:]
        elif node.op_type in THRESHOLDS or attribute(node, "to", FLOAT) not in floats:
            thresholds += node.output
    # The indices themselves are compared in place, as integers are.
    reordered = {name for name in downstream(graph, choices) if types.get(name) in floats}
    return Discontinuities(reordered, downstream(graph, thresholds))
