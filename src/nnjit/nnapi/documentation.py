"""Generates the table of operations in docs/nnapi.md. Run this module with the path of that file."""

import sys
from collections.abc import Sequence
from pathlib import Path

from nnjit.nnapi import operations  # noqa: F401  (the import fills the registry)
from nnjit.nnapi.enums import OperandType, OperationType
from nnjit.nnapi.registry import OPERATOR_REGISTRY
from nnjit.nnapi.validation.signature import Overload, Types
from nnjit.nnapi.validation.signatures import SIGNATURES

_TABLE_HEADER = "| Operation | Main types | Inputs | Outputs | NCHW | Notes |\n| --- | --- | --- | --- | --- | --- |\n"

_SHORT_NAMES = {
    OperandType.TENSOR_FLOAT32: "f32",
    OperandType.TENSOR_FLOAT16: "f16",
    OperandType.TENSOR_INT32: "i32",
    OperandType.TENSOR_BOOL8: "bool",
    OperandType.TENSOR_QUANT8_ASYMM: "qu8",
    OperandType.TENSOR_QUANT8_ASYMM_SIGNED: "qi8",
    OperandType.TENSOR_QUANT8_SYMM: "qs8",
    OperandType.TENSOR_QUANT8_SYMM_PER_CHANNEL: "qc8",
    OperandType.TENSOR_QUANT16_ASYMM: "qu16",
    OperandType.TENSOR_QUANT16_SYMM: "qs16",
}


def format_operations_table() -> str:
    return _TABLE_HEADER + "".join(
        _format_row(operation_type)
        for operation_type in sorted(OperationType, key=lambda operation_type: operation_type.name)
    )


def _format_row(operation_type: OperationType) -> str:
    signature = SIGNATURES[operation_type]
    cells = [
        f"`{operation_type.name}`",
        _format_types(signature.types),
        _format_operand_counts(signature.inputs),
        _format_operand_counts(signature.outputs),
        "yes" if "nchw" in signature.defaults else "",
        OPERATOR_REGISTRY[operation_type.name].note,
    ]
    return f"| {' | '.join(cells)} |\n"


def _format_types(types: Types) -> str:
    if types >= _SHORT_NAMES.keys():
        return "any"
    return " ".join(name for operand_type, name in _SHORT_NAMES.items() if operand_type in types)


def _format_operand_counts(overloads: Sequence[Overload]) -> str:
    lengths = sorted({len(overload) for overload in overloads})
    if any(param.is_repeated for overload in overloads for param in overload):
        return f"{lengths[0]} or more"
    return ", ".join(map(str, lengths))


if __name__ == "__main__":
    page = Path(sys.argv[1])
    prose, _, _ = page.read_text(encoding="utf-8").partition(_TABLE_HEADER)
    page.write_text(prose + format_operations_table(), encoding="utf-8")
