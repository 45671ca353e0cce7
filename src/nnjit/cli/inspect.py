"""nnjit inspect"""

from collections import defaultdict
from pathlib import Path
from typing import Annotated

import typer

from nnjit import Error, tools
from nnjit.cli import flags
from nnjit.cli.terminal import NAME_WIDTH, print_json, print_line, print_notes, print_table
from nnjit.tools.analysis.inspection import Inspection, OperatorSummary
from nnjit.tools.analysis.steps import Plan
from nnjit.tools.inference.model_context import list_input_paths
from nnjit.tools.io.files import check_output_paths
from nnjit.tools.io.formatting import abbreviate_name, format_count, format_quantity, format_tensor_type
from nnjit.tools.options import Options


@flags.add_option_flags("precision")
def inspect(
    options: Options,
    model: flags.Model,
    inputs: flags.Inputs = None,
    dot: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the graph for Graphviz.")] = None,
    ir: Annotated[bool, typer.Option("--ir", help="Print the rewritten graph and each kernel's LLVM IR.")] = False,
    asm: Annotated[bool, typer.Option("--asm", help="Print each kernel's assembly.")] = False,
    json: flags.Json = False,
) -> None:
    """Show what is in a model, and how it was compiled.

    Lists the tensors, the operators, the fused steps and any unsupported operators. The model need not compile.
    """
    check_output_paths([dot], list_input_paths(model, inputs or (), options))
    report = tools.inspect(model, inputs or (), options)
    if dot:
        dot.write_text(tools.to_dot(report), encoding="utf-8")
    listings = {}
    if ir or asm:
        if report.plan is None:
            raise Error(report.error or "the model does not compile")
        listings = ({"ir": report.plan.format_ir()} if ir else {}) | (
            {"asm": report.plan.format_assembly()} if asm else {}
        )
    if json:
        print_json(vars(report) | listings)
    elif listings:
        print(*listings.values(), sep="\n")
    else:
        print_notes(report.assumptions)
        _print_interface(report)
        _print_operators(report)
        _print_totals(report)


def _print_interface(report: Inspection) -> None:
    print_line(f"{report.model}{report.description and ': '}{report.description}", "bold")
    print_line()
    print_table(
        ["", "name", "type", "quantisation"],
        [
            [side, tensor.name, format_tensor_type(tensor.type, tensor.shape), tensor.quantization]
            for side, tensors in (("input", report.inputs), ("output", report.outputs))
            for tensor in tensors
        ],
    )
    for key, signature in report.signatures.items():
        print_line(f"signature {key}({', '.join(signature['inputs'])}) -> {', '.join(signature['outputs'])}")
    print_line()


def _print_operators(report: Inspection) -> None:
    steps = defaultdict(list)
    for step in report.plan.steps if report.plan else []:
        for operator in step.operators:
            steps[report.subgraph, operator.index].append(step.index)
    print_table(
        [">#", "operator", "result", "weights", ">MACs", ">step", "tensor"],
        [_format_operator_row(operator, steps[operator.subgraph, operator.index]) for operator in report.operators],
    )
    print_line()
    if report.plan:
        _print_steps(report.plan)


def _format_operator_row(operator: OperatorSummary, steps: list[int]) -> list[str]:
    result = next(iter(operator.outputs), None)
    weights = max(operator.weights, key=lambda tensor: len(tensor.shape), default=None)
    per_channel = " per channel" if weights and weights.quantization.startswith("per") else ""
    return [
        _format_location(operator),
        operator.name,
        format_tensor_type(result.type, result.shape) if result else "",
        format_tensor_type(weights.type, weights.shape) + per_channel if weights else "",
        format_quantity(operator.macs),
        f"{steps[0]}…{steps[-1]}" if len(steps) > 2 else ",".join(map(str, steps)),
        abbreviate_name(result.name, NAME_WIDTH) if result else "",
    ]


def _print_steps(plan: Plan) -> None:
    print_table(
        [">step", ">chain", "kernels", ">MACs", ">memory", "operators"],
        [
            [x.index, x.chain, x.kernel, format_quantity(x.macs), format_quantity(x.bytes, "B"), x.title]
            for x in plan.steps
        ],
    )
    print_line()


def _print_totals(report: Inspection) -> None:
    counts = ", ".join(f"{count} {name}" for name, count in report.operator_counts.items())
    print_line(f"operators  {len(report.operators)}: {counts}")
    work = format_quantity(report.macs, "MAC")
    as_compiled = format_quantity(sum(step.macs for step in report.plan.steps), "MAC") if report.plan else work
    print_line(
        f"work       {work}" if as_compiled == work else f"work       {work} in the model, {as_compiled} as compiled"
    )
    arena = f", {format_quantity(report.plan.arena_bytes, 'B')} of arena" if report.plan else ""
    print_line(f"memory     {format_quantity(report.weight_bytes, 'B')} of weights as stored{arena}")
    if report.plan:
        steps = report.plan.steps
        fused, in_python = sum(len(step.operators) > 1 for step in steps), sum(step.in_python for step in steps)
        chained = sum(step.chain is not None for step in steps)
        kinds = f"{fused} fuse several operators, {chained} run in chains, {in_python} run in Python"
        print_line(f"compiled   {format_count(len(steps), 'step')}: {kinds}", "bold")
        return
    unsupported = [operator for operator in report.operators if operator.unsupported]
    for operator in unsupported:
        print_line(f"unsupported: operator {_format_location(operator)}: {operator.unsupported}", "bold")
    if not unsupported:
        print_line(f"does not compile: {report.error}", "bold")


def _format_location(operator: OperatorSummary) -> str:
    return f"{operator.subgraph}/{operator.index}" if operator.subgraph else str(operator.index)
