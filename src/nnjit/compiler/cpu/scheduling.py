"""Replaces the steps of a plan by kernel calls, in loops over tiles and in parallel regions."""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

from nnjit.artifact.plan import MAX_SHARE_RATIO
from nnjit.compiler.cpu import tiling
from nnjit.compiler.cpu.kernels.indexing.memcpy import MoveUpKernel
from nnjit.compiler.cpu.lowering import Step
from nnjit.compiler.cpu.memref import Buffer, MemRef
from nnjit.compiler.cpu.partitioning import MIN_TASK_CYCLES, Partition, Region, partition_steps, select_thread_count
from nnjit.compiler.cpu.plan_ir import KeepAlive, Node, ParallelRegion, PlanBuilder, Split, walk_nodes
from nnjit.ir import UINT8, Dim
from nnjit.ir.symbolic import estimate_dim, get_lower_bound, is_static, max_dim, min_dim
from nnjit.support.memory import divide_rounding_up, round_up

type StepObserver = Callable[[PlanBuilder, Step, Sequence[MemRef], object], AbstractContextManager[None]]
"""Surrounds the calls for a slice of a step. It gets the slice's MemRefs, and the step's tiled group or None."""


@dataclasses.dataclass(frozen=True)
class _Task:
    index: Dim = 0
    count: Dim = 1
    shares: dict[Dim, tuple[Dim, Dim]] = dataclasses.field(default_factory=dict)  # of each size that was split


class Scheduler:
    def __init__(self, plan: PlanBuilder, thread_count: int, observer: StepObserver | None = None) -> None:
        self._plan, self._observer = plan, observer
        nodes = list(walk_nodes(plan.nodes))
        self.use_counts = Counter(ref.buffer for node in nodes for ref in node.list_refs())
        lowerings = [node.lowering for node in nodes if isinstance(node, Step)]
        if all(is_static(lowering.work_size) for lowering in lowerings):
            thread_count = select_thread_count(lowerings, thread_count)
        self.thread_count = thread_count
        self._group: object = None

    def schedule(self, body: list[Node]) -> None:
        """Rewrite `body` in place."""
        nodes, body[:] = list(body), []
        with self._plan.enter(body):
            for are_steps, run in itertools.groupby(nodes, lambda node: isinstance(node, Step)):
                if are_steps:
                    self._emit_batches([node for node in run if isinstance(node, Step)])
                    continue
                for node in run:
                    body.append(node)
                    for inner_body in node.list_bodies():
                        self.schedule(inner_body)

    def _emit_batches(self, steps: Sequence[Step]) -> None:
        ungrouped_start = position = 0
        while position < len(steps):
            if group := tiling.find_batch_group(steps[position:], self.use_counts):
                self._emit_images(steps[ungrouped_start:position])
                self._emit_batch_group(group)
                ungrouped_start = position = position + len(group.steps)
            else:
                position += 1
        self._emit_images(steps[ungrouped_start:])

    def _emit_batch_group(self, group: tiling.BatchGroup) -> None:
        plan, batch_size = self._plan, group.steps[0].result.shape[0]
        tile_size = group.tile_size
        if is_static(batch_size):  # a divisor keeps every size static
            tile_size = next(
                (size for size in range(tile_size, tile_size // 2, -1) if not batch_size % size), tile_size
            )
        buffers = {buffer: Buffer(pitch * min_dim(tile_size, batch_size)) for buffer, pitch in group.pitches.items()}
        self.use_counts.update({new: self.use_counts[old] for old, new in buffers.items()})
        plan.append(KeepAlive([ref for step in group.steps for ref in step.list_refs() if ref.buffer not in buffers]))
        with plan.loop(batch_size, step=tile_size) as start:
            is_exact = tile_size == 1 or (is_static(batch_size) and not batch_size % tile_size)
            count = (
                tile_size
                if is_exact
                else plan.assign(min_dim(tile_size, batch_size - start), 1, min_dim(tile_size, batch_size))
            )
            replacements = {old: (new, start * group.pitches[old]) for old, new in buffers.items()}
            tile_steps = []
            for step in group.steps:
                result, *operands = tiling.redirect_refs(step.slice_refs(0, start, count), replacements)
                tile_steps.append(dataclasses.replace(step, result=result, operands=operands))
            self._emit_images(tile_steps)

    def _emit_images(self, steps: Sequence[Step]) -> None:
        ungrouped_start = position = 0
        while position < len(steps):
            if group := tiling.find_row_group(steps[position:], self.use_counts, self.thread_count):
                self._emit_untiled(steps[ungrouped_start:position])
                with self._enter_region(group.steps) as task:
                    self._emit_row_group(group, task)
                ungrouped_start = position = position + len(group.steps)
            else:
                position += 1
        self._emit_untiled(steps[ungrouped_start:])

    def _emit_row_group(self, group: tiling.RowGroup, task: _Task) -> None:
        plan, axis, alignment = self._plan, group.axis, group.alignment
        row_count = group.steps[-1].result.shape[axis]
        task_start, task_stop = self._split_range(row_count, alignment, task)
        tile_rows = self._select_tile_rows(group, divide_rounding_up(row_count, task.count) + group.warm_up_rows)
        storage = {
            x: Buffer((line.scale * tile_rows + line.kept_rows) * line.pitch) for x, line in group.line_buffers.items()
        }
        tops = {buffer: MemRef(new, UINT8, (), ()) for buffer, new in storage.items()}
        bounds = []
        for step, (scale, low, high) in zip(group.steps, group.ranges, strict=True):
            stop = scale * round_up(task_stop, alignment) + high
            bounds.append(
                (
                    plan.assign(max_dim(scale * task_start + low, 0), 0),
                    plan.assign(min_dim(stop, step.result.shape[axis])),
                )
            )
        plan.append(KeepAlive(list(tops.values())))
        self._group = group
        with (
            plan.if_non_negative(task_stop - task_start - 1),
            plan.loop(task_stop, task_start - group.warm_up_rows, tile_rows) as row,
        ):
            replacements = {
                x: (storage[x], (line.scale * row + line.top) * line.pitch) for x, line in group.line_buffers.items()
            }
            for step, (scale, _, high), (first, last) in zip(group.steps, group.ranges, bounds, strict=True):
                start = plan.assign(plan.scope.intern_atom("max", scale * row + high, first), 0)
                count = plan.scope.intern_atom("min", scale * (row + tile_rows) + high, last) - start
                with plan.if_non_negative(count - 1):
                    is_one_row = step.result.shape[axis] == 1
                    count = (
                        1 if is_one_row else plan.assign(count, 1, scale * tile_rows, scale * estimate_dim(tile_rows))
                    )
                    self._emit_step(step, tiling.redirect_refs(step.slice_refs(axis, start, count), replacements))
            with plan.if_non_negative(task_stop - 1 - (row + tile_rows)):
                for buffer, (pitch, scale, _, kept_rows) in group.line_buffers.items():
                    if kept_rows != 0:
                        plan.call(MoveUpKernel(), [tops[buffer], scale * tile_rows * pitch, kept_rows * pitch])
        self._group = None

    def _select_tile_rows(self, group: tiling.RowGroup, total_rows: Dim) -> Dim:
        """Return the size of the fewest tiles of about equal size that fit the cache."""
        row_bytes = max_dim(sum(line.scale * line.pitch for line in group.line_buffers.values()), 1)
        max_rows = max_dim(group.tile_bytes // row_bytes, 1)
        tile_count = max_dim(divide_rounding_up(total_rows, max_rows), 1)
        tile_rows = round_up(max_dim(divide_rounding_up(total_rows, tile_count), 1), group.alignment)
        row_limit = min_dim(max_rows, group.steps[-1].result.shape[group.axis] + group.warm_up_rows + 1)
        return self._plan.assign(tile_rows, 1, row_limit + group.alignment - 1)

    def _emit_untiled(self, steps: Sequence[Step]) -> None:
        for item in partition_steps(steps, self.thread_count) if self.thread_count > 1 else steps:
            if isinstance(item, Region):
                with self._enter_region([step for step, _ in item.partitions]) as task:
                    for partition in item.partitions:
                        self._emit_partition(partition, task)
            else:
                self._emit_step(item, [item.result, *item.operands, *item.further_results])

    def _emit_partition(self, partition: Partition, task: _Task) -> None:
        (step, axis), plan, lowering = partition, self._plan, partition.step.lowering
        if task.count == 1:
            return self._emit_step(step, [step.result, *step.operands])
        if not isinstance(axis, int):
            emit_parts = lowering.emit_channel_partition if axis == "channels" else lowering.emit_pixel_partition
            start, stop = self._split_range(partition.count_parts(), 1, task)
            with plan.if_non_negative(stop - start - 1), self._skip_if_empty(step.result):
                return emit_parts(plan, step.result, step.operands, start, stop)
        size, alignment = step.result.shape[axis], lowering.get_slice_alignment(axis)
        start, stop = self._split_range(size, alignment, task)
        # The extremes are one slow thread among fast ones, and the reverse.
        smallest = int(max(0, get_lower_bound(size))) // (1 + (self.thread_count - 1) * MAX_SHARE_RATIO)
        min_count, max_count = max(1, smallest - 2 * (alignment - 1)), size
        if is_static(task.count):
            largest = divide_rounding_up(size * MAX_SHARE_RATIO, MAX_SHARE_RATIO + task.count - 1)
            max_count = min_dim(size, largest + 2 * (alignment - 1))
        with plan.if_non_negative(stop - start - 1):
            count = plan.assign(stop - start, min_count, max_count, max(1, estimate_dim(size) // self.thread_count))
            return self._emit_step(step, step.slice_refs(axis, start, count))

    def _split_range(self, size: Dim, alignment: int, task: _Task) -> tuple[Dim, Dim]:
        """Return the start and the stop of a task's share of `range(size)`."""
        if task.count == 1:
            return 0, size
        unit_count = divide_rounding_up(size, alignment)
        if unit_count not in task.shares:
            symbols = [
                self._plan.create_symbol(estimate_dim(unit_count) * n // self.thread_count, 0, unit_count)
                for n in range(2)
            ]
            for n, symbol in enumerate(symbols):
                self._plan.append(Split(symbol, unit_count, task.index + n, task.count))
            task.shares[unit_count] = symbols[0].dim, symbols[1].dim
        start, stop = (bound * alignment for bound in task.shares[unit_count])
        return start, stop if alignment == 1 else min_dim(stop, size)

    @contextmanager
    def _enter_region(self, steps: Sequence[Step]) -> Iterator[_Task]:
        plan = self._plan
        task_count: Dim = self.thread_count
        if task_count > 1:
            lowerings = [step.lowering for step in steps]
            work_size = max(lowerings, key=lambda lowering: lowering.cycles).work_size
            size_per_task = estimate_dim(work_size) * MIN_TASK_CYCLES / max(1, sum(x.cycles for x in lowerings))
            task_count = min_dim(max_dim(work_size * 16 // max(1, round(size_per_task * 16)), 1), task_count)
            task_count = plan.assign(task_count, 1, self.thread_count)
        if task_count == 1:
            yield _Task()
            return
        plan.append(region := ParallelRegion(plan.create_symbol(0, 0, task_count - 1), task_count))
        with plan.enter(region.body):
            yield _Task(region.symbol.dim, task_count)

    def _emit_step(self, step: Step, refs: Sequence[MemRef]) -> None:
        observation = self._observer(self._plan, step, refs, self._group) if self._observer else nullcontext()
        with nullcontext() if step.further_results else self._skip_if_empty(refs[0]), observation:
            step.lowering.emit(self._plan, refs[0], refs[1:])

    def _skip_if_empty(self, result: MemRef) -> AbstractContextManager[object]:
        conditions = ExitStack()
        for size in result.shape:
            if not is_static(size) or not size:
                conditions.enter_context(self._plan.if_non_negative(size - 1))
        return conditions
