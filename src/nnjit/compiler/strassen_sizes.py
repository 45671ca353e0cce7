"""The int16 products that Strassen's algorithm takes. In a smaller one, its sums cost as much as the eighth product."""

from nnjit.compiler.llvm.isa import Isa
from nnjit.ir import Dim
from nnjit.ir.symbolic import get_upper_bound

MIN_ROWS, _MIN_SIDE, _MIN_WEIGHT_COUNT = 64, 96, 48 << 10


def has_strassen_size(isa: Isa, row_count: Dim, depth: int, channel_count: int) -> bool:
    has_many_weights = min(depth, channel_count) >= _MIN_SIDE and depth * channel_count >= _MIN_WEIGHT_COUNT
    return isa.name == "avx2" and get_upper_bound(row_count) >= MIN_ROWS and has_many_weights
