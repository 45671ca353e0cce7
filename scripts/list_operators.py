"""Writes docs/operators.md from the table of .tflite operators."""

from pathlib import Path

from nnjit.tflite.codes import OPERATORS
from nnjit.tflite.registry import ANY_TYPE, NUMBERS, OPERATOR_REGISTRY, OperatorSpec

PAGE = Path(__file__).resolve().parents[1] / "docs/operators.md"
NOT_OPERATORS = {"CUSTOM", "DELEGATE", "PLACEHOLDER_FOR_GREATER_OP_CODES"}

GROUPS = {"any": ANY_TYPE.split(), "numbers": NUMBERS.split()}

TEMPLATE = """\
# .tflite operators

<!-- Written by scripts/list_operators.py from the rows in src/nnjit/tflite/operators/. -->

Quantised results equal those of LiteRT's reference kernels, except where a note says otherwise. A model with any
other operator or type gets one `UnsupportedError` that lists them all. [nnapi.md](nnapi.md) covers NNAPI.

- The types are those of the first input, unless another tensor is named.
- "numbers" are {numbers}.
- "any" is those, {others}.
- An operator on strings is a step in Python.
- Sparse, 2-bit, 4-bit and 8-bit float constants are unpacked as the model is loaded.
- bfloat16 may stand for float16, except in `BITCAST` and `LSH_PROJECTION`. As a model's input or output it is
  `ml_dtypes.bfloat16`, as in LiteRT, which needs `pip install ml-dtypes`.
- As an input or output, a 2-bit or 4-bit tensor has a byte for each element.

## Built-in operators

{built_in}

## StableHLO operators

These follow [StableHLO's specification](https://openxla.org/stablehlo/spec). LiteRT has no kernel for most of them.

- Arithmetic dequantises a quantised operand, and quantises the result with ties to even. The functions that are
  defined on floats only, such as `STABLEHLO_TANH`, take integers only if they are quantised.
- The subgraph of a scatter, sort or reduction may hold any elementwise operators. One that is only `MAXIMUM` or
  `MINIMUM` propagates NaN, like the StableHLO operation that the converter made it from.
- LiteRT's converter 0.5 loses the constants of such a subgraph, and writes the first argument in their place. nnjit
  restores those of JAX's and PyTorch's sort comparator. Any other, as in `jax.lax.cumlogsumexp`, cannot be recovered,
  so that model computes what the file says and not what the source did.

{stablehlo}

## Custom operators

{custom}

Others can be [written in Python](litert.md#custom-operators).

## Not supported

LiteRT 2.5.1 runs these, and nnjit does not:

- 8-bit floats that are not constants. LiteRT can only move them, with operators such as `RESHAPE` and `SLICE`.
- complex64 in `DILATE` and `SPACE_TO_BATCH_ND`.
- 2-bit or 4-bit tensors in `DILATE`, `HASHTABLE_LOOKUP` and `LSH_PROJECTION`.
- bfloat16 in `BITCAST` and `LSH_PROJECTION`.
- An operator whose types do not agree, such as a float32 `CUMSUM` with an int32 output. Where LiteRT does not check,
  it takes the bytes for another type. So it does in `MATRIX_DIAG` and `MATRIX_SET_DIAG` on complex64.
- A file that breaks the format's rules where LiteRT does not look: operators out of order, a tensor that is written
  twice, or a signature or metadata that refers to nothing. It gets an `InvalidModelError`.

Neither runs these:

- The built-in operators {missing}.
- Flex operators, variant tensors and multi-axis quantisation.
- Weights kept in another file, which LiteRT's Interpreter does not load either.
"""


def page() -> str:
    rows = sorted(OPERATOR_REGISTRY.values(), key=lambda row: row.name)
    stablehlo = [row for row in rows if row.name.startswith("STABLEHLO_")]
    missing = set(OPERATORS) - OPERATOR_REGISTRY.keys() - NOT_OPERATORS
    return TEMPLATE.format(
        numbers=", ".join(GROUPS["numbers"]),
        others=", ".join(name for name in GROUPS["any"] if name not in GROUPS["numbers"]),
        built_in=table([row for row in rows if not row.is_custom and row not in stablehlo]),
        stablehlo=table(stablehlo),
        custom=table([row for row in rows if row.is_custom]),
        missing=", ".join(f"`{name}`" for name in sorted(missing)),
    )


def table(rows: list[OperatorSpec]) -> str:
    lines = ["| Operator | Types | Notes |", "| --- | --- | --- |"]
    for row in rows:
        note = row.note if row.lower else f"A step in Python. {row.note}".strip()
        lines.append(f"| `{row.name}` | {types(row)} | {note} |")
    return "\n".join(lines)


def types(row: OperatorSpec) -> str:
    parts = []
    for position, names in row.types.items():
        label = {0: "", "output": "output: "}.get(position, f"input {position}: ")
        for group, members in GROUPS.items():
            if set(members) <= set(names):
                names = [group, *(name for name in names if name not in members)]
        parts.append(label + ", ".join(names))
    return "; ".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page())
