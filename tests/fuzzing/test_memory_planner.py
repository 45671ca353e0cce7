"""The memory planner, on random plans with symbolic sizes, loops, branches and parallel regions."""

import itertools

from fuzzing.harness import fuzz
from fuzzing.sampler import make_strategy
from nnjit.compiler.cpu.memory_planning import MemoryPlanner
from nnjit.compiler.cpu.memref import Buffer, MemRef
from nnjit.compiler.cpu.plan_ir import Call, If, Kernel, Loop, Overread, ParallelRegion, PlanBuilder, walk_nodes
from nnjit.ir import UINT8
from nnjit.ir.symbolic import SymbolKind, SymbolScope
from nnjit.support.memory import ALIGNMENT
from support.symbolic import evaluate_dim

TASK_COUNT = 2


class Plan:
    def __init__(self):
        self.builder = PlanBuilder(SymbolScope())
        self.sizes = [self.builder.scope.create_symbol(SymbolKind.INPUT, estimate) for estimate in (10, 300)]
        self.shared_buffers = []

    def add_call(self, *buffers, overread=None):
        self.builder.call(Kernel(), [MemRef(buffer, UINT8, (), ()) for buffer in buffers], overread)

    def place_buffers(self):
        (arena,) = MemoryPlanner(self.builder.scope, self.shared_buffers, False).plan(self.builder.nodes, [])
        return arena


def draw_plan(sampler):
    plan = Plan()
    a, b = (symbol.dim for symbol in plan.sizes)

    def add_nodes(visible, depth, is_parallel):
        """A buffer is visible to the later nodes of the body that creates it."""
        visible = list(visible)
        for _ in range(sampler.draw_integer(1, 6)):
            kind = sampler.draw_integer(0, 7 if depth < 2 else 0)
            if kind < 5 or (kind == 7 and is_parallel):
                result = Buffer(sampler.draw_choice([1, 64, 1000, a, b, a * b, 7 * a + 100, b // 3]))
                operands = [sampler.draw_choice(visible) for _ in range(sampler.draw_integer(0, 2) if visible else 0)]
                plan.add_call(result, *operands, overread=Overread(result, a + 70) if sampler.draw_flag(0.2) else None)
                visible.append(result)
                plan.shared_buffers += [result] * (not is_parallel)
                continue
            symbol = plan.builder.create_symbol(0, 0, TASK_COUNT - 1)
            plan.builder.append(node := [If(a - 3), Loop([], 0), ParallelRegion(symbol, TASK_COUNT)][kind - 5])
            for body in node.list_bodies():
                with plan.builder.enter(body):
                    add_nodes(visible, depth + 1, is_parallel or kind == 7)

    plan.add_call(first := Buffer(a))
    plan.shared_buffers.append(first)
    add_nodes([first], 0, False)
    return plan


def list_buffers(nodes, argument_slice=slice(None)):
    return {ref.buffer for node in walk_nodes(nodes) for ref in node.list_refs()[argument_slice]}


def iterate_conflicts(nodes, needed_later):
    """Yield the pairs of buffers that hold data at the same time, within one thread."""
    for position, node in enumerate(nodes):
        later = nodes[position + 1 :]
        written = list_buffers([node], slice(1))
        live = needed_later | (list_buffers(later) - list_buffers(later, slice(1)))
        if isinstance(node, Loop | ParallelRegion):  # another iteration, or another task, reads these again
            live |= list_buffers([node]) - written
        if isinstance(node, Call):
            yield from itertools.product(written, (live | list_buffers([node])) - written)
        for body in node.list_bodies():
            yield from iterate_conflicts(body, live)


@fuzz(40, False, plan=make_strategy(draw_plan))
def test_live_buffers_never_overlap(plan):
    arena, nodes = plan.place_buffers(), plan.builder.nodes
    regions = [node for node in walk_nodes(nodes) if isinstance(node, ParallelRegion)]
    overreads = dict(node.overread for node in walk_nodes(nodes) if isinstance(node, Call) and node.overread)
    for sizes in itertools.product([0, 11, 5000], repeat=2):
        spans = {}
        for buffer, task in itertools.product(list_buffers(nodes), range(TASK_COUNT)):
            values = {
                arena.address: 0,
                **dict(zip(plan.sizes, sizes, strict=True)),
                **{x.symbol: task for x in regions},
            }
            start, nbytes = (evaluate_dim(dim, values) for dim in (buffer.address, buffer.nbytes))
            assert start >= 0 and start % ALIGNMENT == 0
            assert start + nbytes + evaluate_dim(overreads.get(buffer, 0), values) <= evaluate_dim(arena.nbytes, values)
            spans[buffer, task] = start, start + nbytes
        pairs = [((a, task), (b, task)) for a, b in iterate_conflicts(nodes, set()) for task in range(TASK_COUNT)]
        for region in regions:
            private = list_buffers([region], slice(1))
            pairs += [((a, 0), (b, 1)) for a in private for b in private]
        for a, b in pairs:
            assert max(spans[a][0], spans[b][0]) >= min(spans[a][1], spans[b][1]), sizes


def test_a_chain_needs_the_memory_of_two_buffers():
    plan = Plan()
    size = plan.sizes[0]
    buffers = [Buffer(ALIGNMENT * size.dim) for _ in range(50)]
    for operand, result in itertools.pairwise(buffers):
        plan.add_call(result, operand)
    nbytes = plan.place_buffers().nbytes
    assert [evaluate_dim(nbytes, {size: count}) for count in (0, 3, 1000)] == [0, 6 * ALIGNMENT, 2000 * ALIGNMENT]
