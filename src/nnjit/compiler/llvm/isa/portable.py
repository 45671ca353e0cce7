"""The scalar operations in LLVM's own vector instructions, which any processor can run.

Nothing here may make LLVM call a C library or its own runtime: generated code links against neither.
"""

import operator
from collections.abc import Callable, Sequence
from functools import cache, reduce
from typing import Any

from nnjit.compiler.llvm.builder import (
    FunctionBuilder,
    Pointer,
    Variable,
    Vector,
    concatenate_vectors,
    format_vector_type,
)
from nnjit.compiler.llvm.isa import emulation, transcendental
from nnjit.compiler.llvm.vector_group import TableParameter, VectorGroup
from nnjit.ir import (
    BOOL,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INT8,
    INT16,
    INT32,
    INT64,
    UINT8,
    Array,
    DType,
    Expr,
    Table,
    argument,
    get_value_range,
)
from nnjit.ir.expr import get_macro_definition
from nnjit.prims import clamp, maximum, minimum, select
from nnjit.prims.elementwise import TRANSCENDENTAL_OPERATIONS
from nnjit.prims.lowered import BoundedCast, BoundedRound, LinearPieces, Saturate, SaturateToHalfWidth

# Operation: its instruction for floats, for signed integers and for unsigned ones.
_INSTRUCTIONS = {
    "add": ("fadd", "add", "add"),
    "sub": ("fsub", "sub", "sub"),
    "mul": ("fmul", "mul", "mul"),
    "and": ("", "and", "and"),
    "or": ("", "or", "or"),
    "xor": ("", "xor", "xor"),
    "shift_left": ("", "shl", "shl"),
    "shift_right": ("", "ashr", "lshr"),
    "equal": ("fcmp oeq", "icmp eq", "icmp eq"),
    "less": ("fcmp olt", "icmp slt", "icmp ult"),
    "less_equal": ("fcmp ole", "icmp sle", "icmp ule"),
}
_COLUMNS = {"f": 0, "i": 1, "u": 2, "b": 2}
_ROUNDINGS = {"floor": "floor", "ceil": "ceil", "trunc": "trunc", "round_even": "roundeven"}


class Isa:
    """An instruction set. The base class requires only 128-bit vectors, and its subclasses are processor-specific."""

    name = "generic"
    vector_bytes = 16
    registers = 16
    register_constraint = ""  # of a vector, in inline assembly
    has_masks = False  # loads and stores of a number of lanes that is known only at run time
    has_rounding = False  # instructions for floor and the like
    has_fma = False
    has_floor_fma = False
    rounds_to_bytes = False  # `narrow_to_bytes` takes a `RoundToByte`
    has_half_conversions = False  # between float16 and float32
    has_rounding_shifts = False  # and the other instructions of `arm_macros`
    widens_halves = False  # of a register, so narrow elements are best loaded and widened a whole register at a time
    has_fast_tables = False  # looking a vector up in 256 bytes takes a few instructions
    dot_input: DType = INT16  # the narrowest activations that `dot` takes; the weights are signed, and as wide
    has_pair_products = False  # one instruction sums two int16 products in each lane
    has_unsigned_byte_products = False  # of uint8 by 4-bit weights
    dot_temporaries = 1  # registers that `dot` needs besides its operands

    def __repr__(self) -> str:
        return self.name

    def lanes(self, dtype: DType) -> int:
        return self.vector_bytes // dtype.itemsize

    def emit(self, expr: Expr, arguments: Sequence[Vector], f: FunctionBuilder | None = None, lanes: int = 0) -> Vector:
        """`f` and `lanes` are needed only if there are no arguments to take them from."""
        f, lanes = f or arguments[0].f, lanes or arguments[0].lanes
        return self.emit_interleaved(expr, [arguments], f, lanes).split()[0]

    def emit_interleaved(
        self, expr: Expr, arguments: Sequence[Sequence[Vector]], f: FunctionBuilder, lanes: int
    ) -> VectorGroup:
        """Evaluate `expr` for several sets of arguments, operation by operation, which hides each one's latency.

        Operations on narrow integers process two or four sets at once, if that many fit a register.
        """
        count, can_pack = len(arguments), 4 * lanes == self.vector_bytes
        emitted: dict[Expr, VectorGroup] = {}
        for node in expr.list_nodes():
            groups = [emitted[x] for x in node.operands]
            if node.op == "argument":
                emitted[node] = VectorGroup([argument_set[node.attribute] for argument_set in arguments], count, lanes)
            elif node.op == "literal":
                emitted[node] = VectorGroup([f.constant(node.number, node.dtype, lanes)] * count, count, lanes)
            elif node.op in TRANSCENDENTAL_OPERATIONS:
                operands = list(zip(*(group.split() for group in groups), strict=True))
                emitted[node] = VectorGroup(self._emit_transcendental(node.op, operands), count, lanes)
            elif isinstance(node.attribute, LinearPieces) and self.vector_bytes // lanes in (2, 4):
                scalars = [group.vectors[0] for group in groups[1:]]
                registers = groups[0].repack(self.vector_bytes // lanes)
                results = [self.apply_linear_pieces(x, node.attribute, scalars) for x in registers]
                emitted[node] = VectorGroup(results, count, lanes)
            elif can_pack and isinstance(node.attribute, Saturate):
                scalars = [group.vectors[0] for group in groups[1:]]
                emitted[node] = VectorGroup(
                    [self._saturate(x, node.attribute, scalars) for x in groups[0].list_batches(4)], count, lanes
                )
            else:
                emitted[node] = VectorGroup(self._emit_packed(node, groups), count, lanes)
        return emitted[expr]

    def _emit_packed(self, node: Expr, groups: Sequence[VectorGroup]) -> list[Vector]:
        """Emit one operation on as few registers as its types and its operands' packing allow."""
        lanes, types = groups[0].lanes, [x.dtype for x in (node, *node.operands)]
        packing = self.vector_bytes // (lanes * max(dtype.itemsize for dtype in types))
        if isinstance(node.attribute, SaturateToHalfWidth) and packing in (1, 2):
            return [self.saturate_pair(low, high, node.dtype) for low, high in groups[0].list_batches(2, packing)]
        is_profitable = isinstance(node.attribute, TableParameter) or any(group.packing > 1 for group in groups)
        if packing not in (2, 4) or not is_profitable or any(dtype.kind not in "iu" for dtype in types):
            packing = 1
        registers = zip(*(group.repack(packing) for group in groups), strict=True)
        return [self.operate(node.op, operands, node.attribute) for operands in registers]

    def _saturate(self, vectors: Sequence[Vector], saturation: Saturate, scalars: Sequence[Vector]) -> Vector:
        packed, (lowest, highest) = (
            self.narrow_to_bytes(vectors, saturation, scalars),
            get_value_range(saturation.dtype),
        )
        packed = maximum(packed, saturation.low) if saturation.low > lowest else packed
        return minimum(packed, saturation.high) if saturation.high < highest else packed

    def operate(self, op: str, operands: Sequence[Vector], attribute: Any = None) -> Vector:
        x = operands[0]
        if op in _INSTRUCTIONS:
            y = operands[1]
            if op.startswith("shift"):
                widest = 8 * x.dtype.itemsize - 1
                y = y & widest if y.number is None else x.f.constant(int(y.number) & widest, x.dtype, x.lanes)
            instruction = _INSTRUCTIONS[op][_COLUMNS[x.dtype.kind]]
            return x.f.emit_value(f"{instruction} {x}, {y.name}", BOOL if "cmp" in instruction else x.dtype, x.lanes)
        if op in _ROUNDINGS and self.has_rounding:
            return x.f.call(f"llvm.{_ROUNDINGS[op]}.*", x.dtype, x.lanes, x)
        if op in _ROUNDINGS or op == "round_away":
            return getattr(emulation, op)(x)  # type: ignore[no-any-return]
        if op in TRANSCENDENTAL_OPERATIONS:
            return self._emit_transcendental(op, [operands])[0]
        if op in ("min", "max"):
            return self.emit_extreme(op, *operands)
        if op == "macro":
            return self.emit_macro(attribute, operands)
        method = getattr(self, f"_emit_{op}")
        return method(*operands) if attribute is None else method(*operands, attribute)  # type: ignore[no-any-return]

    def get_approximation(self, op: str, dtype: DType) -> Expr:
        has_fma_form = self.has_fma and dtype == FLOAT32 and op in ("logistic", "small_angle_sin", "small_angle_cos")
        return _build_approximation(f"fma_{op}" if has_fma_form else op, dtype, 2 if op in ("pow", "atan2") else 1)

    def _emit_transcendental(self, op: str, arguments: Sequence[Sequence[Vector]]) -> Sequence[Vector]:
        f, dtype, lanes = (first := arguments[0][0]).f, first.dtype, first.lanes
        if op not in transcendental.FAST_VARIANTS or dtype != FLOAT32:
            return self.emit_interleaved(self.get_approximation(op, dtype), arguments, f, lanes).split()
        # Other arguments are rare and cost many times more, so one rolled loop corrects their results in memory.
        is_outside, vector_bytes = transcendental.is_outside_fast_range(op, argument(0, dtype)), lanes * dtype.itemsize
        offsets = range(0, len(arguments) * vector_bytes, vector_bytes)
        inputs, outputs = f.allocate_stack(offsets.stop), f.allocate_stack(offsets.stop)
        needs_correction = reduce(operator.or_, [self.emit(is_outside, x) for x in arguments]).any()
        for offset, (x,) in zip(offsets, arguments, strict=True):
            (inputs + offset).store(x)
        results = list(map(Variable, self._emit_transcendental(transcendental.FAST_VARIANTS[op], arguments)))
        with f.if_then(needs_correction):
            for offset, result in zip(offsets, results, strict=True):
                (outputs + offset).store(result.value)
            with f.loop(offsets.stop, step=vector_bytes, nonempty=True) as position:
                x, fast = ((start + position).load(dtype, lanes) for start in (inputs, outputs))
                general = self.emit(self.get_approximation(op, dtype), [x])
                (outputs + position).store(select(self.emit(is_outside, [x]), general, fast))
            for offset, result in zip(offsets, results, strict=True):
                result.value = (outputs + offset).load(dtype, lanes)
        return [result.value for result in results]

    def emit_macro(self, macro: Any, operands: Sequence[Vector]) -> Vector:
        if isinstance(macro, BoundedRound):
            return emulation.round_small_to_integer(_clamp_without_nan(operands[0], macro.low, macro.high))
        if isinstance(macro, BoundedCast):
            return self._convert_bounded(operands[0], macro.low, macro.high)
        return self.emit(get_macro_definition(macro, *[x.dtype for x in operands]), operands)

    def map_registers(self, function: Callable[..., Vector], operands: Sequence[Vector]) -> Vector:
        """Apply a function of whole registers to operands of any number of lanes."""
        lanes, width = operands[0].lanes, self.lanes(operands[0].dtype)
        parts = [function(*[x.part(start, width) for x in operands]) for start in range(0, lanes, width)]
        return concatenate_vectors(parts).part(0, lanes)

    def emit_extreme(self, op: str, a: Vector, b: Vector) -> Vector:
        if a.dtype.kind != "f":
            return a.f.call(f"llvm.{'s' if a.dtype.kind == 'i' else 'u'}{op}.*", a.dtype, a.lanes, a, b)
        if a.number is not None:
            a, b = b, a
        # One instruction on x86, which gives `a` where either is NaN.
        result = select(b < a if op == "min" else a < b, b, a)
        return result if b.number is not None and b.number == b.number else select(b.equal(b), result, b)

    def _emit_select(self, condition: Vector, a: Vector, b: Vector) -> Vector:
        return a.f.emit_value(f"select {condition}, {a}, {b}", a.dtype, a.lanes)

    def _emit_not(self, x: Vector) -> Vector:
        return x ^ x.f.constant(-1, x.dtype, x.lanes)

    def _emit_neg(self, x: Vector) -> Vector:
        return x.f.emit_value(f"fneg {x}", x.dtype, x.lanes) if x.dtype.kind == "f" else 0 - x

    def _emit_abs(self, x: Vector) -> Vector:
        if x.dtype.kind == "f":
            return x.f.call("llvm.fabs.*", x.dtype, x.lanes, x)
        return x.f.call("llvm.abs.*", x.dtype, x.lanes, x, "i1 false")

    def _emit_sqrt(self, x: Vector) -> Vector:
        return x.f.call("llvm.sqrt.*", x.dtype, x.lanes, x)

    def _emit_fma(self, a: Vector, b: Vector, c: Vector) -> Vector:
        return a.f.call("llvm.fmuladd.*", a.dtype, a.lanes, a, b, c)

    def _emit_leading_zeros(self, x: Vector) -> Vector:
        return x.f.call("llvm.ctlz.*", x.dtype, x.lanes, x, "i1 false")

    def _emit_high_product(self, a: Vector, b: Vector) -> Vector:
        return ((a.cast(INT64) * b.cast(INT64) + 2**30) >> 31).cast(INT32)

    def _emit_div(self, a: Vector, b: Vector) -> Vector:
        f, signed = a.f, a.dtype.kind == "i"
        if a.dtype.kind == "f":
            return f.emit_value(f"fdiv {a}, {b.name}", a.dtype, a.lanes)
        instruction = "sdiv" if signed else "udiv"
        if b.number is not None and b.number > 0:
            return f.emit_value(f"{instruction} {a}, {b.name}", a.dtype, a.lanes)
        if a.dtype.itemsize < 8:  # floats divide these exactly, and in vectors
            real = FLOAT64 if a.dtype.itemsize == 4 else FLOAT32
            quotient = (a.cast(real) / b.cast(real)).cast(a.dtype if real == FLOAT64 else INT32).cast(a.dtype)
        else:
            # The processor traps on these divisors, and `freeze` covers undefined lanes.
            b = f.emit_value(f"freeze {b}", b.dtype, b.lanes)
            traps = b.equal(0) | b.equal(-1) if signed else b.equal(0)
            quotient = f.emit_value(f"{instruction} {a}, {select(traps, 1, b).name}", a.dtype, a.lanes)
        return select(b.equal(0), 0, select(b.equal(-1), -a, quotient) if signed else quotient)

    def _emit_bitcast(self, x: Vector, dtype: DType) -> Vector:
        return x.view(dtype)

    def _emit_cast(self, x: Vector, dtype: DType) -> Vector:
        if x.dtype == FLOAT16:
            return self.from_half(x).cast(dtype)
        if dtype == FLOAT16:
            return self.to_half(emulation.narrow_to_odd(x) if x.dtype == FLOAT64 else x.cast(FLOAT32))
        if dtype == BOOL:
            return ~x.equal(0)
        if x.dtype.kind == "f" and dtype.kind != "f":
            return self._convert_saturating(x, dtype)
        return self.convert(x, dtype)

    def convert(self, x: Vector, dtype: DType) -> Vector:
        """A plain conversion: a float must be within the integer type's range."""
        grows = x.dtype == BOOL or dtype.itemsize > x.dtype.itemsize
        if x.dtype.kind == "f":
            instruction = ("fpext" if grows else "fptrunc") if dtype.kind == "f" else f"fpto{'su'[dtype.kind == 'u']}i"
        elif dtype.kind == "f":
            instruction = "sitofp" if x.dtype.kind == "i" else "uitofp"
        elif grows:
            instruction = "sext" if x.dtype.kind == "i" else "zext"
        elif dtype.itemsize == x.dtype.itemsize:
            return x.view(dtype)
        else:
            instruction = "trunc"
        return x.f.emit_value(f"{instruction} {x} to {format_vector_type(dtype, x.lanes)}", dtype, x.lanes)

    def _convert_saturating(self, x: Vector, dtype: DType) -> Vector:
        low, high = get_value_range(dtype)
        if dtype.itemsize < 4:
            return self._convert_bounded(x, low, high).cast(dtype)
        number = select(x.equal(x), x, 0)
        overflows = number >= float(high + 1)
        return select(overflows, high, self.convert(maximum(number, low), dtype))

    def _convert_bounded(self, x: Vector, low: float, high: float) -> Vector:
        return self.convert(_clamp_without_nan(x, low, high), INT32)

    def from_half(self, x: Vector) -> Vector:
        if not self.has_half_conversions:
            return emulation.from_half(x)
        half = x.type.replace("i16", "half")
        halves = x.f.emit_instruction(f"bitcast {x} to {half}")
        return x.f.emit_value(f"fpext {half} {halves} to {format_vector_type(FLOAT32, x.lanes)}", FLOAT32, x.lanes)

    def to_half(self, x: Vector) -> Vector:
        if not self.has_half_conversions:
            return emulation.to_half(x)
        half = x.type.replace("float", "half")
        halves = x.f.emit_instruction(f"fptrunc {x} to {half}")
        return x.f.emit_value(f"bitcast {half} {halves} to {format_vector_type(FLOAT16, x.lanes)}", FLOAT16, x.lanes)

    def _emit_lookup(self, index: Vector, table: Table | TableParameter) -> Vector:
        if isinstance(table, TableParameter):
            return self.lookup_bytes(index, index.f.table_addresses[table.index]).view(table.dtype)
        entries = table.entries
        if index.dtype != UINT8 or len(entries) != 256:
            index = clamp(index.cast(INT32), 0, len(entries) - 1)
        if table.dtype.itemsize >= 4 or table.dtype == FLOAT16:
            return self.lookup_words(index.cast(INT32), entries)
        words = entries.astype(INT32)  # processors gather nothing narrower
        return self.lookup_words(index.cast(INT32), words).cast(table.dtype)

    def lookup_words(self, index: Vector, entries: Array) -> Vector:
        return self.gather(index.f.add_data(entries.tobytes()), index, entries.dtype)

    def arrange_byte_table(self, entries: Array) -> Array:
        """Return 256 bytes in the form that `lookup_bytes` reads."""
        return entries

    def lookup_bytes(self, index: Vector, table: Pointer) -> Vector:
        return self.gather(table, index.cast(INT32), UINT8)

    def extract_field(self, packed: Vector, bits: int, index: int) -> Vector:
        """Return one of the signed `bits`-wide fields of each byte, as int8."""
        return packed.view(INT8) << (8 - bits * (index + 1)) >> (8 - bits)

    def gather(self, base: Pointer, index: Vector, dtype: DType) -> Vector:
        """`base[index]`, with the index counted in elements."""
        result = base.f.undefined(dtype, index.lanes)
        for lane in range(index.lanes):
            result = result.with_lane(lane, (base + index.lane(lane).cast(INT64) * dtype.itemsize).load(dtype))
        return result

    def load_first(self, pointer: Pointer, dtype: DType, lanes: int, count: int | Vector) -> Vector:
        assert isinstance(count, int)
        zeros = pointer.f.constant(0, dtype, lanes)
        if count == 1:
            return zeros.with_lane(0, pointer.load(dtype))
        loaded = pointer.load(dtype, count).part(0, lanes)
        return loaded.shuffle([i if i < count else lanes for i in range(lanes)], zeros)

    def store_first(self, pointer: Pointer, value: Vector, count: int | Vector) -> None:
        assert isinstance(count, int)
        pointer.store(value.part(0, count))

    def narrow_to_bytes(self, vectors: Sequence[Vector], saturation: Saturate, scalars: Sequence[Vector]) -> Vector:
        """Apply `saturation` without its own limits. `scalars` are the further operands that a subclass of it has."""
        return self.saturate_bytes(vectors, saturation.dtype)

    def apply_linear_pieces(self, x: Vector, macro: LinearPieces, scalars: Sequence[Vector]) -> Vector:
        """`x` is a whole register."""
        return self.emit_macro(macro, [x, *(scalar.shuffle([0] * x.lanes) for scalar in scalars)])

    def saturate_bytes(self, vectors: Sequence[Vector], dtype: DType) -> Vector:
        """Four full vectors of int32, clamped to an 8-bit type, as one full vector."""
        return clamp(concatenate_vectors(vectors), *get_value_range(dtype)).cast(dtype)

    def saturate_pair(self, low: Vector, high: Vector, dtype: DType) -> Vector:
        """Narrow two full vectors to one full vector of a type of half the width, with saturation."""
        return clamp(concatenate_vectors([low, high]), *get_value_range(dtype)).cast(dtype)

    def dot_row(self, totals: Sequence[Vector], x: Vector, weights: Sequence[Vector]) -> list[Vector]:
        """Apply `dot` for each of a few vectors of weights."""
        return [self.dot(total, x, factor) for total, factor in zip(totals, weights, strict=True)]

    def dot(self, total: Vector, x: Vector, weights: Vector) -> Vector:
        """Add to each int32 lane the products of its part of `x` and of `weights`.

        `x` has type `dot_input`, or int16: then the weights are int16 too.
        """
        products = x.cast(INT32) * weights.view(INT16).cast(INT32)
        return total + (products.shuffle(range(0, products.lanes, 2)) + products.shuffle(range(1, products.lanes, 2)))

    def set_round_down(self, f: FunctionBuilder, is_enabled: bool) -> None:
        """Called around code that uses `FloorFma`, which has no other float arithmetic."""


def _clamp_without_nan(x: Vector, low: float, high: float) -> Vector:
    return minimum(select(x > 0, x, 0), high) if low == 0 else clamp(select(x.equal(x), x, 0), low, high)


@cache
def _build_approximation(op: str, dtype: DType, arity: int) -> Expr:
    return transcendental.approximate(op, *(argument(n, dtype) for n in range(arity)))
