"""Operators that ONNX itself defines in terms of others."""

from typing import Any

import onnx_ir as ir
from onnx import FunctionProto, TypeProto, defs

from trtforge.compiler.graph.editor import Editor
from trtforge.compiler.graph.expansions.registry import expands
from trtforge.compiler.graph.values import BOOL, Value, made_by, padded, sizes

LOCAL = "trtforge.expanded"
LACKED = (
    "CausalConvWithState", "CenterCropPad", "DynamicQuantizeLinear", "LinearAttention",
    "NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss", "SwiGLU",
)  # fmt: skip


@expands(*LACKED)
@expands("FlexAttention", domain="ai.onnx.preview")
def by_its_body(op: Editor, *inputs: Value) -> Value:
    """Call the operator's own definition, which tidying the graph then inlines."""
    node, imports = op.node, op.model.opset_imports
    schema: Any = defs.get_schema(node.op_type, imports[node.domain], node.domain)
    if schema.has_context_dependent_function:
        if any(each is not None and each.dtype is None for each in inputs):
            return None
        types = [ir.serde.serialize_value(each).type if each else TypeProto() for each in inputs]
        body = FunctionProto.FromString(
            schema.get_context_dependent_function(
                ir.serde.serialize_node(node).SerializeToString(),
                [each.SerializeToString() for each in types],
            )
        )
    else:
        body = schema.function_body
    if not body.node:
        return None
    body.domain, body.name = LOCAL, f"{node.op_type}_{len(op.model.functions)}"
    made = {name for inner in body.node for name in inner.output}
    results = [*body.output]
    body.output[:] = [name for name in results if name in made]
    del body.opset_import[:]
    body.opset_import.add(domain="", version=imports[""])
    function = ir.serde.deserialize_function(body)
    op.model.functions[function.identifier()], imports[LOCAL] = function, 1
    for inner in function.all_nodes():
        inner.name = f"{node.name}/{inner.outputs[0].name}"
    defaults: dict[str, Any] = {
        name: ir.serde.deserialize_attribute(each.default_value)
        for name, each in schema.attributes.items()
        if each.default_value.name
    }
    # A body that was made for this node holds its subgraphs already.
    own = {k: v for k, v in op.attributes().items() if v.type != ir.AttributeType.GRAPH}
    called = op.make(
        body.name,
        *padded(inputs, len(body.input)),
        outputs=len(body.output),
        domain=LOCAL,
        **defaults | own,
    )
    by_name = dict(zip(body.output, called if body.output[1:] else [called], strict=True))
    return tuple(map(by_name.get, results))


@expands("LayerNormalization")
def layer_norm_with_statistics(op: Editor, *inputs: Value) -> Value:
    """Write out a LayerNorm whose statistics are used, since TensorRT does not give them."""
    return by_its_body(op, *inputs) if op.needs_output(1, 2) else None


@expands("Attention")
def unusual_attention(op: Editor, *inputs: Value) -> Value:
    """Write out any Attention but the plain form, for which TensorRT has fused kernels."""
    query, key, value, mask, *cache = padded(inputs, 7)
    shapes = [sizes(each) or [] for each in (query, key, value)]
    is_plain = (
        {*op.node.attributes} <= {"scale", "is_causal"}
        and len(op.node.outputs) == 1
        and not any(cache)
        and not made_by(query, "Cast")  # Its builder crashes on that in fp32.
        and all(len(shape) == 4 and shape[1::2] == shapes[0][1::2] for shape in shapes)
        and (mask is None or (mask.dtype != BOOL and (sizes(mask) or [0])[-1] == shapes[1][2]))
    )
    if op.attribute("is_causal"):
        is_plain = is_plain and mask is None and query.shape[2] == key.shape[2]
    return None if is_plain else by_its_body(op, *inputs)
