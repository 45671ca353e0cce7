"""Operators that call subgraphs."""

from collections.abc import Sequence

from nnjit.ir import BOOL, UINT32, Array, Value
from nnjit.ir.program import Operator, Program, Tracer
from nnjit.support import deadlines
from nnjit.support.errors import InvalidModelError
from nnjit.tflite.node import HostNode, Node
from nnjit.tflite.registry import ANY_NUMBER, register_host_fallback, register_operator


@register_operator(
    "IF",
    inputs=(1, None),
    outputs=ANY_NUMBER,
    types="bool",
    note="Python chooses between the compiled branches only if they have strings or give different ranks.",
)
def lower_branch(node: Node) -> list[Value]:
    condition, *arguments = (tensor.value for tensor in node.inputs)
    branches = node.options.then_subgraph_index, node.options.else_subgraph_index
    with node.tracer.fall_back_on_error():
        if condition.is_constant:
            return _inline(node, branches[not _is_true([condition.read()])], arguments)
        if_true, if_false = (_get_callee(node, subgraph, arguments) for subgraph in branches)
        return node.tracer.trace_if(condition, if_true, if_false, arguments)


@register_host_fallback("IF")
@deadlines.control_flow_scope()
def call_branch(node: HostNode) -> list[Array]:
    condition, *arguments = node.inputs
    branch_index = node.options.then_subgraph_index if _is_true([condition]) else node.options.else_subgraph_index
    return _call(node, branch_index, arguments)


@register_operator("STABLEHLO_CASE", inputs=(1, None), outputs=ANY_NUMBER, types="int32", note="As `IF`.")
def lower_case(node: Node) -> list[Value]:
    index, *arguments = (tensor.value for tensor in node.inputs)
    branches = _get_case_branches(node, index, arguments)
    with node.tracer.fall_back_on_error():
        if index.is_constant:
            return node.tracer.inline(_select_branch(branches, index.read()), arguments)
        return _lower_case(node, node.tracer, dict(enumerate(branches)), [index, *arguments])


@register_host_fallback("STABLEHLO_CASE")
@deadlines.control_flow_scope()
def call_case(node: HostNode) -> list[Array]:
    index, *arguments = node.inputs
    deadlines.check_deadlines()
    return node.host.call(_select_branch(_get_case_branches(node, index, arguments), index), arguments)


@register_operator("STABLEHLO_WHILE", inputs=ANY_NUMBER, outputs=ANY_NUMBER, note="As `WHILE`.")
@register_operator(
    "WHILE",
    inputs=ANY_NUMBER,
    outputs=ANY_NUMBER,
    note="It is a loop in machine code. Python repeats the compiled body only if that has strings or changes a rank.",
)
def lower_loop(node: Node) -> list[Value]:
    carried = [tensor.value for tensor in node.inputs]
    with node.tracer.fall_back_on_error():
        return node.tracer.trace_while(*_get_loop_programs(node, carried), carried)


@register_host_fallback("STABLEHLO_WHILE")
@register_host_fallback("WHILE")
@deadlines.control_flow_scope()
def call_loop(node: HostNode) -> list[Array]:
    carried = node.inputs
    while _is_true(_call(node, node.options.cond_subgraph_index, carried)):
        carried = node.host.call(_get_loop_programs(node, carried)[1], carried)
    return carried


@register_operator(
    "CALL_ONCE", inputs=0, outputs=0, note="Its subgraph runs before the first run, and again after a reset."
)
def call_once(node: Node) -> list[Value]:
    """The builder moves its subgraph to the program's setup, so the operator itself has no effect."""
    return []


@register_operator(
    "STABLEHLO_COMPOSITE",
    inputs=ANY_NUMBER,
    outputs=ANY_NUMBER,
    note="By its decomposition, which is compiled in place unless it has steps in Python.",
)
def inline_composite(node: Node) -> list[Value]:
    inputs = [node.get_optional_input(position) for position in range(node.input_count)]
    return _inline(node, node.options.decomposition_subgraph_index, [x.value if x else None for x in inputs])


@register_host_fallback("STABLEHLO_COMPOSITE")
@deadlines.control_flow_scope()
def call_composite(node: HostNode) -> list[Array]:
    return _call(node, node.options.decomposition_subgraph_index, node.arrays)


def _get_case_branches(
    node: Node | HostNode, index: Value | Array, arguments: Sequence[Value | Array]
) -> list[Program]:
    if index.size != 1 or not node.options.branch_subgraph_indices:
        raise InvalidModelError(
            f"expected one index and at least one branch, "
            f"not {index.size} and {len(node.options.branch_subgraph_indices)}"
        )
    return [_get_callee(node, subgraph, arguments) for subgraph in node.options.branch_subgraph_indices]


def _select_branch(branches: Sequence[Program], index: Array) -> Program:
    return branches[int(index.item()) if 0 <= index.item() < len(branches) else -1]


def _lower_case(node: Node, tracer: Tracer, branches: dict[int, Program], inputs: Sequence[Value]) -> list[Value]:
    """Bisect `branches` by the index, `inputs[0]`. Compared as unsigned, one out of range selects the last."""
    cases = list(branches.items())
    if len(cases) == 1:
        return tracer.inline(cases[0][1], inputs[1:])

    def make_program(subset: dict[int, Program]) -> Program:
        def lower(inner: Tracer, values: list[Value | None]) -> list[Value]:
            return _lower_case(node, inner, subset, [x for x in values if x is not None])

        parameters, results = tuple(range(len(inputs))), tuple(range(len(inputs), len(inputs) + len(node.outputs)))
        return Program([], [Operator("branch", min(subset), parameters, results, lower)], parameters, results)

    middle = len(cases) // 2
    is_lower = inputs[0].bitcast(UINT32) < cases[middle][0]
    return tracer.trace_if(is_lower, make_program(dict(cases[:middle])), make_program(dict(cases[middle:])), inputs)


def _get_loop_programs(node: Node | HostNode, carried: Sequence[Value | Array]) -> tuple[Program, Program]:
    body = _get_callee(node, node.options.body_subgraph_index, carried)
    if len(body.outputs) != len(carried):
        raise InvalidModelError(f"the body subgraph takes {len(carried)} value(s), but returns {len(body.outputs)}")
    return _get_callee(node, node.options.cond_subgraph_index, carried), body


def _inline(node: Node, subgraph: int, arguments: Sequence[Value | None]) -> list[Value]:
    return node.tracer.inline(_get_callee(node, subgraph, arguments), arguments)


def _call(node: HostNode, subgraph: int, arguments: Sequence[Array | None]) -> list[Array]:
    deadlines.check_deadlines()
    return node.host.call(_get_callee(node, subgraph, arguments), arguments)


def _get_callee(node: Node | HostNode, subgraph: int, arguments: Sequence[Value | Array | None]) -> Program:
    program = node.context.programs[subgraph]
    expected = [program.tensors[tensor].dtype for tensor in program.inputs]
    actual = [None if x is None else x.dtype for x in arguments]
    if len(actual) != len(expected) or any(a is not None and a != b for a, b in zip(actual, expected, strict=True)):
        raise InvalidModelError(
            f"subgraph {subgraph} takes {list(map(str, expected))}, but is given {list(map(str, actual))}"
        )
    return program


def _is_true(condition: Sequence[Array]) -> bool:
    if len(condition) != 1 or condition[0].dtype != BOOL or condition[0].size != 1:
        actual_types = ", ".join(f"{array.dtype}{list(array.shape)}" for array in condition)
        raise InvalidModelError(f"the condition must be one bool, not [{actual_types}]")
    return bool(condition[0].item())
