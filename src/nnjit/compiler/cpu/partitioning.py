"""Divides steps among threads, and groups them into parallel regions, between which the threads synchronise."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from nnjit.compiler.cpu.lowering import OpLowering, Step
from nnjit.compiler.cpu.memref import Buffer, BufferKind
from nnjit.ir import Dim
from nnjit.ir.symbolic import estimate_dim, estimate_offset, get_lower_bound, is_provably_at_least, is_static
from nnjit.support.memory import divide_rounding_up

MIN_TASK_CYCLES = 3000  # the minimum work that amortises dispatch to another thread
_MIN_FOLLOWING_TASK_CYCLES = 1000  # the same if threads hold its input, which one thread would have to fetch from all
_MAX_BYTES_PER_THREAD = 640 << 10  # every buffer of a region is live throughout it
_TOLERATED_IMBALANCE = 1.15
_MIN_LONG_PART_CYCLES = 100_000
_MIN_CYCLES_PER_THREAD = 60_000  # of a whole run, to amortise waking one more thread
_BARRIER_CYCLES_PER_TASK = 1000
_SHARED_BYTES_PER_CYCLE = 16  # that a core reads from a cache beyond its own, while it computes
_MEMORY_BYTES_PER_CYCLE = 4  # that a core reads from main memory


class Partition(NamedTuple):
    """An integer `axis` slices the result. For the others, the lowering defines the parts."""

    step: Step
    axis: int | Literal["channels", "pixels"]

    def count_parts(self) -> Dim:
        lowering, result = self.step.lowering, self.step.result
        if isinstance(self.axis, int):
            return divide_rounding_up(result.shape[self.axis], lowering.get_slice_alignment(self.axis))
        return lowering.channel_partition_count if self.axis == "channels" else lowering.count_pixel_partitions(result)


class _Write(NamedTuple):
    """Slice i of a partitioned step writes within `low + i * stride` to `high + i * stride`."""

    slices: tuple[Dim, int]  # their count and their alignment
    stride: Dim
    low: Dim
    high: Dim


@dataclass
class Region:
    """Steps in which no task reads what another task writes."""

    partitions: list[Partition] = field(default_factory=list)
    _writes: dict[Buffer, list[_Write | None]] = field(default_factory=dict)  # None if irregular
    _read_buffers: set[Buffer] = field(default_factory=set)

    def add(self, partition: Partition) -> None:
        step, axis = partition
        write = None
        if isinstance(axis, int):
            (low, high), stride = step.result.slice(axis, 0, 1).get_extent(), step.result.strides[axis]
            if is_provably_at_least(stride, high - low):
                write = _Write((step.result.shape[axis], step.lowering.get_slice_alignment(axis)), stride, low, high)
        self.partitions.append(partition)
        self._writes.setdefault(step.result.buffer, []).append(write)
        self._read_buffers.update(ref.buffer for ref in step.list_refs()[1:])

    def accepts(self, partition: Partition, thread_count: int) -> bool:
        step, axis = partition
        if step.result.buffer in self._read_buffers or step.is_overwrite or self.partitions[-1].step.is_overwrite:
            return False
        buffers = {*self._writes, *self._read_buffers, *(ref.buffer for ref in step.list_refs())}
        live_bytes = sum(estimate_dim(x.nbytes) for x in buffers if x.kind is BufferKind.TEMPORARY)
        if step.name != "fill" and live_bytes > thread_count * _MAX_BYTES_PER_THREAD:
            return False
        dependencies = [ref for ref in step.list_refs()[1:] if ref.buffer in self._writes]
        if not isinstance(axis, int) or any(ref not in step.operands for ref in dependencies):
            return not dependencies
        slices = step.result.shape[axis], step.lowering.get_slice_alignment(axis)
        for ref, next_ref in zip(step.slice_refs(axis, 0, 1)[1:], step.slice_refs(axis, 1, 1)[1:], strict=True):
            low, high = ref.get_extent()
            for write in self._writes.get(ref.buffer, ()):
                if write is None or (write.slices, write.stride) != (slices, next_ref.offset - ref.offset):
                    return False
                if not is_provably_at_least(low, write.high - write.stride) or not is_provably_at_least(
                    write.low + write.stride, high
                ):
                    return False
        return True


def select_thread_count(lowerings: Sequence[OpLowering], max_count: int) -> int:
    """Halve the threads for as long as the shorter barriers save more time than the longer tasks cost."""

    def estimate_step_cycles(lowering: OpLowering, thread_count: int) -> float:
        task_count = min(max(lowering.cycles // MIN_TASK_CYCLES, 1), thread_count)
        cycles = max(lowering.cycles, lowering.weight_bytes / _MEMORY_BYTES_PER_CYCLE)
        return cycles / task_count + task_count * _BARRIER_CYCLES_PER_TASK

    max_count = min(max_count, 1 + int(sum(x.cycles for x in lowerings) // _MIN_CYCLES_PER_THREAD))
    candidates = [max_count >> shift for shift in range(max_count.bit_length())]
    return min(candidates, key=lambda count: sum(estimate_step_cycles(x, count) for x in lowerings))


def partition_steps(steps: Sequence[Step], thread_count: int) -> Iterator[Step | Region]:
    """Yield the regions, and the steps that one thread runs alone."""
    region: Region | None = None
    for step in steps:
        partition = _select_partition(step, thread_count)
        if partition and region and region.accepts(partition, thread_count):
            region.add(partition)
            continue
        min_cycles = 2 * (_MIN_FOLLOWING_TASK_CYCLES if region else MIN_TASK_CYCLES)
        if region:
            yield region
        region = None
        if partition and (step.lowering.cycles >= min_cycles or _may_grow(step)):
            (region := Region()).add(partition)
        else:
            yield step
    if region:
        yield region


def _may_grow(step: Step) -> bool:
    """The task count of a step with dynamic sizes is decided at run time."""
    return not is_static(step.lowering.work_size) and step.name != "fill"


def _select_partition(step: Step, thread_count: int) -> Partition | None:
    if step.further_results:
        return None
    # The outermost axis that divides about evenly keeps each thread on the memory that it wrote last.
    shape, strides = step.result.shape, step.result.strides
    slicings = [Partition(step, n) for n in step.lowering.split_axes if estimate_offset(strides[n]) and shape[n] != 1]
    slicings.sort(key=lambda x: max(_estimate_imbalance(x, thread_count), _TOLERATED_IMBALANCE))
    others = [x for x in (Partition(step, "pixels"), Partition(step, "channels")) if estimate_dim(x.count_parts()) > 1]
    return min(slicings[:1] + others, key=lambda x: _estimate_cycles(x, thread_count), default=None)


def _estimate_imbalance(partition: Partition, thread_count: int) -> float:
    """Return the largest share, relative to the mean."""
    (step, axis), part_count = partition, estimate_dim(partition.count_parts())
    may_lack_parts = axis == 0 and get_lower_bound(step.result.shape[0]) < thread_count and step.name != "fill"
    imbalance = divide_rounding_up(part_count, thread_count) * thread_count / part_count
    if step.lowering.cycles > _MIN_LONG_PART_CYCLES * part_count:  # few parts cannot match unequal core speeds
        imbalance = max(imbalance, 1 + thread_count / part_count / 2)
    return imbalance + 0.5 * may_lack_parts


def _estimate_cycles(partition: Partition, thread_count: int) -> float:
    """Each thread reads all that is not divided. A slice alone can share a region with the step that it follows."""
    (step, axis), lowering = partition, partition.step.lowering
    cycles = lowering.cycles / thread_count * _estimate_imbalance(partition, thread_count)
    repeated_cycles = lowering.weight_cycles + lowering.weight_bytes / _SHARED_BYTES_PER_CYCLE
    if axis == "channels":  # the input comes from other cores, and the result goes to them
        moved_bytes = 2 * (step.operands[0].estimated_bytes + step.result.estimated_bytes)
        repeated_cycles = lowering.input_cycles + moved_bytes / _SHARED_BYTES_PER_CYCLE
    barrier_cycles = 0 if isinstance(axis, int) else 2 * _BARRIER_CYCLES_PER_TASK
    return cycles + repeated_cycles * (1 - 1 / thread_count) + barrier_cycles
