"""Renders a model's graph in Graphviz's DOT language."""

from collections import defaultdict

from nnjit.tools.analysis.inspection import Inspection, OperatorSummary, TensorSummary
from nnjit.tools.io.formatting import abbreviate_name, escape_unprintable, format_quantity, format_tensor_type

_NAME_WIDTH = 48


def to_dot(report: Inspection) -> str:
    """Return the graph as DOT. Fused operators share a cluster, and unsupported operators are red."""
    producers = {tensor.index: (f"input{tensor.index}", tensor) for tensor in report.inputs}
    operators = _select_visible_operators(report)
    producers |= {tensor.index: (f"op{x.index}", tensor) for x in operators.values() for tensor in x.outputs}
    lines = ['node [shape=box, style="rounded,filled", fillcolor="#e8f0fa", fontname=Helvetica, fontsize=11];']
    lines.append("edge [fontname=Helvetica, fontsize=9];")
    lines += [_format_tensor_node(f"input{tensor.index}", tensor) for tensor in report.inputs]
    lines += [_format_tensor_node(f"output{tensor.index}", tensor) for tensor in report.outputs]
    lines += map(_format_operator_node, operators.values())
    for group_index, group in enumerate(_get_fused_groups(report)):
        if len(members := [f"op{index}" for index in group if index in operators]) > 1:
            lines.append(
                f'subgraph cluster_{group_index} {{ style="rounded,dashed"; color=gray50; {"; ".join(members)}; }}'
            )
    uses = [(tensor, f"op{operator.index}") for operator in operators.values() for tensor in operator.inputs]
    for index, target in uses + [(tensor.index, f"output{tensor.index}") for tensor in report.outputs]:
        if index in producers:
            source, tensor = producers[index]
            lines.append(
                f"{source} -> {target} [label={_quote_label(' ' + format_tensor_type(tensor.type, tensor.shape))}];"
            )
    return "digraph model {\n" + "".join(f"  {line}\n" for line in lines) + "}\n"


def _get_fused_groups(report: Inspection) -> list[list[int]]:
    """Return the operator indices of each step or chain. An operator with several steps belongs to the last."""
    group_by_operator = {
        operator.index: step.index if step.chain is None else step.chain
        for step in (report.plan.steps if report.plan else [])
        for operator in step.operators
    }
    groups = defaultdict(list)
    for index, group in group_by_operator.items():
        groups[group].append(index)
    return list(groups.values())


def _select_visible_operators(report: Inspection) -> dict[int, OperatorSummary]:
    """Omit the operators that only unpack weights, which would double the size of the graph."""
    visible, weights = {}, set[int]()
    for operator in report.operators:
        if operator.subgraph != report.subgraph:
            continue
        if (
            operator.name in ("DEQUANTIZE", "DENSIFY")
            and weights.issuperset(operator.inputs)
            and not operator.unsupported
        ):
            weights.update(tensor.index for tensor in operator.outputs)
        else:
            visible[operator.index] = operator
    return visible


def _format_tensor_node(node: str, tensor: TensorSummary) -> str:
    return (
        f'{node} [label={_quote_label(abbreviate_name(tensor.name, _NAME_WIDTH))}, shape=ellipse, fillcolor="#eeeeee"];'
    )


def _format_operator_node(operator: OperatorSummary) -> str:
    lines = [
        f"{operator.index}: {operator.name}",
        *(abbreviate_name(x.name, _NAME_WIDTH) for x in operator.outputs[:1]),
    ]
    if operator.macs:
        lines.append(format_quantity(operator.macs, "MAC"))
    if operator.unsupported:
        lines.append(f"unsupported: {operator.unsupported}")
    fill = ', fillcolor="#f8c8c8"' if operator.unsupported else ""
    return f"op{operator.index} [label={_quote_label(*lines)}{fill}];"


def _quote_label(*lines: str) -> str:
    """Return `lines` as a quoted string, in which Graphviz would expand backslash sequences and HTML entities."""
    escaped = (
        escape_unprintable(line).replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") for line in lines
    )
    return '"' + "\\n".join(escaped) + '"'
