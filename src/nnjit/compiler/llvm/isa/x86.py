"""AVX2, with and without the VNNI dot products, and AVX-512 with them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nnjit.compiler.llvm.builder import FunctionBuilder, Pointer, Vector, format_vector_type
from nnjit.compiler.llvm.isa.portable import Isa
from nnjit.compiler.llvm.isa.transcendental import EstimateRsqrt
from nnjit.ir import BOOL, FLOAT32, INT8, INT16, INT32, INT64, UINT8, UINT16, Array, DType, Expr
from nnjit.prims import clamp, select
from nnjit.prims.lowered import FloorFma, LinearPieces, RoundToByte, Saturate, ScaleByPower, evaluate_linear_pieces

DEFAULT_MXCSR = 0x1F80
_MXCSR_ROUND_DOWN = 0x2000
_ROUND_DOWN = "i32 9"  # and raise no exceptions
_ROUND_AS_SET = "i32 4"
_FLOAT32_VARIANTS = {"erf": "piecewise_erf", "exp": "scaled_exp"}
_PACKS = {INT16: "packssdw", INT8: "packsswb", UINT8: "packuswb"}


class Avx2(Isa):
    name = "avx2"
    has_pair_products = True
    register_constraint = "v"
    vector_bytes = 32
    has_half_conversions = True
    has_rounding = has_fma = has_floor_fma = has_unsigned_byte_products = rounds_to_bytes = True

    def get_intrinsic_name(self, name: str) -> str:
        return f"llvm.x86.avx2.{name}"

    def dot(self, total: Vector, x: Vector, weights: Vector) -> Vector:
        return total + x.f.call("llvm.x86.avx2.pmadd.wd", INT32, 8, x.view(INT16), weights.view(INT16))

    def dot_row(self, totals: Sequence[Vector], x: Vector, weights: Sequence[Vector]) -> list[Vector]:
        """Zen 3 is up to 6% faster if all the multiplications are issued before the additions."""
        if not self.dot_temporaries or len(totals) == 1:
            return super().dot_row(totals, x, weights)
        *products, last = (self.dot(x.f.constant(0, INT32, 8), x, factor) for factor in weights)
        delayed = [*(product.apply_register_barrier(last) for product in products), last]
        return [total + product for total, product in zip(totals, delayed, strict=True)]

    def _pack(self, dtype: DType, low: Vector, high: Vector) -> Vector:
        """Narrow two registers with saturation. Each 128 bits of the result come from those of both operands."""
        return low.f.call(self.get_intrinsic_name(_PACKS[dtype]), dtype, 2 * low.lanes, low, high)

    def saturate_bytes(self, vectors: Sequence[Vector], dtype: DType) -> Vector:
        return _order_quarters(self._pack(dtype, *(self._pack(INT16, *vectors[n : n + 2]) for n in (0, 2))))

    def narrow_to_bytes(self, vectors: Sequence[Vector], saturation: Saturate, scalars: Sequence[Vector]) -> Vector:
        """A NaN passes the clamp and is converted to -2**31, whose low byte is 0."""
        if not isinstance(saturation, RoundToByte):
            return super().narrow_to_bytes(vectors, saturation, scalars)
        zero_point = saturation.zero_point
        clamped = [clamp(x, saturation.low - zero_point, saturation.high - zero_point) for x in vectors]
        levels = [self.round_to_integer((x.view(INT32) | 1).view(FLOAT32)) for x in clamped]  # the bit breaks ties
        packed = self._pack(UINT8, *(self._pack(INT16, *levels[n : n + 2]) & 255 for n in (0, 2)))
        return (_order_quarters(packed) + zero_point % 256).view(saturation.dtype)

    def apply_linear_pieces(self, x: Vector, macro: LinearPieces, scalars: Sequence[Vector]) -> Vector:
        """Unpacking and packing both work within each 128 bits, so no lane needs to move further."""
        zeros, parameters = x.f.constant(0, x.dtype, x.lanes), [y.shuffle([0] * (x.lanes // 2)) for y in scalars]
        indices = [x.lanes * (lane % 2) + lane // 16 * 16 + lane % 16 // 2 for lane in range(x.lanes)]
        halves = [zeros.shuffle([index + start for index in indices], x).view(INT16) for start in (0, 8)]
        return self._pack(macro.dtype, *(evaluate_linear_pieces(y, parameters, macro.fraction_bits) for y in halves))

    def saturate_pair(self, low: Vector, high: Vector, dtype: DType) -> Vector:
        packed = self._pack(dtype, low, high).view(INT64)
        return packed.shuffle([*range(0, packed.lanes, 2), *range(1, packed.lanes, 2)]).view(dtype)

    def _emit_high_product(self, a: Vector, b: Vector) -> Vector:
        lanes = a.lanes
        if lanes < 4:
            return super()._emit_high_product(a, b)

        def multiply_doubled(x: Vector, y: Vector) -> Vector:
            low_x, low_y = ((v.view(INT64) << 32) >> 32 for v in (x, y))
            rounded = low_x * low_y + 2**30
            return (rounded + rounded).view(INT32)

        odd = [lane | 1 for lane in range(lanes)]
        evens, odds = multiply_doubled(a, b), multiply_doubled(a.shuffle(odd), b.shuffle(odd))
        return evens.shuffle([(lane | 1) + lanes * (lane & 1) for lane in range(lanes)], odds)

    def arrange_byte_table(self, entries: Array) -> Array:
        rows = entries.reshape(4, 4, 16)
        return entries if self.has_fast_tables else np.concatenate([rows[:, :1], rows[:, 1:] ^ rows[:, :-1]], 1).ravel()

    def extract_field(self, packed: Vector, bits: int, index: int) -> Vector:
        """x86 shifts no bytes, so a shuffle extends the sign."""
        f, full = packed.f, packed.part(0, self.vector_bytes)
        fields = (full.view(UINT16) >> (bits * index)).view(UINT8) & (2**bits - 1)
        values = f.constants([(lane + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1) for lane in range(full.lanes)], INT8)
        return f.call(self.get_intrinsic_name("pshuf.b"), INT8, full.lanes, values, fields).part(0, packed.lanes)

    def lookup_bytes(self, index: Vector, table: Pointer) -> Vector:
        """Use one shuffle for each row of sixteen entries. A shuffle returns 0 for a negative index.

        So an index selects from its own row and from all earlier ones in its quarter, and each row is stored as its
        exclusive or with the previous row. The two high bits then select a quarter.
        """
        f, full = index.f, index.part(0, self.vector_bytes)
        offsets, quarters = [(full & 63) - start for start in range(0, 64, 16)], []
        for quarter in range(0, 256, 64):
            rows = [(table + (quarter + start)).load(UINT8, 16) for start in range(0, 64, 16)]
            repeated = [row.shuffle([lane % 16 for lane in range(full.lanes)]) for row in rows]
            a, b, c, d = (
                f.call(self.get_intrinsic_name("pshuf.b"), UINT8, full.lanes, row, offset)
                for row, offset in zip(repeated, offsets, strict=True)
            )
            quarters.append(a ^ b ^ c ^ d)
        is_odd, is_upper = (full + full).view(INT8) < 0, full.view(INT8) < 0
        lower, upper = select(is_odd, quarters[1], quarters[0]), select(is_odd, quarters[3], quarters[2])
        return select(is_upper, upper, lower).part(0, index.lanes)

    def get_approximation(self, op: str, dtype: DType) -> Expr:
        has_estimate = op == "normal_rsqrt" and self.vector_bytes == 32
        return super().get_approximation("estimated_rsqrt" if has_estimate else op, dtype)

    def emit_macro(self, macro: Any, operands: Sequence[Vector]) -> Vector:
        if isinstance(macro, EstimateRsqrt):
            return self.map_registers(lambda x: x.f.call("llvm.x86.avx.rsqrt.ps.256", FLOAT32, 8, x), operands)
        if not isinstance(macro, FloorFma):
            return super().emit_macro(macro, operands)
        return self.map_registers(self._emit_floor_fma, operands)

    def _emit_floor_fma(self, x: Vector, *parameters: Vector) -> Vector:
        real, (*factors, total) = x.cast(FLOAT32), parameters
        for factor in reversed(factors):
            total = self.fma_down(real, factor, total)
        return self.floor_to_integer(total)

    def fma_down(self, a: Vector, b: Vector, c: Vector) -> Vector:
        return a.f.call("llvm.fma.*", FLOAT32, 8, a, b, c)

    def floor_to_integer(self, x: Vector) -> Vector:
        return self.round_to_integer(x)

    def round_to_integer(self, x: Vector) -> Vector:
        """Round as the control register says."""
        return x.f.call("llvm.x86.avx.cvt.ps2dq.256", INT32, 8, x)

    def set_round_down(self, f: FunctionBuilder, is_enabled: bool) -> None:
        write_mxcsr(f.constant(DEFAULT_MXCSR | _MXCSR_ROUND_DOWN * is_enabled, INT32))


class AvxVnni(Avx2):
    name = "avxvnni"
    dot_input = UINT8
    dot_temporaries = 0

    def dot(self, total: Vector, x: Vector, weights: Vector) -> Vector:
        name, weight_type = ("vpdpwssd", INT16) if x.dtype == INT16 else ("vpdpbusd", INT8)
        return x.f.call(
            f"llvm.x86.avx512.{name}.{8 * self.vector_bytes}", INT32, total.lanes, total, x, weights.view(weight_type)
        )


class Avx512(AvxVnni):
    name = "avx512"
    vector_bytes = 64
    registers = 32
    has_masks = True

    def __init__(self, has_byte_permutes: bool) -> None:
        self.has_fast_tables = has_byte_permutes

    def get_intrinsic_name(self, name: str) -> str:
        return f"llvm.x86.avx512.{name}.512"

    def lookup_bytes(self, index: Vector, table: Pointer) -> Vector:
        if not self.has_fast_tables:
            return super().lookup_bytes(index, table)
        f, full = index.f, index.part(0, 64)
        low, high = (
            f.call(
                self.get_intrinsic_name("vpermi2var.qi"),
                UINT8,
                64,
                half.load(UINT8, 64),
                full,
                (half + 64).load(UINT8, 64),
            )
            for half in (table, table + 128)
        )
        return select(full.view(INT8) < 0, high, low).part(0, index.lanes)

    def lookup_words(self, index: Vector, entries: Array) -> Vector:
        """One permutation for each 32 entries is several times faster than a gather."""
        if entries.dtype.itemsize != 4 or len(entries) > 256 or not 4 <= index.lanes <= 16:
            return super().lookup_words(index, entries)
        f, full = index.f, index.part(0, 16)
        table = f.add_data(entries.tobytes() + bytes(-entries.nbytes % 128))
        results = [
            f.call(
                self.get_intrinsic_name("vpermi2var.d"),
                INT32,
                16,
                part.load(INT32, 16),
                full,
                (part + 64).load(INT32, 16),
            )
            for part in (table + start for start in range(0, entries.nbytes, 128))
        ]
        for bit in (32, 64, 128):
            pairs = [results[n : n + 2] for n in range(0, len(results), 2)]
            results = [select((full & bit).equal(0), *pair) if len(pair) == 2 else pair[0] for pair in pairs]
        return results[0].part(0, index.lanes).view(entries.dtype)

    def gather(self, base: Pointer, index: Vector, dtype: DType) -> Vector:
        if dtype.itemsize < 4 or index.lanes < 8:
            return super().gather(base, index, dtype)
        f, lanes = base.f, index.lanes
        addresses = f.emit_instruction(f"getelementptr {format_vector_type(dtype, 1)}, {base}, {index}")
        arguments = f"<{lanes} x ptr> {addresses}", f.constant(True, BOOL, lanes), f.constant(0, dtype, lanes)
        return f.call(f"llvm.masked.gather.*.v{lanes}p0", dtype, lanes, *arguments)

    def load_first(self, pointer: Pointer, dtype: DType, lanes: int, count: int | Vector) -> Vector:
        f = pointer.f
        if isinstance(count, int) and count.bit_count() == 1:
            return super().load_first(pointer, dtype, lanes, count)
        return f.call(
            "llvm.masked.load.*.p0", dtype, lanes, pointer, _create_mask(f, lanes, count), f.constant(0, dtype, lanes)
        )

    def store_first(self, pointer: Pointer, value: Vector, count: int | Vector) -> None:
        if isinstance(count, int) and count.bit_count() == 1:
            return super().store_first(pointer, value, count)
        bits = value.view(INT64 if value.dtype.itemsize == 8 else INT32) if value.dtype.itemsize >= 4 else value
        name = f"llvm.masked.store.v{bits.lanes}i{8 * bits.dtype.itemsize}.p0"
        return pointer.f.call_void(name, bits, pointer, _create_mask(pointer.f, value.lanes, count))

    def get_approximation(self, op: str, dtype: DType) -> Expr:
        return super().get_approximation(_FLOAT32_VARIANTS.get(op, op) if dtype == FLOAT32 else op, dtype)

    def emit_macro(self, macro: Any, operands: Sequence[Vector]) -> Vector:
        if not isinstance(macro, ScaleByPower):
            return super().emit_macro(macro, operands)
        return self.map_registers(self._scale_by_power, operands)

    def _scale_by_power(self, x: Vector, exponent: Vector) -> Vector:
        return x.f.call(self.get_intrinsic_name("mask.scalef.ps"), FLOAT32, 16, x, exponent, x, "i16 -1", _ROUND_AS_SET)

    def fma_down(self, a: Vector, b: Vector, c: Vector) -> Vector:
        return a.f.call(self.get_intrinsic_name("vfmadd.ps"), FLOAT32, 16, a, b, c, _ROUND_DOWN)

    def floor_to_integer(self, x: Vector) -> Vector:
        return self.round_to_integer(x, _ROUND_DOWN)

    def round_to_integer(self, x: Vector, rounding: str = _ROUND_AS_SET) -> Vector:
        unused = x.f.undefined(INT32, 16)
        return x.f.call(self.get_intrinsic_name("mask.cvtps2dq"), INT32, 16, x, unused, "i16 -1", rounding)

    def set_round_down(self, f: FunctionBuilder, is_enabled: bool) -> None:
        """Each instruction carries its own rounding."""


def _order_quarters(packed: Vector) -> Vector:
    """Take four registers that have been packed twice, and put the bytes of each together."""
    indices = [4 * part + n for n in range(4) for part in range(packed.lanes // 16)]
    return packed.view(INT32).shuffle(indices).view(packed.dtype)


def _create_mask(f: FunctionBuilder, lanes: int, count: int | Vector) -> Vector:
    if isinstance(count, int):
        return f.constants([lane < count for lane in range(lanes)], BOOL)
    bits = select(count >= 64, -1, (1 << select(count > 0, count, 0)) - 1)
    word = bits.name if lanes == 64 else f.emit_instruction(f"trunc {bits} to i{lanes}")
    return f.emit_value(f"bitcast i{lanes} {word} to <{lanes} x i1>", BOOL, lanes)


def write_mxcsr(value: Vector) -> None:
    slot = value.f.allocate_stack(4)
    slot.store(value)
    value.f.call_void("llvm.x86.sse.ldmxcsr", slot)
