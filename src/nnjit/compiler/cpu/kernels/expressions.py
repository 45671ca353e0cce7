"""What the kernels that evaluate a scalar expression share."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache

from nnjit.compiler.cpu.kernels.widths import round_up_to_power_of_two
from nnjit.compiler.cpu.lowering import LoweringContext
from nnjit.compiler.cpu.memref import MemRef
from nnjit.compiler.llvm.builder import FunctionBuilder, Pointer
from nnjit.compiler.llvm.isa.arm_macros import BoundedHighProduct, RoundingShift
from nnjit.compiler.llvm.vector_group import TableParameter, VectorGroup
from nnjit.ir import BOOL, FLOAT32, UINT8, Expr, Table
from nnjit.prims.elementwise import TRANSCENDENTAL_OPERATIONS
from nnjit.prims.lowered import FloorFma

_OPERATION_COSTS = {"argument": 0, "literal": 0, "cast": 0, "high_product": 7, "lookup": 4, "div": 4, "macro": 3}
_TRANSCENDENTAL_COSTS = dict.fromkeys(TRANSCENDENTAL_OPERATIONS, 20)
_SHORT_TRANSCENDENTALS = TRANSCENDENTAL_OPERATIONS - {"pow", "atan2"}
_MIN_POLYNOMIAL_DEGREE = 4


@lru_cache(maxsize=1024)
def count_operations(expr: Expr) -> int:
    """Return the approximate number of instructions for one vector."""
    return sum(map(_get_cost, expr.list_nodes()))


def _get_cost(node: Expr) -> int:
    if isinstance(node.attribute, BoundedHighProduct | RoundingShift):
        return 1
    return _TRANSCENDENTAL_COSTS.get(node.op) or _OPERATION_COSTS.get(node.op, 1)


@lru_cache(maxsize=1024)
def get_interleave_count(expr: Expr) -> int:
    """Return the number of vectors that `Isa.emit_interleaved` needs to fill packed registers and to hide latency."""
    if any(node.op in _SHORT_TRANSCENDENTALS and node.dtype == FLOAT32 for node in expr.list_nodes()):
        return 4
    if sum(node.op == "fma" for node in expr.list_nodes()) >= _MIN_POLYNOMIAL_DEGREE:  # one that a pass has expanded
        return 6 if any(node.op == "bitcast" for node in expr.list_nodes()) else 4  # an exponential has more latency
    sizes = [node.dtype.itemsize for node in expr.list_nodes() if node.op in ("macro", "lookup") and node.dtype != BOOL]
    return 4 // min([4, *sizes])


@contextmanager
def set_rounding_mode(f: FunctionBuilder, expr: Expr) -> Iterator[None]:
    """Emit all code that evaluates `expr` inside this."""
    rounds_down = any(isinstance(node.attribute, FloorFma) for node in expr.list_nodes())
    if rounds_down:
        f.isa.set_round_down(f, True)
    yield
    if rounds_down:
        f.isa.set_round_down(f, False)


def extract_tables(expr: Expr, context: LoweringContext) -> tuple[Expr, list[MemRef]]:
    """Return `expr` with its byte tables as parameters, and their arguments. `read_table_arguments` reads them."""
    parameterized, tables = _parameterize(expr)
    arranged = (context.isa.arrange_byte_table(table.entries.view(UINT8)) for table in tables)
    return parameterized, list(map(context.constants.add_array, arranged))


@lru_cache(maxsize=1024)
def _parameterize(expr: Expr) -> tuple[Expr, list[Table]]:
    tables: list[Table] = []

    def replace_table(node: Expr) -> Expr:
        is_byte_table = node.op == "lookup" and node.operands[0].dtype == UINT8 and len(node.attribute.data) == 256
        if not is_byte_table or node.dtype.itemsize > 1 or node.dtype == BOOL:
            return node
        tables.append(node.attribute)
        return Expr("lookup", node.operands, node.dtype, TableParameter(node.dtype, len(tables) - 1))

    return expr.transform(replace_table), tables


def is_byte_lookup(node: Expr) -> bool:
    """`node` is part of an expression that `extract_tables` has returned."""
    return isinstance(node.attribute, TableParameter)


def read_table_arguments(f: FunctionBuilder, expr: Expr) -> None:
    f.table_addresses = [f.read_pointer() for node in expr.list_nodes() if is_byte_lookup(node)]


def store_runs(results: VectorGroup, addresses: Sequence[Pointer], element_count: int) -> None:
    """Store an equal share of the vectors at each address, in order. Each run has `element_count` elements."""
    lanes, vectors_per_run = results.lanes, results.count // len(addresses)
    per_register, item_size = results.packing, results.vectors[0].dtype.itemsize
    for run_index, address in enumerate(addresses):
        position = 0
        while position < vectors_per_run:
            register, slot = divmod(run_index * vectors_per_run + position, per_register)
            count = min(per_register - slot, vectors_per_run - position)
            part = results.vectors[register].part(slot * lanes, lanes * round_up_to_power_of_two(count))
            (address + position * lanes * item_size).store(part, min(count * lanes, element_count - position * lanes))
            position += count
