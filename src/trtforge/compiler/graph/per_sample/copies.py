"""A node that runs once for each sample, such as a convolution whose kernel the sample decides.

It is the body of a Loop over the batch. For an engine of one batch size, that Loop is unrolled.
"""

import onnx_ir as ir

from trtforge.compiler.graph.branches import fixed_value
from trtforge.compiler.graph.editor import Editor
from trtforge.compiler.graph.per_sample.batch import Batch, Forms
from trtforge.compiler.graph.values import Node, Value, attribute, readers_within, subgraphs

EACH_SAMPLE = "each sample: "  # Begins the name of such a Loop.
MOST_COPIES = 64


def in_a_loop(batch: Batch, node: Node) -> list[Forms]:
    """Stage a Loop that applies a node to one sample after another."""
    op = batch.op
    uses = [use for use in readers_within(node) if batch.varies(use[0].inputs[use[1]])]
    varying = dict.fromkeys(reader.inputs[index] for reader, index in uses)
    stacked, count = {value: batch.stacked(value) for value in varying}, op.Squeeze(batch.size)
    number = ir.val(f"{node.name}/sample", ir.DataType.INT64, [])
    goes_on = ir.val(f"{node.name}/goes_on", ir.DataType.BOOL, [])

    def step() -> list[Value]:
        own = {value: op.Gather(whole, number) for value, whole in stacked.items()}
        for reader, index in uses:
            reader.replace_input_with(index, own[reader.inputs[index]])
        results = op.again(*node.inputs)
        for result, output in zip(results, node.outputs, strict=True):
            result.dtype = ir.DataType(op.type_of(output)) if output.name else None
        still = op.Identity(goes_on)
        still.dtype, still.shape = goes_on.dtype, goes_on.shape
        return [still, *(result for result in results if result.dtype)]

    body = op.subgraph([number, goes_on], step)
    name, outputs = EACH_SAMPLE + (node.name or ""), len(body.outputs) - 1
    stacks = op.Loop(count, True, body=body, name=name, outputs=outputs)
    results = iter(stacks if outputs > 1 else [stacks])
    return [Forms(stacked=next(results) if output.name else None) for output in node.outputs]


def unroll_samples(op: Editor) -> None:
    """Give each sample its own copy of such a Loop's body, where the batch size is fixed."""
    for node in (node for node in op.nodes("Loop") if (node.name or "").startswith(EACH_SAMPLE)):
        count = fixed_value(op, node.inputs[0])
        if count is None or not 0 < count.item() <= MOST_COPIES:
            continue
        op.visit(node)
        body = attribute(node, "body")
        for graph in (body, *(inner for each in body.all_nodes() for inner in subgraphs(each))):
            for name in list(graph.initializers):  # All the copies share them.
                op.graph.register_initializer(graph.initializers.pop(name))
        samples = [op.inline(_copy(body, n), n, True)[1:] for n in range(count.item())]
        stacks = [[op.Unsqueeze(one, [0]) for one in all_] for all_ in zip(*samples, strict=True)]
        op.replace(node, *(op.Concat(*stack, axis=0) for stack in stacks))
        op.commit()


def _copy(body: ir.Graph, number: int) -> ir.Graph:
    copy = body.clone(allow_outer_scope_values=True)
    for node in copy.all_nodes():
        inner = (value for graph in subgraphs(node) for value in graph.inputs)
        names: list[Value] = [node, *node.outputs, *inner]
        for named in names:
            named.name = named.name and f"{named.name}/sample_{number}"
    return copy
