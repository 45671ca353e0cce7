"""How packed weights are stored. They keep the width that they have in the model, and kernels widen them."""

from dataclasses import dataclass

import numpy as np

from nnjit.artifact.weights import WeightStore
from nnjit.compiler.llvm.builder import Pointer, Vector
from nnjit.compiler.llvm.isa import Isa
from nnjit.ir import FLOAT16, FLOAT32, INT8, INT16, UINT8, Array, Constant, DType, Elementwise, Value, argument
from nnjit.ir.evaluation import RowReader, iterate_row_chunks
from nnjit.ir.packed import PackedIntegers
from nnjit.prims.contractions import center_unsigned
from nnjit.prims.movement import Gather, Pad
from nnjit.prims.views import View

_INT4_DEPTH_ALIGNMENT = 16
_SAMPLED_ROWS, _MAX_SPARSE_DENSITY = 8, 0.9


@dataclass(frozen=True)
class WeightFormat:
    """Elements of `dtype`, or int8 ones of fewer `bits`. Then field i of each byte belongs to step i of a group."""

    dtype: DType
    bits: int

    @classmethod
    def from_dtype(cls, dtype: DType) -> WeightFormat:
        return cls(dtype, 8 * dtype.itemsize)

    @property
    def steps_per_group(self) -> int:
        """How many steps share their bytes."""
        return max(1, 8 // self.bits)

    def count_bytes(self, element_count: int) -> int:
        return element_count * self.bits // 8

    def encode(self, panels: Array) -> Array:
        """Take [panels, steps, ...] with exactly representable values."""
        stored = panels.astype(self.dtype, order="C", copy=False)
        if self.bits >= 8:
            return stored
        fields = stored.view(UINT8).reshape(len(panels), -1, self.steps_per_group, stored[0, 0].size) & (
            2**self.bits - 1
        )
        packed: Array = fields[:, :, 0].copy()
        for index in range(1, self.steps_per_group):
            packed |= fields[:, :, index] * np.uint8(2 ** (self.bits * index))
        return packed

    def load_scaled(self, address: Pointer, lanes: int, field_index: int) -> Vector:
        """Return a field times `2**(8 - bits)`. In the high bits of its byte, it needs no sign extension."""
        shift = 8 - self.bits * (field_index + 1)
        moved = address.load(INT8, lanes) << shift if shift else address.load(INT8, lanes)
        return moved & -(2 ** (8 - self.bits)) if field_index else moved

    def load(self, address: Pointer, lanes: int, result_type: DType, field_index: int = 0) -> Vector:
        stored = address.load(self.dtype, lanes)
        return (stored if self.bits >= 8 else address.f.isa.extract_field(stored, self.bits, field_index)).cast(
            result_type
        )


def find_stored_format(weights: Value) -> WeightFormat:
    """Return the narrowest format that is known to hold a constant exactly, from how the model stores it."""
    primitive, default_format = weights.primitive, WeightFormat.from_dtype(weights.dtype)
    if packed := get_packed_integers(weights):
        return WeightFormat(INT8, packed.bits) if packed.dtype == INT8 else default_format
    if isinstance(primitive, Pad) and not weights.operands[1].read().any():
        return find_stored_format(weights.operands[0])
    if isinstance(primitive, View | Gather) or _is_widening_cast(weights):
        return find_stored_format(weights.operands[0])
    if primitive == Elementwise(center_unsigned(argument(0, UINT8), 8)) and get_packed_integers(weights.operands[0]):
        return WeightFormat(INT8, 4)
    return default_format


def select_activation_type(isa: Isa, weights: Value) -> DType:
    """Return the type in which 8-bit or float activations are multiplied by constant [channels, ..., depth] weights."""
    if weights.dtype.kind == "f":
        return FLOAT32
    is_narrow = find_stored_format(weights).bits <= 4 and not weights.shape[-1] % _INT4_DEPTH_ALIGNMENT
    return UINT8 if isa.has_unsigned_byte_products and is_narrow else isa.dot_input


def are_symmetric(weights: Value, store: WeightStore) -> bool:
    """Return whether constant integer weights are in [-127, 127], so that int16 holds the sum of two products."""

    def scan_rows() -> bool:
        return all(chunk.min() >= -127 and chunk.max() <= 127 for chunk in iterate_row_chunks(weights))

    return find_stored_format(weights).bits < 8 or store.get_or_compute(("symmetric", weights.constant_key), scan_rows)


def estimate_density(weights: Value, store: WeightStore) -> float:
    """Return the share of constant weights that are not zero. If most of the first rows' are not, return theirs."""

    def count_nonzeros() -> float:
        rows = find_stored_rows(weights)
        sample = RowReader(rows).read_rows(0, min(rows.shape[0], _SAMPLED_ROWS))
        if (density := np.count_nonzero(sample) / sample.size) > _MAX_SPARSE_DENSITY:
            return float(density)
        return float(sum(map(np.count_nonzero, iterate_row_chunks(rows))) / rows.size)

    return store.get_or_compute(("density", weights.constant_key), count_nonzeros)


def measure_magnitudes(weights: Value, store: WeightStore) -> tuple[float, float]:
    """Return the greatest absolute weight, and for integers the greatest sum of those of one output channel."""
    key = "weight magnitudes", weights.constant_key
    return store.get_or_compute(key, lambda: _scan_magnitudes(find_stored_rows(weights)))


def _scan_magnitudes(weights: Value) -> tuple[float, float]:
    if weights.dtype.kind == "f":
        return float(np.max([(x.max(), -x.min()) for x in iterate_row_chunks(weights)])), 0
    chunks = (
        np.abs(chunk.reshape(len(chunk), -1), dtype=INT16).view(np.uint16) for chunk in iterate_row_chunks(weights)
    )
    max_weight, max_row_sum = np.max([(x.max(), x.sum(1, np.uint64).max()) for x in chunks], 0)
    return float(max_weight), float(max_row_sum)


def get_packed_integers(value: Value) -> PackedIntegers | None:
    data = value.primitive.data if isinstance(value.primitive, Constant) else None
    return data if isinstance(data, PackedIntegers) else None


def find_stored_rows(weights: Value) -> Value:
    """Return the constant that `weights` only widens, and reshapes within each row."""
    while True:
        is_reshape = isinstance(view := weights.primitive, View) and view.is_contiguous
        source = weights.operands[0] if is_reshape or _is_widening_cast(weights) else None
        if source is None or (source.shape[:1], source.size) != (weights.shape[:1], weights.size):
            return weights
        weights = source


def _is_widening_cast(weights: Value) -> bool:
    """Return whether the value is a widening cast of int8 or float16."""
    if not isinstance(weights.primitive, Elementwise) or len(weights.operands) != 1:
        return False
    expr, (source,) = weights.primitive.expr, weights.operands
    is_cast = expr.op == "cast" and expr.operands[0].op == "argument"
    return is_cast and source.dtype in (INT8, FLOAT16) and source.dtype.kind == weights.dtype.kind
