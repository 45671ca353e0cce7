"""The single-operator models of `benchmarks.operators`."""

from benchmarks.cases import arithmetic, indexing, layers, movement, stablehlo
from benchmarks.cases.registry import SIZES, get_all_cases

__all__ = ["SIZES", "arithmetic", "get_all_cases", "indexing", "layers", "movement", "stablehlo"]
