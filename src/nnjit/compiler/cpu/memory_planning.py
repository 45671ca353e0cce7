"""Assigns each temporary buffer an offset in an arena. Buffers whose lifetimes do not overlap share memory.

The order of the buffers in memory is chosen for the estimated sizes. With symbolic sizes, each offset is an expression
that keeps this order valid for every size. Buffers whose sizes depend on data get an arena for each such symbol, which
is reserved when that symbol is defined.
"""

import bisect
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from nnjit.compiler.cpu.memref import Buffer, MemRef
from nnjit.compiler.cpu.plan_ir import Call, Fail, If, Loop, Node, ParallelRegion, Reserve
from nnjit.ir import Dim
from nnjit.ir.symbolic import Symbol, SymbolicDim, SymbolKind, SymbolScope, estimate_dim, get_hint, get_upper_bound
from nnjit.ir.symbolic.atoms import DerivedAtom
from nnjit.support import limits
from nnjit.support.memory import round_up


@dataclass(eq=False)
class Arena:
    address: Symbol
    nbytes: Dim
    defining_symbol: Symbol | None  # None if the size is known in the prologue


@dataclass
class Lifetime:
    """An inclusive range of times."""

    first: int
    last: int


@dataclass
class Timeline:
    """The buffers of the whole plan, or those of one parallel region."""

    lifetimes: dict[Buffer, Lifetime] = field(default_factory=dict)
    loops: list[Lifetime] = field(default_factory=list)  # inner loops first
    uses: list[list[Buffer]] = field(default_factory=list)  # at each time

    def record_uses(self, buffers: Iterable[Buffer]) -> None:
        time = len(self.uses)
        self.uses.append(list(buffers))
        for buffer in self.uses[-1]:
            self.lifetimes.setdefault(buffer, Lifetime(time, time)).last = time

    def extend_over_loops(self) -> None:
        """A buffer that is used both inside and outside a loop is live throughout the loop."""
        for loop in self.loops:
            for buffer in {buffer for buffers in self.uses[loop.first : loop.last + 1] for buffer in buffers}:
                lifetime = self.lifetimes[buffer]
                if lifetime.first < loop.first or lifetime.last > loop.last:
                    lifetime.first, lifetime.last = min(lifetime.first, loop.first), max(lifetime.last, loop.last)


class Placement(NamedTuple):
    offsets: dict[Buffer, Dim]
    nbytes: Dim


class MemoryPlanner:
    def __init__(self, scope: SymbolScope, shared_buffers: Iterable[Buffer], isolates_buffers: bool) -> None:
        """`shared_buffers` are those between steps. Any other buffer of a parallel region is private to each task."""
        self._scope, self._shared_buffers, self._isolates_buffers = scope, set(shared_buffers), isolates_buffers
        self.timeline = Timeline()
        self.last_failure_time = -1  # after it, the run cannot fail
        self._definition_order: dict[Symbol, int] = {}
        self._overreads: dict[Buffer, Dim] = {}
        self._private_offsets: dict[Buffer, tuple[Buffer, Dim]] = {}

    def plan(self, nodes: Sequence[Node], results: Sequence[MemRef]) -> list[Arena]:
        """Set the address of every temporary buffer. `results` stay valid after the run."""
        self._visit(nodes, self.timeline)
        self.timeline.record_uses(ref.buffer for ref in results)
        self.timeline.extend_over_loops()
        groups: dict[tuple[Symbol | None, Buffer | None], dict[Buffer, Lifetime]] = {}
        for buffer, lifetime in self.timeline.lifetimes.items():
            if buffer.is_temporary:
                buffer.nbytes = maximize_dim(self._scope, buffer.nbytes)
                symbols = self._scope.find_symbols(buffer.nbytes) | self._scope.find_symbols(
                    self._overreads.get(buffer, 0)
                )
                data_symbols = [symbol for symbol in symbols if symbol.kind is SymbolKind.DATA]
                defining_symbol = max(data_symbols, key=self._definition_order.__getitem__, default=None)
                groups.setdefault((defining_symbol, buffer if self._isolates_buffers else None), {})[buffer] = lifetime
        arenas = []
        for (defining_symbol, _), lifetimes in groups.items():
            offsets, nbytes = self._place(lifetimes)
            require_within_limit(self._scope, limits.ARENA_BYTES, nbytes, "the working memory of a run")
            arenas.append(Arena(self._scope.create_symbol(SymbolKind.PLAN, 0), nbytes, defining_symbol))
            for buffer, offset in offsets.items():
                buffer.address = arenas[-1].address.dim + offset
        for buffer, (container, offset) in self._private_offsets.items():
            assert container.address is not None
            buffer.address = container.address + offset
        return arenas

    def _visit(self, nodes: Sequence[Node], timeline: Timeline) -> None:
        for node in nodes:
            if not isinstance(node, If):
                self._define_symbols(node)
            timeline.record_uses(ref.buffer for ref in node.list_refs())
            if isinstance(node, Call) and node.overread:
                buffer, nbytes = node.overread
                self._overreads[buffer] = self._get_maximum(
                    self._overreads.get(buffer, 0), maximize_dim(self._scope, nbytes)
                )
            if isinstance(node, ParallelRegion):
                self._visit_region(node)
                continue
            start_time = len(timeline.uses)
            for body in node.list_bodies():
                self._visit(body, timeline)
            if isinstance(node, Loop):
                timeline.loops.append(Lifetime(start_time, len(timeline.uses) - 1))
            elif isinstance(node, If):
                self._define_symbols(node)
            has_guards = any(symbol.kind is SymbolKind.DATA for symbol in node.list_defined_symbols())
            if has_guards or isinstance(node, Fail | Reserve) or (isinstance(node, Loop) and node.info):
                self.last_failure_time = len(self.timeline.uses)

    def _define_symbols(self, node: Node) -> None:
        for symbol in node.list_defined_symbols():
            self._definition_order[symbol] = len(self._definition_order)

    def _visit_region(self, region: ParallelRegion) -> None:
        """Tasks are at different steps at any time, so the shared buffers are all live throughout the region."""
        self._visit(region.body, timeline := Timeline())
        timeline.extend_over_loops()
        private = {
            x: span for x, span in timeline.lifetimes.items() if x.is_temporary and x not in self._shared_buffers
        }
        containers = []
        for buffer in private:
            buffer.nbytes = maximize_dim(self._scope, buffer.nbytes)
        for lifetimes in [{x: span} for x, span in private.items()] if self._isolates_buffers else [private]:
            offsets, nbytes = self._place(lifetimes)
            task_bytes = nbytes if self._isolates_buffers else round_up(nbytes)
            containers.append(Buffer(task_bytes * int(get_upper_bound(region.task_count))))
            self._private_offsets |= {
                x: (containers[-1], offset + region.symbol.dim * task_bytes) for x, offset in offsets.items()
            }
        self.timeline.record_uses([*containers, *(buffer for buffer in timeline.lifetimes if buffer not in private)])

    def _place(self, lifetimes: dict[Buffer, Lifetime]) -> Placement:
        """Give each buffer the lowest gap that fits, since low offsets are the likeliest to be in cache."""
        live: list[tuple[int, int, Buffer]] = []  # in order of estimated offset
        estimated_offsets: dict[Buffer, int] = {}
        lower_neighbors: dict[Buffer, list[Buffer]] = {buffer: [] for buffer in lifetimes}
        for buffer, lifetime in sorted(lifetimes.items(), key=lambda item: item[1].first):
            live = [entry for entry in live if lifetimes[entry[2]].last >= lifetime.first]
            nbytes = round_up(max(1, estimate_dim(buffer.nbytes)))
            offset = estimated_offsets[buffer] = _find_lowest_gap(live, nbytes)
            index = bisect.bisect(live, offset, key=lambda entry: entry[0])
            live.insert(index, (offset, offset + nbytes, buffer))
            lower_neighbors[buffer] += [entry[2] for entry in live[max(0, index - 1) : index]]
            for entry in live[index + 1 : index + 2]:
                lower_neighbors[entry[2]].append(buffer)
        offsets: dict[Buffer, Dim] = {}
        total: Dim = 0
        for buffer in sorted(lifetimes, key=estimated_offsets.__getitem__):
            offset = 0
            for other in lower_neighbors[buffer]:
                offset = self._get_maximum(offset, offsets[other] + round_up(other.nbytes))
            offsets[buffer] = offset
            total = self._get_maximum(total, offset + buffer.nbytes + self._overreads.get(buffer, 0))
        return Placement(offsets, total)

    def _get_maximum(self, a: Dim, b: Dim) -> Dim:
        """Offsets nest too deeply for proofs, so only a trivially provable order is used."""
        difference = a - b
        if not isinstance(difference, SymbolicDim):
            return a if difference >= 0 else b
        if type(a) is int and a == 0:
            return b
        return self._scope.intern_atom("max", a, b)


def _find_lowest_gap(live: Sequence[tuple[int, int, Buffer]], nbytes: int) -> int:
    position = 0
    for start, stop, _ in live:
        if start - position >= nbytes:
            break
        position = stop
    return position


def maximize_dim(scope: SymbolScope, dim: Dim, sign: int = 1) -> Dim:
    """Return an upper bound of a size that has no plan symbols, or a lower bound if `sign` is -1.

    Atoms that are multiplied with each other must not be negative.
    """
    if not isinstance(dim, SymbolicDim) or all(x.kind is not SymbolKind.PLAN for x in scope.find_symbols(dim)):
        return dim
    result = dim.constant
    for monomial, coefficient in dim.terms:
        product, direction = coefficient, sign if coefficient > 0 else -sign
        for atom in (scope.atoms[index] for index in monomial):
            if isinstance(atom, DerivedAtom):
                is_quotient = atom.operation == "floordiv"
                a = maximize_dim(scope, atom.operands[0], direction)
                b = maximize_dim(scope, atom.operands[1], -direction if is_quotient else direction)
                product *= a // b if is_quotient else scope.select_extreme(atom.operation, a, b)
            else:
                bound = atom.dim if atom.kind is not SymbolKind.PLAN else atom.high if direction > 0 else atom.low
                assert bound is not None, f"the size {dim} is unbounded"
                product *= maximize_dim(scope, bound, direction)
        result += product
    return result


def require_within_limit(scope: SymbolScope, limit: limits.Limit, amount: Dim, subject: str) -> None:
    """Check `amount` for the sizes that are being compiled for, and guard on it for all others."""
    limit.check(get_hint(amount), subject)
    if isinstance(slack := limit.value - amount, SymbolicDim):
        scope.guards.append(slack)
