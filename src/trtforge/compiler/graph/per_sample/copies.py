"""A node that runs once for each sample, such as a convolution whose kernel the sample decides.

It is the body of a Loop over the batch. For an engine of one batch size, that Loop is unrolled.
"""

import onnx_ir as ir

from trtforge.compiler.graph.editor import Editor
from trtforge.compiler.graph.loops import unroll_loops
from trtforge.compiler.graph.per_sample.batch import Batch, Forms
from trtforge.compiler.graph.values import Node, Value, readers_within

EACH_SAMPLE = "each sample: "  # Begins the name of such a Loop.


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
    names = [node.name or "" for node in op.nodes("Loop")]
    unroll_loops(op, {name for name in names if name.startswith(EACH_SAMPLE)})
