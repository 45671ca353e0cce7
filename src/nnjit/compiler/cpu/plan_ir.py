"""The structured form of a plan, before buffers have addresses and before it is encoded."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import NamedTuple

from nnjit.artifact.artifact import LoopInfo
from nnjit.compiler.cpu.memref import Buffer, MemRef
from nnjit.compiler.llvm.builder import FunctionBuilder
from nnjit.ir import Dim, DType
from nnjit.ir.symbolic import (
    Symbol,
    SymbolKind,
    SymbolScope,
    estimate_offset,
    get_lower_bound,
    get_min_nonzero,
    get_upper_bound,
    is_provably_at_least,
    is_static,
)


class Kernel:
    """The specification of a function. Subclasses are frozen dataclasses, whose fields the code is specialised on."""

    def emit(self, f: FunctionBuilder) -> None:
        """Emit the code, which first reads its arguments with `f.read_pointer()` and `f.read_integer()`."""
        raise NotImplementedError


class Node:
    def list_refs(self) -> Sequence[MemRef]:
        """Return the tensors that this node accesses, without those of its bodies."""
        return ()

    def list_bodies(self) -> Sequence[list[Node]]:
        return ()

    def list_defined_symbols(self) -> Sequence[Symbol]:
        return ()


class Overread(NamedTuple):
    """A kernel may read, and then ignore, this many bytes past the end of a temporary buffer."""

    buffer: Buffer
    nbytes: Dim


@dataclass(eq=False, slots=True)
class Call(Node):
    kernel: Kernel
    arguments: Sequence[MemRef | Dim]  # a MemRef is passed as its address
    overread: Overread | None = None

    def list_refs(self) -> Sequence[MemRef]:
        return [argument for argument in self.arguments if type(argument) is MemRef]


@dataclass(eq=False)
class Definition(Node):
    symbol: Symbol

    def list_defined_symbols(self) -> Sequence[Symbol]:
        return [self.symbol]


@dataclass(eq=False)
class Assign(Definition):
    value: Dim


@dataclass(eq=False)
class Load(Definition):
    source: MemRef  # a scalar, which is read as a signed integer

    def list_refs(self) -> Sequence[MemRef]:
        return [self.source]


@dataclass(eq=False)
class ReadClock(Definition):
    pass


@dataclass(eq=False)
class Split(Definition):
    """The start of a task's share of `range(size)`. Throughout a region, equal sizes are split alike."""

    size: Dim
    task_index: Dim
    task_count: Dim


@dataclass(eq=False)
class Reserve(Definition):
    """Grows a block of memory, whose contents are lost. The symbol is its address."""

    block: object
    nbytes: Dim


@dataclass(eq=False)
class Store(Node):
    destination: MemRef  # an int64 scalar
    value: Dim

    def list_refs(self) -> Sequence[MemRef]:
        return [self.destination]


@dataclass(eq=False)
class Accumulate(Node):
    """Adds to a counter, which only the caller reads."""

    counter: object
    amount: Dim


@dataclass(eq=False)
class KeepAlive(Node):
    """Counts as an access, for buffers whose contents pass from one iteration of the next loop to another."""

    refs: Sequence[MemRef]

    def list_refs(self) -> Sequence[MemRef]:
        return self.refs


@dataclass(eq=False)
class Fail(Node):
    message: Sequence[str | Dim]
    invalid_value: Dim  # its bits
    invalid_value_dtype: DType


@dataclass(eq=False)
class Phi:
    """A symbol that takes the first value from a loop's entry or a true branch, and else the second."""

    symbol: Symbol
    first: Dim
    second: Dim = 0


@dataclass(eq=False)
class If(Node):
    condition: Dim  # holds if it is not negative
    if_true: list[Node] = field(default_factory=list)
    if_false: list[Node] = field(default_factory=list)
    results: list[Phi] = field(default_factory=list)

    def list_bodies(self) -> Sequence[list[Node]]:
        return self.if_true, self.if_false

    def list_defined_symbols(self) -> Sequence[Symbol]:
        return [phi.symbol for phi in self.results]


@dataclass(eq=False)
class Loop(Node):
    carried: list[Phi]
    condition: Dim  # the body runs while it is not negative
    body: list[Node] = field(default_factory=list)
    info: LoopInfo | None = None  # of a while loop, which timeouts and signals can end

    def list_bodies(self) -> Sequence[list[Node]]:
        return (self.body,)

    def list_defined_symbols(self) -> Sequence[Symbol]:
        return [phi.symbol for phi in self.carried]


@dataclass(eq=False)
class ParallelRegion(Definition):
    """Runs the body for each value of the symbol below `task_count`, on several threads. Regions do not nest."""

    task_count: Dim
    body: list[Node] = field(default_factory=list)

    def list_bodies(self) -> Sequence[list[Node]]:
        return (self.body,)


def walk_nodes(nodes: Sequence[Node]) -> Iterator[Node]:
    for node in nodes:
        yield node
        for body in node.list_bodies():
            yield from walk_nodes(body)


class PlanBuilder:
    """Appends nodes to the current body. It omits control flow whose outcome is provable."""

    def __init__(self, scope: SymbolScope, request_kernel: Callable[[Kernel], None] = lambda kernel: None) -> None:
        self.scope, self._request_kernel = scope, request_kernel
        self.nodes: list[Node] = []

    def append(self, node: Node) -> None:
        self.nodes.append(node)

    def call(self, kernel: Kernel, arguments: Sequence[MemRef | Dim], overread: Overread | None = None) -> None:
        self._request_kernel(kernel)
        self.nodes.append(Call(kernel, arguments, overread))

    def create_symbol(self, estimate: int = 0, low: int | None = None, high: Dim | None = None) -> Symbol:
        return self.scope.create_symbol(SymbolKind.PLAN, estimate, low=low, high=high)

    def assign(self, value: Dim, low: int | None = None, high: Dim | None = None, estimate: int | None = None) -> Dim:
        """Return a symbol for `value`, so that later expressions stay short. The bounds hold wherever it is used."""
        if is_static(value):
            return value
        if low is not None and high is not None and is_provably_at_least(low, high):
            return low
        symbol = self.create_symbol(estimate or max(estimate_offset(value), low or 0), low, high)
        self.append(Assign(symbol, value))
        return symbol.dim

    def load(self, source: MemRef) -> Dim:
        self.append(Load(symbol := self.create_symbol(), source))
        return symbol.dim

    @contextmanager
    def enter(self, body: list[Node]) -> Iterator[None]:
        outer, self.nodes = self.nodes, body
        try:
            yield
        finally:
            self.nodes = outer

    def if_non_negative(self, condition: Dim) -> AbstractContextManager[None]:
        if is_provably_at_least(condition, 0):
            return nullcontext()
        self.append(node := If(condition))
        return self.enter(node.if_true)

    def emit_by_size(
        self, size: Dim, variants: Sequence[tuple[int, Callable[[], None]]], may_be_zero: bool = False
    ) -> None:
        """Emit the variants so that the first one runs whose minimum `size` reaches."""
        lowest = get_lower_bound(size) if may_be_zero else get_min_nonzero(size)
        (minimum, emit), *others = [variant for variant in variants if variant[0] <= get_upper_bound(size)]
        if minimum <= lowest or not others:
            return emit()
        self.append(node := If(size - minimum))
        with self.enter(node.if_true):
            emit()
        with self.enter(node.if_false):
            return self.emit_by_size(size, others, may_be_zero)

    @contextmanager
    def loop(self, stop: Dim, start: Dim = 0, step: Dim = 1) -> Iterator[Dim]:
        """`for index in range(start, stop, step)`, with a positive step."""
        if is_provably_at_least(start + step, stop) and is_provably_at_least(stop - 1, start):
            yield start
            return
        low = get_lower_bound(start)
        index = self.create_symbol(estimate_offset(start), low if isinstance(low, int) else None)
        self.append(node := Loop([Phi(index, start, index.dim + step)], stop - 1 - index.dim))
        with self.enter(node.body):
            yield index.dim
