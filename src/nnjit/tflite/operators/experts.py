"""The `moe` custom operator: a mixture of gated feed-forward experts, after routing."""

from collections.abc import Callable

import numpy as np

from nnjit import prims
from nnjit.ir import FLOAT32, INT8, Shape, Value
from nnjit.ops import activations
from nnjit.ops.attention import soft_cap
from nnjit.ops.experts import ExpertWeights, apply_experts
from nnjit.ops.indexing import require_in_range
from nnjit.ops.reshaping import flatten, stack
from nnjit.ops.validation import check_dtype, check_rank, check_shape
from nnjit.prims.views import is_empty
from nnjit.support.errors import InvalidModelError, UnsupportedError
from nnjit.tflite.node import Node
from nnjit.tflite.records import OMITTED, BlockwiseRecord
from nnjit.tflite.registry import register_operator

_WEIGHT_BITS = {"fp32": 32, "int8": 8, "int4": 4, "int2": 2}
_FIRST_WEIGHTS = 3  # the input index of the gate projection. The up and down projections follow.


@register_operator(
    "moe",
    inputs=(7, 12),
    types={0: "float32", 1: "float32", 2: "int32"},
    note="Weights are float32, or integers of 8, 4 or 2 bits with a scale for each row or block.",
)
def mixture_of_experts(node: Node) -> Value:
    sizes = map(node.get_custom_size, ["num_experts", "num_active_experts", "model_dim", "hidden_dim"])
    expert_count, route_count, features, hidden_size = sizes
    weight_type = node.custom_options.get("weight_type")
    if not isinstance(weight_type, str) or weight_type not in _WEIGHT_BITS:
        raise InvalidModelError(f"option 'weight_type' must be one of {', '.join(_WEIGHT_BITS)}, not {weight_type!r}")
    input_step = 1 if weight_type == "fp32" else 2  # integer weights are followed by their scales
    shapes = [(hidden_size, expert_count, features)] * 2 + [(features, expert_count, hidden_size)]
    gate, up, down = (
        _read_weights(node, _FIRST_WEIGHTS + index * input_step, shape, _WEIGHT_BITS[weight_type])
        for index, shape in enumerate(shapes)
    )
    expert_scales = prims.reshape(node.get_input(_FIRST_WEIGHTS + 3 * input_step).value, [expert_count]).cast(FLOAT32)
    x, route_weights, indices = (node.get_input(index).value for index in range(3))
    tokens = prims.reshape(x, (x.size // features, features))
    route_weights, indices = (prims.reshape(y, (tokens.shape[0], route_count)) for y in (route_weights, indices))
    if is_empty(x):
        return x
    is_from_end = (indices < 0) & (indices >= -expert_count)
    experts = require_in_range(
        node.tracer, prims.select(is_from_end, indices + expert_count, indices), expert_count, "expert"
    )
    activate = _read_activation(node)

    def run_expert(rows: Value, expert: Value) -> Value:
        hidden = activate(gate.project(rows, expert), up.project(rows, expert))
        return down.project(_rotate_hidden(node, hidden), expert)

    route_weights *= prims.gather(expert_scales, experts)
    return prims.reshape(apply_experts(tokens, experts, route_weights, expert_count, run_expert), x.shape)


def _read_weights(node: Node, index: int, shape: Shape, bits: int) -> ExpertWeights:
    values = node.get_input(index).value
    check_dtype(values, f"input {index}", FLOAT32 if bits == 32 else INT8)
    if bits == 32:
        return ExpertWeights(prims.reshape(values, shape))
    if bits < 8 and node.get_input_type(index) == "int8":  # packed, with the first element in the low bits
        fields = [flatten(values) << shift >> (8 - bits) for shift in range(8 - bits, -1, -bits)]
        values = flatten(stack(fields, 1))
    scales = prims.reshape(node.get_input(index + 1).value, (*shape[:2], -1))
    if not scales.size or shape[2] % scales.shape[2]:
        raise UnsupportedError(f"input {index + 1} has {scales.shape[2]} scales for each row of {shape[2]} weights")
    return ExpertWeights(prims.reshape(values, shape), scales, _read_zero_point(node, index))


def _read_zero_point(node: Node, index: int) -> float:
    """2-bit weights can be centred by a zero point of -0.5, which is stored as blockwise quantization."""
    record = node.context.records[node.context.operator.inputs[index]].quantization
    if not isinstance(record, BlockwiseRecord) or record.zero_points == OMITTED:
        return 0
    zero_points = node.context.tensors[record.zero_points].data
    if zero_points is None or zero_points.dtype.kind not in "iuf" or np.unique(zero_points).size != 1:
        raise UnsupportedError(f"the zero points of input {index} must be constant and all equal")
    return float(np.asarray(zero_points).flat[0])


def _read_activation(node: Node) -> Callable[[Value, Value], Value]:
    """Return the function from the gate and up projections to the hidden values."""
    match node.custom_options.get("activation", "gelu"):
        case "gelu":
            return lambda gate, up: activations.gelu(gate) * up
        case "gelu_tanh":
            return lambda gate, up: activations.approximate_gelu(gate) * up
        case "silu":
            gate_cap, up_cap = node.get_custom_number("gate_softcap", 0), node.get_custom_number("up_softcap", 0)
            return lambda gate, up: soft_cap(gate, gate_cap) * prims.logistic(gate) * soft_cap(up, up_cap)
        case "swiglu_oai":
            alpha, limit = node.get_custom_number("swiglu_alpha", 1.702), node.get_custom_number("swiglu_limit", 7)

            def clamped_swiglu(gate: Value, up: Value) -> Value:
                gate = prims.minimum(gate, limit)
                return gate * prims.logistic(gate * alpha) * (prims.clamp(up, -limit, limit) + 1)

            return clamped_swiglu
        case other:
            raise UnsupportedError(f"option 'activation' must be gelu, gelu_tanh, silu or swiglu_oai, not {other!r}")


def _rotate_hidden(node: Node, hidden: Value) -> Value:
    """Multiply by the Kronecker product of the optional rotations: q2 within each block, then q1 across blocks."""
    inner_index, outer_index = (int(node.get_custom_number(f"hidden_rot_{q}_input_index", -1)) for q in ("q2", "q1"))
    if inner_index < 0:
        return hidden
    inner = node.get_input(inner_index).value.cast(FLOAT32)
    check_rank(inner, "hidden_rot_q2", 2)
    blocks = prims.matmul(prims.reshape(hidden, (hidden.shape[0], -1, inner.shape[0])), inner)
    if outer_index >= 0:
        outer = node.get_input(outer_index).value.cast(FLOAT32)
        check_shape(outer, "hidden_rot_q1", blocks.shape[1], blocks.shape[1])
        blocks = prims.move_axis(prims.matmul(prims.move_axis(blocks, 1, 2), outer), 1, 2)
    return prims.reshape(blocks, hidden.shape)
