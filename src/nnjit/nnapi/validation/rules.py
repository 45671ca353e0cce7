"""Constraints between the operands of an operation. Each returns a description of the violation, or None."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from nnjit.nnapi.enums import OperandType
from nnjit.nnapi.graph import Graph, Operand, are_dims_compatible
from nnjit.nnapi.validation.signature import Rule

Operands = Sequence[Operand]


def make_filter_axis_rule(dim: int) -> Rule:
    def check(inputs: Operands, outputs: Operands) -> str | None:
        weights = inputs[1]
        if weights.channels and weights.channels.dim != dim:
            return f"the filter, {weights}, must have its scales along dimension {dim}, not {weights.channels.dim}"
        return None

    return check


def make_input_shape_rule(position: int, dims: tuple[int, ...]) -> Rule:
    def check(inputs: Operands, outputs: Operands) -> str | None:
        if not are_dims_compatible(inputs[position].dims, dims):
            pattern = ", ".join(str(size or "n") for size in dims)
            return f"input {position}, {inputs[position]}, must have the shape [{pattern}]"
        return None

    return check


def check_output_scale_exceeds_product(inputs: Operands, outputs: Operands) -> str | None:
    if outputs[0].type == OperandType.TENSOR_INT32 or not outputs[0].scale:
        return None
    with np.errstate(over="ignore", under="ignore"):
        product = float(np.float32(inputs[0].scale) * np.float32(inputs[1].scale))
    if outputs[0].scale <= product:
        return f"the scale of the output, {outputs[0]}, must exceed the product of the inputs' scales, {product:g}"
    return None


def check_same_dimensions(inputs: Operands, outputs: Operands) -> str | None:
    if inputs[0].dims and outputs[0].has_known_shape and inputs[0].dims != outputs[0].dims:
        return f"the output, {outputs[0]}, must have the dimensions of the input, {inputs[0]}"
    return None


def check_same_rank(inputs: Operands, outputs: Operands) -> str | None:
    if inputs[0].dims and outputs[0].dims and len(inputs[0].dims) != len(outputs[0].dims):
        return f"the output, {outputs[0]}, must have the rank of the input, {inputs[0]}"
    return None


def check_same_quantization(inputs: Operands, outputs: Operands) -> str | None:
    for operand, output in itertools.product(inputs, outputs):
        has_same_type = operand.type == output.type != OperandType.TENSOR_INT32
        if has_same_type and operand.element_type != output.element_type:
            return f"the output, {output}, must have the scale and zero point of {operand}"
    return None


def check_first_output_quantization(inputs: Operands, outputs: Operands) -> str | None:
    return check_same_quantization(inputs, outputs[:1])


def check_paddings_shape(inputs: Operands, outputs: Operands) -> str | None:
    tensor, paddings = inputs[:2]
    if not are_dims_compatible(paddings.dims, (len(tensor.dims), 2)):
        return f"the paddings, {paddings}, must have a row of two for each dimension of {tensor}"
    return None


def check_pack_ranks(inputs: Operands, outputs: Operands) -> str | None:
    rank = max(len(outputs[0].dims) - 1, 0)
    for operand in inputs[1:]:
        rank = rank or len(operand.dims)
        if len(operand.dims) not in (0, rank):
            return f"{operand} must have rank {rank}, like the other inputs and one less than the output"
    return None


def check_fully_connected_shapes(inputs: Operands, outputs: Operands) -> str | None:
    tensor, weights, bias = inputs[:3]
    if not (tensor.dims and weights.dims and bias.dims):
        return None
    if len(tensor.dims) < 2:
        return f"the input, {tensor}, must have rank 2 or more"
    units, input_size = weights.dims
    if input_size and math.prod(tensor.dims) % input_size:
        return f"the input, {tensor}, does not divide into rows of {input_size}, the width of the weights"
    if not are_dims_compatible(bias.dims, (units,)):
        return f"the bias, {bias}, must have one value for each of the {units} units"
    return None


def check_if_branches(inputs: Operands, outputs: Operands) -> str | None:
    """Check that both branches of IF have the operation's inputs and outputs."""
    if violation := _check_condition(inputs[0]):
        return violation
    for name, branch in (("then", inputs[1]), ("else", inputs[2])):
        if branch.model is None:
            return _describe_missing_model(branch)
        if violation := _check_call(f"the {name} model", branch.model, inputs[3:], outputs):
            return violation
    return None


def check_while_models(inputs: Operands, outputs: Operands) -> str | None:
    """Check WHILE: the body's outputs replace its leading inputs, and the leading outputs are the results."""
    condition, body, values = inputs[0].model, inputs[1].model, inputs[2:]
    if condition is None or body is None:
        return _describe_missing_model(inputs[1] if condition else inputs[0])
    if len(condition.outputs) != 1:
        return f"the condition model must have 1 output, not {len(condition.outputs)}"
    carried = body.output_operands
    if not len(outputs) <= len(carried) <= len(values):
        return f"the body model must have between {len(outputs)} and {len(values)} outputs, not {len(carried)}"
    return (
        _check_condition(condition.output_operands[0])
        or _check_operands_match("the condition model's inputs", condition.input_operands, values)
        or _check_operands_match("the body model's inputs", body.input_operands, values)
        or _check_operands_match("the body model's outputs", carried[: len(outputs)], outputs)
        or _check_operands_match("the body model's outputs", carried, body.input_operands[: len(carried)])
    )


def _describe_missing_model(operand: Operand) -> str:
    return f"{operand} refers to no model; call set_operand_model first"


def _check_condition(operand: Operand) -> str | None:
    if operand.type != OperandType.TENSOR_BOOL8 or operand.dims != (1,):
        return f"the condition, {operand}, must be TENSOR_BOOL8[1]"
    return None


def _check_call(name: str, model: Graph, inputs: Operands, outputs: Operands) -> str | None:
    input_violation = _check_operands_match(f"{name}'s inputs", model.input_operands, inputs)
    return input_violation or _check_operands_match(f"{name}'s outputs", model.output_operands, outputs)


def _check_operands_match(name: str, inner: Operands, outer: Operands) -> str | None:
    if len(inner) != len(outer):
        return f"the number of {name} must be {len(outer)}, not {len(inner)}"
    for inner_operand, outer_operand in zip(inner, outer, strict=True):
        if inner_operand.element_type != outer_operand.element_type or not are_dims_compatible(
            inner_operand.dims, outer_operand.dims
        ):
            return f"among {name}, {inner_operand} does not match {outer_operand}"
    return None
