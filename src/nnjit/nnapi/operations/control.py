"""Operations that call other models."""

from collections.abc import Sequence

from nnjit.ir import Array, Value
from nnjit.ir.program import Program
from nnjit.nnapi.node import HostNode, Node, OperatorContext
from nnjit.nnapi.registry import register_host_fallback, register_operator
from nnjit.support import deadlines
from nnjit.support.errors import InputError


@register_operator(
    "IF",
    keeps_float16=True,
    note="Python chooses between the compiled models only if they are very large or give different ranks.",
)
def lower_branch(node: Node) -> list[Value]:
    condition, *arguments = _get_input_values(node)
    with node.tracer.fall_back_on_error():
        if condition.is_constant:
            return node.tracer.inline(_get_callee(node.context, _select_branch(condition.read()), arguments), arguments)
        if_true, if_false = (_get_callee(node.context, name, arguments) for name in ("then_model", "else_model"))
        return node.tracer.trace_if(condition, if_true, if_false, arguments)


@register_host_fallback("IF")
@deadlines.control_flow_scope()
def call_branch(node: HostNode) -> list[Array]:
    condition, *arguments = node.inputs
    deadlines.check_deadlines()
    return node.host.call(_get_callee(node.context, _select_branch(condition), arguments), arguments)


@register_operator(
    "WHILE", keeps_float16=True, note="Python repeats the compiled body only if it is very large or changes a rank."
)
def lower_loop(node: Node) -> list[Value]:
    values = _get_input_values(node)
    with node.tracer.fall_back_on_error():
        condition, body = (_get_callee(node.context, name, values) for name in ("condition_model", "body_model"))
        return node.tracer.trace_while(condition, body, values, has_loop_timeout=True)[: len(node.context.outputs)]


@register_host_fallback("WHILE")
@deadlines.control_flow_scope()
def call_loop(node: HostNode) -> list[Array]:
    values, start_time = node.inputs, deadlines.read_clock()
    while node.host.call(_get_callee(node.context, "condition_model", values), values)[0].item():
        deadlines.check_deadlines(deadlines.read_clock() - start_time, has_loop_timeout=True)
        carried = node.host.call(_get_callee(node.context, "body_model", values), values)
        values[: len(carried)] = carried
    return values[: len(node.context.outputs)]


def _get_input_values(node: Node) -> list[Value]:
    return [node.get_input(position).value for position in range(len(node.context.inputs)) if node.has_input(position)]


def _select_branch(condition: Array) -> str:
    return "then_model" if condition.item() else "else_model"


def _get_callee(context: OperatorContext, name: str, arguments: Sequence[Array | Value]) -> Program:
    position = context.positions[name]
    model = context.inputs[position].model
    assert model is not None
    for operand, argument in zip(model.input_operands, arguments, strict=True):
        if not operand.accepts_shape(argument.shape):
            raise InputError(f"a value of shape {list(argument.shape)} does not fit the {name}'s {operand}")
    return context.programs[position]
