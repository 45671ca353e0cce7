"""The lowerings of the primitives, and their kernels. Importing a module here registers its lowerings."""

from nnjit.compiler.cpu.kernels import (
    attention,
    attention_int16,
    cumulative_sum,
    fused,
    int16_rows,
    reduce,
    row_extremes,
)
from nnjit.compiler.cpu.kernels.elementwise import lowering
from nnjit.compiler.cpu.kernels.indexing import gather, iota, nonzero, regions, scatter, suppression, top

__all__ = [
    "attention",
    "attention_int16",
    "cumulative_sum",
    "fused",
    "gather",
    "int16_rows",
    "iota",
    "lowering",
    "nonzero",
    "reduce",
    "regions",
    "row_extremes",
    "scatter",
    "suppression",
    "top",
]
