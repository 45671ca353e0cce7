"""Shape inference by tracing, for intermediate tensors and for models that have no compiled plan."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from nnjit.ir import Graph, Shape, TensorType, Value, constant, placeholder
from nnjit.ir.program import HostFallbackRequired, Operator, Program, TensorInfo
from nnjit.ir.symbolic import DataDependentSizeError, are_static
from nnjit.ir.value import ConcretizationError, check_tensor_limits
from nnjit.support.lru import LruCache

_MAX_CACHED_RESULTS = 64


class ShapeTracer:
    """Traces operators without compiling them. Data-dependent shapes and host operators' outputs stay unknown."""

    def __init__(self, tensors: Sequence[TensorInfo], state: Mapping[Hashable, Any]) -> None:
        from nnjit.compiler.tracing import Trace, TraceContext  # a start from the cache needs no tracing

        self.values: dict[int, Value] = {}
        self._tensors, self._trace = tensors, Trace(TraceContext(state))
        self._inputs: list[Value] = []

    def add_input(self, tensor: int, shape: Shape) -> None:
        input_type = TensorType(self._tensors[tensor].dtype, shape)
        check_tensor_limits(input_type)
        self.values[tensor] = (
            placeholder(input_type) if input_type.size else constant(np.empty(shape, input_type.dtype))
        )
        self._inputs.append(self.values[tensor])

    def is_known(self, tensor: int) -> bool:
        if tensor not in self.values and (value := self._tensors[tensor].value) is not None:
            self.values[tensor] = value
        return tensor in self.values

    def add_operator(self, operator: Operator) -> bool:
        """Trace `operator`, and return whether that was possible."""
        if operator.lower is None or not all(tensor is None or self.is_known(tensor) for tensor in operator.inputs):
            return False
        try:
            results = self._trace.lower(operator, [None if t is None else self.values[t] for t in operator.inputs])
        except HostFallbackRequired, ConcretizationError, DataDependentSizeError:
            return False
        self.values.update((t, x) for t, x in zip(operator.outputs, results, strict=True) if are_static(x.shape))
        return True

    def get_shapes(self) -> dict[int, Shape]:
        return {tensor: value.shape for tensor, value in self.values.items()}

    @property
    def preserves_state_shapes(self) -> bool:
        """Whether a run leaves each state variable with the type and shape that it read."""
        writes, reads = self._trace.written_state, self._trace.context.state_inputs
        return all(are_static(x.shape) and x.type == reads.get(key, x).type for key, x in writes.items())

    def build_graph(self, outputs: Sequence[int]) -> Graph:
        """Return the graph of primitives that computes the known tensors among `outputs`."""
        inputs = (*self._inputs, *self._trace.context.state_inputs.values())
        return Graph(
            inputs,
            tuple(self.values[tensor] for tensor in outputs if self.is_known(tensor)),
            tuple(self._trace.effects),
        )


def trace_shapes(program: Program, input_shapes: Sequence[Shape], state: Mapping[Hashable, Any]) -> ShapeTracer:
    tracer = ShapeTracer(program.tensors, state)
    for tensor, shape in zip(program.inputs, input_shapes, strict=True):
        tracer.add_input(tensor, shape)
    # After a stateful operator fails to trace, the state that later operators read is unknown.
    is_state_known = True
    for operator in program.operators:
        if operator.has_state:
            is_state_known = is_state_known and tracer.add_operator(operator)
        else:
            tracer.add_operator(operator)
    return tracer


class InferredShapes(NamedTuple):
    by_tensor: Mapping[int, Shape]
    are_stable: bool  # False if a run changes the shape of the state, so that the next run's shapes may differ


class ShapeInference:
    """Caches recent results, because tracing a model takes as long as many runs."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._results: LruCache[Hashable, InferredShapes] = LruCache(_MAX_CACHED_RESULTS)

    def infer(self, input_shapes: Sequence[Shape], state: Mapping[Hashable, Any]) -> InferredShapes:
        state_types = frozenset((key, x.dtype, x.shape) for key, x in state.items() if isinstance(x, np.ndarray))
        if (result := self._results.get(key := (tuple(input_shapes), state_types))) is None:
            tracer = trace_shapes(self._program, input_shapes, state)
            self._results.put(key, result := InferredShapes(tracer.get_shapes(), tracer.preserves_state_shapes))
        return result
