"""AArch64's NEON: Armv8.0, and with the dot product and int8 matrix extensions."""

from collections.abc import Sequence
from typing import Any

from nnjit.compiler.llvm.builder import Pointer, Vector, concatenate_vectors
from nnjit.compiler.llvm.isa.arm_macros import BoundedHighProduct, RoundingShift, SaturateInSteps
from nnjit.compiler.llvm.isa.portable import Isa
from nnjit.ir import INT8, INT16, INT32, UINT8, DType
from nnjit.prims import clamp
from nnjit.prims.lowered import Saturate


def call_neon(name: str, dtype: DType, lanes: int, *arguments: Vector | str) -> Vector:
    """Call `llvm.aarch64.neon.NAME`. The first argument is a vector."""
    assert isinstance(arguments[0], Vector)
    return arguments[0].f.call(f"llvm.aarch64.neon.{name}", dtype, lanes, *arguments)


def multiply_half(x: Vector, y: Vector, half: int) -> Vector:
    """Return the double-width products of the low or the high half: `smull`, or `smlal` with the sum that follows."""
    lanes = x.lanes // 2
    wide_type = INT16 if x.dtype == INT8 else INT32
    return call_neon("smull.*", wide_type, lanes, x.part(half * lanes, lanes), y.part(half * lanes, lanes))


def pin_address(address: Pointer) -> Pointer:
    """Return the same address, hidden from LLVM, whose strength reduction trades addressing modes for additions."""
    return Pointer(address.f, address.f.emit_instruction(f'call ptr asm "", "=r,0"({address})'))


def emit_fence(completed: Sequence[Vector], delayed: Sequence[Vector] = ()) -> list[Vector]:
    """Fix an order that LLVM's scheduler would otherwise choose by register pressure. It emits no instruction.

    No load crosses the fence, `completed` is computed before it, and the returned `delayed` is used only after it.
    """
    assert len(completed) + len(delayed) <= Neon.registers, "LLVM aborts if the operands exceed the registers"
    f, types = [*completed, *delayed][0].f, ", ".join(x.type for x in delayed)
    result_type = f"{{{types}}}" if len(delayed) > 1 else types or "void"
    constraints = [*["=w"] * len(delayed), *map(str, range(len(delayed))), *["w"] * len(completed), "~{memory}"]
    operands = ", ".join(map(str, [*delayed, *completed]))
    call = f'call {result_type} asm sideeffect "", "{",".join(constraints)}"({operands})'
    if not delayed:
        f.emit(call)
        return []
    if len(delayed) == 1:
        return [f.emit_value(call, delayed[0].dtype, delayed[0].lanes)]
    results = f.emit_instruction(call)
    return [f.emit_value(f"extractvalue {result_type} {results}, {n}", x.dtype, x.lanes) for n, x in enumerate(delayed)]


def load_broadcast_pair(address: Pointer, count: int) -> tuple[list[Vector], Pointer]:
    """Return one or two int16, each in all lanes of a vector, and the address after them."""
    f = address.f
    if count == 1:
        return [address.load(INT16).splat(8)], address + 2
    pair_type, name = "{<8 x i16>, <8 x i16>}", "llvm.aarch64.neon.ld2r.v8i16.p0"
    f.declarations[name] = f"declare {pair_type} @{name}(ptr)"
    pair = f.emit_instruction(f"call {pair_type} @{name}({address})")
    vectors = [f.emit_value(f"extractvalue {pair_type} {pair}, {index}", INT16, 8) for index in (0, 1)]
    return vectors, pin_address(address + 4)  # `ld2r` takes no offset, but has a post-increment


class Neon(Isa):
    name = "neon"
    register_constraint = "w"
    registers = 32
    dot_input = INT8
    has_rounding = has_fast_tables = has_half_conversions = has_rounding_shifts = widens_halves = True
    has_fma = True

    def operate(self, op: str, operands: Sequence[Vector], attribute: Any = None) -> Vector:
        if op == "round_away":
            return operands[0].f.call("llvm.round.*", operands[0].dtype, operands[0].lanes, *operands)
        return super().operate(op, operands, attribute)

    def emit_extreme(self, op: str, a: Vector, b: Vector) -> Vector:
        if a.dtype.kind == "f":
            return a.f.call(f"llvm.{op}imum.*", a.dtype, a.lanes, a, b)
        return super().emit_extreme(op, a, b)

    def emit_macro(self, macro: Any, operands: Sequence[Vector]) -> Vector:
        name = {BoundedHighProduct: "sqrdmulh.*", RoundingShift: "srshl.*"}.get(type(macro))
        if name is None:
            return super().emit_macro(macro, operands)
        lanes = operands[0].lanes
        parts = [call_neon(name, INT32, 4, *(x.part(start, 4) for x in operands)) for start in range(0, lanes, 4)]
        return concatenate_vectors(parts).part(0, lanes)

    def convert(self, x: Vector, dtype: DType) -> Vector:
        if x.part_of and x.dtype.kind in "iu" and dtype.itemsize > x.dtype.itemsize:
            source, start = x.part_of
            if source.lanes <= self.lanes(x.dtype):
                return super().convert(source, dtype).part(start, x.lanes)
        return super().convert(x, dtype)

    def _convert_saturating(self, x: Vector, dtype: DType) -> Vector:
        if dtype.itemsize != x.dtype.itemsize:
            return super()._convert_saturating(x, dtype)
        source = f"{f'v{x.lanes}' * (x.lanes > 1)}f{8 * x.dtype.itemsize}"
        return x.f.call(f"llvm.fpto{'su'[dtype.kind == 'u']}i.sat.*.{source}", dtype, x.lanes, x)

    def _convert_bounded(self, x: Vector, low: float, high: float) -> Vector:
        if x.dtype.itemsize != INT32.itemsize:
            return super()._convert_bounded(x, low, high)
        return clamp(self._convert_saturating(x, INT32), low, high)

    def narrow_to_bytes(self, vectors: Sequence[Vector], saturation: Saturate, scalars: Sequence[Vector]) -> Vector:
        staged, dtype = saturation if isinstance(saturation, SaturateInSteps) else None, saturation.dtype
        shift, halves = staged.shift if staged else 0, []
        for low, high in (vectors[:2], vectors[2:]):
            if staged and staged.fits_int16:
                words = low.view(INT16).shuffle(range(bool(shift), 16, 2), high.view(INT16))
            else:
                words = concatenate_vectors([call_neon("sqxtn.*", INT16, 4, x) for x in (low, high)])
            for offset in scalars:
                words = words.f.call("llvm.sadd.sat.*", INT16, 8, words, offset.shuffle([0] * 8))
            words = words >> (shift - 16) if shift > 16 else words
            halves.append(call_neon("sqxtun.*" if dtype == UINT8 else "sqxtn.*", dtype, 8, words))
        return concatenate_vectors(halves)

    def dot(self, total: Vector, x: Vector, weights: Vector) -> Vector:
        halves = [multiply_half(x, weights.view(x.dtype), half) for half in (0, 1)]
        if x.dtype == INT8:
            halves = [call_neon("saddlp.*.v8i16", INT32, 4, products) for products in halves]
        return total + call_neon("addp.*", INT32, 4, *halves)

    def lookup_bytes(self, index: Vector, table: Pointer) -> Vector:
        full, results = index.part(0, 16), list[Vector]()
        for start in range(0, 256, 64):
            rows = [(table + (start + 16 * n)).load(UINT8, 16) for n in range(4)]
            results = [call_neon("tbx4.*" if results else "tbl4.*", UINT8, 16, *results, *rows, full - start)]
        return results[0].part(0, index.lanes)


class NeonDotProduct(Neon):
    name = "dotprod"
    dot_temporaries = 0

    def dot(self, total: Vector, x: Vector, weights: Vector) -> Vector:
        if x.dtype == INT16:
            return super().dot(total, x, weights)
        return call_neon("sdot.*.v16i8", INT32, 4, total, x.view(INT8), weights.view(INT8))


class NeonInt8Matrix(NeonDotProduct):
    name = "i8mm"
