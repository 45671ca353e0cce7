"""How a primitive becomes calls of kernels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from nnjit.artifact.weights import WeightStore
from nnjit.compiler.cpu.constants import ConstantPool
from nnjit.compiler.cpu.memref import MemRef
from nnjit.compiler.cpu.plan_ir import Node, PlanBuilder
from nnjit.compiler.llvm.isa import Isa
from nnjit.ir import Dim, Primitive, Value
from nnjit.ir.symbolic import estimate_dim


@dataclass(frozen=True)
class LoweringContext:
    isa: Isa
    constants: ConstantPool
    weights: WeightStore
    is_relaxed: bool
    weight_count: int  # of the whole graph, which predicts whether weights stay in the cache between runs


class OpLowering:
    """Computes one value of a graph. By default it takes contiguous tensors, and cannot be split."""

    split_axes: Sequence[int] = ()
    """Axes of the result along which any slice can be computed alone: by a thread, or as a tile of a fusion group."""

    channel_partition_count = 1
    """The number of parts into which `emit_channel_partition` can divide the weights."""

    def __init__(self, value: Value, context: LoweringContext) -> None:
        self.primitive: Any = value.primitive
        self.name = type(value.primitive).__name__.lower()  # for reports
        self.context = context
        self.operands: Sequence[Value] = value.operands  # those that `emit` needs in memory
        self.result_shape, self.result_size = value.shape, value.size
        self.work_size: Dim = value.size  # `cycles` is proportional to it
        self.cycles = max(estimate_dim(x.size) for x in (value, *value.operands)) / 4  # a rough estimate
        self.multiply_adds: Dim = 0
        self.weight_bytes = 0
        self.weight_cycles = 0.0  # the part of `cycles` that each slice or pixel partition repeats
        self.input_cycles = 0.0  # the part of `cycles` that each channel partition repeats

    def supports_input_layout(self, operand_index: int, operand: MemRef) -> bool:
        """Return whether the kernel accepts the strides of `operand`.

        If False, bufferization copies the operand to a contiguous temporary.
        """
        return operand.is_contiguous

    def supports_output_layout(self, result: MemRef) -> bool:
        return result.is_contiguous

    def get_slice_alignment(self, axis: int) -> int:
        """Return the number that the start of every slice along `axis` must be a multiple of."""
        return 1

    def slice_operands(self, operands: Sequence[MemRef], axis: int, start: Dim, count: Dim) -> list[MemRef]:
        """Return the parts of the operands that a slice of the result depends on."""
        return [operand.slice(axis, start, count) for operand in operands]

    def emit(self, plan: PlanBuilder, result: MemRef, operands: Sequence[MemRef]) -> None:
        """The result is not empty, and overlaps no operand. Scratch memory comes from `allocate_temporary`.

        For a primitive with several results, `result` is the first and may be empty. The others follow the operands.
        """
        raise NotImplementedError

    def emit_channel_partition(
        self, plan: PlanBuilder, result: MemRef, operands: Sequence[MemRef], start: Dim, stop: Dim
    ) -> None:
        """Compute the parts from `start` to `stop`, of `channel_partition_count` in all."""
        raise NotImplementedError

    def count_pixel_partitions(self, result: MemRef) -> int:
        """Return the number of parts into which `emit_pixel_partition` can divide the pixels, across their rows."""
        return 1

    def emit_pixel_partition(
        self, plan: PlanBuilder, result: MemRef, operands: Sequence[MemRef], start: Dim, stop: Dim
    ) -> None:
        raise NotImplementedError


@dataclass(eq=False, slots=True)
class Step(Node):
    """A lowering with its buffers. The scheduler replaces it by calls."""

    lowering: OpLowering
    result: MemRef
    operands: list[MemRef]
    origins: tuple[int, ...]
    name: str
    further_results: Sequence[MemRef] = ()
    is_overwrite: bool = False  # other steps write each byte of a buffer at most once, before it is read

    def list_refs(self) -> Sequence[MemRef]:
        refs = [self.result, *self.operands, *self.further_results]
        return refs + [index_map.indices for x in self.operands for index_map in x.index_maps or () if index_map]

    def slice_refs(self, axis: int, start: Dim, count: Dim) -> list[MemRef]:
        """Return the result and the operands of a slice of the step."""
        return [self.result.slice(axis, start, count), *self.lowering.slice_operands(self.operands, axis, start, count)]


type LoweringFactory = Callable[[Value, LoweringContext], OpLowering]
_FACTORIES: dict[type[Primitive], LoweringFactory] = {}


def register_lowering[Factory: LoweringFactory](primitive: type[Primitive]) -> Callable[[Factory], Factory]:
    """Register an OpLowering class, or a function that selects one. `kernels/__init__.py` must import its module."""

    def register(factory: Factory) -> Factory:
        _FACTORIES[primitive] = factory
        return factory

    return register


def create_lowering(value: Value, context: LoweringContext) -> OpLowering:
    return _FACTORIES[type(value.primitive)](value, context)
