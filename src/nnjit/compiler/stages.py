"""Traces as many consecutive operators as can be one graph.

Most programs are one stage. A stage ends before a host operator, and before an operator that needs the exact contents
of a tensor that the stage computes.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, cast

import numpy as np

from nnjit.artifact.stage import ShapePattern, StageInterface, StateInput, TensorTable
from nnjit.compiler.tracing import Trace, TraceContext, is_data_symbol
from nnjit.ir import Array, Dim, Graph, Input, Shape, TensorType, Value, constant, placeholder
from nnjit.ir.evaluation import check_constant_size, check_folding
from nnjit.ir.graph import set_origins
from nnjit.ir.order import topological_sort
from nnjit.ir.program import HostFallbackRequired, Operator, Program
from nnjit.ir.symbolic import (
    DataDependentSizeError,
    SymbolKind,
    SymbolScope,
    are_static,
    find_symbols,
    is_provably_equal,
    is_static,
    max_dim,
)
from nnjit.ir.value import ConcretizationError, create_empty_value
from nnjit.prims.views import are_same_shape
from nnjit.support.errors import Error, InvalidModelError, InvalidSizeError

_TYPICAL_IMAGE_SIDE, _TYPICAL_SEQUENCE_LENGTH = 256, 128
_MAX_REVERSED_PREDICTIONS = 8

type TensorAxis = tuple[Hashable, int]
"""The index of a tensor or the key of a state variable, and an axis."""


@dataclass(frozen=True)
class StageRequest:
    program: Program
    start: int
    tensors: TensorTable
    patterns: Mapping[int, ShapePattern]  # of each array in `tensors`
    state: Mapping[Hashable, Any]
    predicts_sizes: bool
    has_contents: bool = True  # if false, only the arrays' types are meaningful
    excluded_sizes: Sequence[tuple[int, Mapping[int, int]]] = ()
    """Tensors, each with sizes by axis that belong to another pattern. A guard rejects them, for the native entry."""
    has_static_state: bool = False  # the sizes of variables never become symbols

    def specialize(self) -> StageRequest:
        """Return the request for a stage without symbols."""
        shapes = {tensor: x.shape for tensor, x in self.tensors.items() if isinstance(x, np.ndarray)}
        return replace(self, patterns=shapes, predicts_sizes=False)


class TracedStage(NamedTuple):
    interface: StageInterface
    graph: Graph
    scope: SymbolScope
    updated_inputs: tuple[int, ...]  # the graph's last outputs are the new contents of these inputs


@dataclass
class _Constraints:
    """What earlier attempts have found. Starting again is simpler than undoing an operator's guards."""

    stop: int
    is_stopped_by_error: bool = False
    specialized_tensors: set[int] = field(default_factory=set)
    unpredicted_positions: set[int] = field(default_factory=set)
    reversed_predictions: set[int] = field(default_factory=set)
    dynamic_state_axes: set[TensorAxis] = field(default_factory=set)
    static_axes: set[TensorAxis] = field(default_factory=set)
    equal_axes: dict[TensorAxis, TensorAxis] = field(default_factory=dict)


class ContentsRequiredError(ConcretizationError):
    """An operator reads the contents of an input, and the request has none."""

    def __init__(self, value: Value, operator: Operator) -> None:
        super().__init__(value)
        self.operator = operator


class _Restart(Exception):
    """The constraints have changed."""


def trace_stage(request: StageRequest) -> TracedStage:
    """Raises ContentsRequiredError if the stage depends on contents that the request lacks."""
    constraints = _Constraints(len(request.program.operators))
    while True:
        try:
            return _StageTracer(request, constraints).trace()
        except _Restart:
            continue


class _StageTracer:
    def __init__(self, request: StageRequest, constraints: _Constraints) -> None:
        self._request, self._constraints, self._program = request, constraints, request.program
        scope = SymbolScope(constraints.reversed_predictions)
        self._context = TraceContext(request.state, request.predicts_sizes, scope, {}, request.has_contents)
        self._trace = Trace(self._context)
        self._inputs: dict[int, Value] = {}
        self._input_dims: dict[TensorAxis, Dim] = {}  # the symbol that the caller sets for each dynamic size
        self._values: dict[int, Value | None] = {}  # what operators see of the given tensors
        self._results: dict[int, Value] = {}

    def trace(self) -> TracedStage:
        for tensor in self._request.tensors:  # input symbols come first, so that equality guards replace later ones
            self._create_input_dims(tensor)
        self._create_state_dims()
        stop = self._request.start
        while stop < self._constraints.stop and self._program.operators[stop].lower is not None:
            self._add_operator(stop)
            stop += 1
        self._restart_if_sizes_are_determined()
        self._restart_if_state_is_dynamic()
        self._guard_against_excluded_sizes()
        return self._finish(stop)

    def _add_operator(self, position: int) -> None:
        operator, constraints = self._program.operators[position], self._constraints
        inputs, effect_count = list(map(self._get_value, operator.inputs)), len(self._trace.effects)
        self._context.predicts_sizes = (
            self._request.predicts_sizes and position not in constraints.unpredicted_positions
        )
        prediction_count = self._context.scope.prediction_count
        try:
            results = self._trace.lower(operator, inputs)
        except (HostFallbackRequired, ConcretizationError, DataDependentSizeError, Error) as error:
            self._restart_if_sizes_are_determined()
            self._restart_with_reversed_prediction(prediction_count)
            if isinstance(error, HostFallbackRequired):
                constraints.stop = position
            elif isinstance(error, ConcretizationError):
                self._handle_concretization(position, operator, inputs, error)
            elif isinstance(error, Error) and self._context.scope.prediction_count == prediction_count:
                has_run_time_parameters = (
                    self._context.scope.atoms or constraints.specialized_tensors or self._request.start
                )
                if type(error) is InvalidModelError and has_run_time_parameters:
                    raise InvalidSizeError(str(error)) from error.__cause__
                raise
            else:
                self._stop_predicting(position, operator, error)
            if constraints.stop == position:
                constraints.is_stopped_by_error = isinstance(error.__cause__ or error, Error)
            raise _Restart from None
        self._results.update(zip(operator.outputs, results, strict=True))
        for value in (*results, *self._trace.effects[effect_count:]):
            set_origins(value, (position,))

    def _restart_with_reversed_prediction(self, first_prediction: int) -> None:
        """An operator's last decision before an error is usually the check that failed, and valid runs pass it."""
        suspect, reversed_predictions = self._context.failed_prediction_index, self._constraints.reversed_predictions
        if suspect not in (None, *reversed_predictions) and len(reversed_predictions) < _MAX_REVERSED_PREDICTIONS:
            reversed_predictions.add(cast(int, suspect))
            raise _Restart from None
        reversed_predictions.intersection_update(range(first_prediction))

    def _stop_predicting(self, position: int, operator: Operator, error: Exception) -> None:
        """Change the constraints so that the operator sees actual sizes."""
        computed = [self._results[tensor] for tensor in operator.inputs if tensor in self._results]
        if not all(x.is_constant for x in computed):
            self._constraints.stop = position
        elif position in self._constraints.unpredicted_positions:
            raise AssertionError(f"{operator} needs the exact value of a size that it computes") from error
        else:
            self._constraints.unpredicted_positions.add(position)

    def _handle_concretization(
        self, position: int, operator: Operator, inputs: list[Value | None], error: ConcretizationError
    ) -> None:
        """Change the constraints so that the value that was read becomes a constant."""
        sources = topological_sort([error.value], lambda x: () if x.is_constant else x.operands)
        symbols = frozenset().union(*[find_symbols((x.type, x.primitive)) for x in sources if not x.is_constant])
        if not any(isinstance(x.primitive, Input) or x.primitive.has_effect for x in sources) and not any(
            map(is_data_symbol, symbols)
        ):
            self._constraints.static_axes |= {
                axis for axis, dim in self._input_dims.items() if find_symbols(dim) & symbols
            }
            return
        dependencies = set(topological_sort([error.value], lambda x: () if x in inputs else x.operands))
        pairs = zip(operator.inputs, inputs, strict=True)
        computed = {tensor: x for tensor, x in pairs if tensor is not None and x is not None and not x.is_constant}
        source_tensors = {tensor for tensor, x in computed.items() if _is_source(x, dependencies)}
        if not source_tensors:
            raise AssertionError(f"{operator} reads a value that does not come from its inputs") from None
        if source_tensors & self._results.keys():
            self._constraints.stop = position
        elif self._request.has_contents:
            self._constraints.specialized_tensors |= source_tensors
        else:
            raise ContentsRequiredError(error.value, operator) from None

    def _restart_if_sizes_are_determined(self) -> None:
        """If guards fix a size, or equate it with another, a new trace that knows so gives a simpler graph."""
        constraints, is_changed = self._constraints, False
        axes_by_dim = {dim: axis for axis, dim in self._input_dims.items()}
        for axis, dim in self._input_dims.items():
            simplified = self._context.scope.simplify(dim)
            if axis in constraints.equal_axes:
                continue
            if is_static(simplified):
                constraints.static_axes.add(axis)
                is_changed = True
            elif (other := axes_by_dim.get(simplified, axis)) != axis:
                constraints.equal_axes[axis] = other
                is_changed = True
        if is_changed:
            constraints.reversed_predictions.clear()
            raise _Restart from None

    def _restart_if_state_is_dynamic(self) -> None:
        """Make the sizes of variables symbolic where they are declared so, or where a run changes them."""
        context, axes = self._context, set(self._context.dynamic_state_axes)
        for key, new in self._trace.written_state.items():
            if (old := context.state_inputs.get(key)) is not None and old.rank == new.rank:
                axes |= {(key, n) for n in range(old.rank) if not is_provably_equal(old.shape[n], new.shape[n])}
        axes = {(key, axis) for key, axis in axes if key in self._request.state and key in context.state_inputs}
        may_be_dynamic = self._request.predicts_sizes and not self._request.has_static_state
        if may_be_dynamic and not axes <= self._constraints.dynamic_state_axes:
            self._constraints.dynamic_state_axes |= axes
            raise _Restart

    def _guard_against_excluded_sizes(self) -> None:
        for tensor, sizes in self._request.excluded_sizes:
            if tensor in self._inputs:
                differences = [self._inputs[tensor].shape[axis] - size for axis, size in sizes.items()]
                self._context.scope.add_guard(sum(max_dim(x, -x) for x in differences) - 1)

    def _create_state_dims(self) -> None:
        dynamic_axes, scope = self._constraints.dynamic_state_axes, self._context.scope
        shapes = {key: x.shape for key, x in self._request.state.items() if any(key == k for k, _ in dynamic_axes)}
        for key, shape in shapes.items():
            for axis, size in enumerate(shape):
                if (key, axis) in dynamic_axes and not self._is_static_axis((key, axis)):
                    symbol = scope.create_symbol(SymbolKind.INPUT, _TYPICAL_SEQUENCE_LENGTH, size)
                    self._input_dims[key, axis] = symbol.dim
        self._context.state_shapes = {key: self._resolve_shape(key, shape) for key, shape in shapes.items()}

    def _create_input_dims(self, tensor: int) -> None:
        array = self._request.tensors[tensor]
        if not isinstance(array, np.ndarray):
            return
        default_shape = self._program.tensors[tensor].default_shape or ()
        for axis, size in enumerate(self._request.patterns[tensor]):
            if size is None and not self._is_static_axis((tensor, axis)):
                saved_size = default_shape[axis] if len(default_shape) == array.ndim else 1
                typical_size = _TYPICAL_IMAGE_SIDE if array.ndim == 4 else _TYPICAL_SEQUENCE_LENGTH
                estimate = saved_size if saved_size > 1 else 1 if axis == 0 and array.ndim > 1 else typical_size
                symbol = self._context.scope.create_symbol(SymbolKind.INPUT, estimate, array.shape[axis])
                self._input_dims[tensor, axis] = symbol.dim

    def _is_static_axis(self, axis: TensorAxis) -> bool:
        constraints = self._constraints
        if axis in constraints.static_axes or axis[0] in constraints.specialized_tensors:
            return True
        return axis in constraints.equal_axes and self._is_static_axis(constraints.equal_axes[axis])

    def _get_value(self, tensor: int | None) -> Value | None:
        if tensor is None:
            return None
        if tensor in self._results:
            return self._results[tensor]
        if tensor not in self._request.tensors:
            return self._program.tensors[tensor].value
        if tensor not in self._values:
            requested = self._request.tensors[tensor]
            self._values[tensor] = (
                self._add_input(tensor, requested) if isinstance(requested, np.ndarray) else requested
            )
        return self._values[tensor]

    def _add_input(self, tensor: int, array: Array) -> Value:
        value = self._inputs[tensor] = placeholder(TensorType(array.dtype, self._resolve_shape(tensor, array.shape)))
        has_contents = self._request.has_contents
        self._context.examples[value] = (
            array if has_contents else np.broadcast_to(np.ones((), array.dtype), array.shape)
        )
        if tensor in self._constraints.specialized_tensors:
            return constant(array.copy())
        return create_empty_value(value.type) if is_static(value.size) and not value.size else value

    def _resolve_shape(self, owner: Hashable, shape: Shape) -> Shape:
        return tuple([self._resolve_dim((owner, axis), size) for axis, size in enumerate(shape)])

    def _resolve_dim(self, axis: TensorAxis, size: int) -> Dim:
        while axis in self._constraints.equal_axes:
            axis = self._constraints.equal_axes[axis]
        return self._input_dims.get(axis, size)

    def _finish(self, stop: int) -> TracedStage:
        program, request, context = self._program, self._request, self._context
        interface_tensors = [program.tensors[tensor] for tensor in (*program.inputs, *program.outputs)]
        is_whole = (request.start, stop) == (0, len(program.operators)) and all(
            x.dtype.kind != "O" for x in interface_tensors
        )
        is_whole = is_whole and all(self._get_value(tensor) is not None for tensor in program.outputs)
        if is_whole:
            input_tensors = [tensor for tensor in program.inputs if self._get_value(tensor) is not None]
            outputs, folded = [(t, value) for t in program.outputs if (value := self._get_value(t)) is not None], {}
        else:
            later_tensors = {*program.outputs, *(t for operator in program.operators[stop:] for t in operator.inputs)}
            live = {tensor: value for tensor, value in self._results.items() if tensor in later_tensors}
            folded = {tensor: value for tensor, value in live.items() if value.is_constant}
            input_tensors, outputs = list(self._inputs), [item for item in live.items() if item[0] not in folded]
        updated, replaced = self._classify_written_state()
        state_keys = list(context.state_inputs)
        graph = Graph(
            (*(self._inputs[tensor] for tensor in input_tensors), *context.state_inputs.values()),
            (*(value for _, value in outputs), *replaced.values(), *updated.values()),
            tuple(self._trace.effects),
        )
        _check_constants([*folded.values(), *graph.outputs], graph)
        interface = StageInterface(
            stop,
            is_whole,
            tuple(input_tensors),
            tuple(tensor for tensor, _ in outputs),
            {
                key: StateInput(_mark_dynamic_sizes(x.type), context.initial_state[key], key in updated)
                for key, x in context.state_inputs.items()
            },
            tuple(replaced),
            {
                position: np.asarray(request.tensors[tensor]).tobytes()
                for position, tensor in enumerate(input_tensors)
                if tensor in self._constraints.specialized_tensors
            },
            folded,
            frozenset(self._values),
            context.has_unpredictable_sizes,
            self._constraints.is_stopped_by_error,
        )
        context.scope.is_tracing = False
        return TracedStage(
            interface, graph, context.scope, tuple(len(input_tensors) + state_keys.index(key) for key in updated)
        )

    def _classify_written_state(self) -> tuple[dict[Hashable, Value], dict[Hashable, Value]]:
        """Return the new values that can overwrite their variable's array, and those that need a new array."""
        context, updated, replaced = self._context, dict[Hashable, Value](), dict[Hashable, Value]()
        for key, value in self._trace.written_state.items():
            if key not in context.state_inputs and are_static(value.shape):
                context.state_inputs[key] = placeholder(value.type)
                context.initial_state[key] = np.broadcast_to(np.zeros((), value.dtype), value.shape)
            old = context.state_inputs.get(key)
            is_same_type = old is not None and old.dtype == value.dtype and are_same_shape(old.shape, value.shape)
            (updated if is_same_type else replaced)[key] = value
        return updated, replaced


def _mark_dynamic_sizes(tensor: TensorType) -> TensorType:
    return tensor._replace(shape=cast(Shape, tuple([size if is_static(size) else None for size in tensor.shape])))


def _is_source(value: Value, dependencies: set[Value]) -> bool:
    """A view of an operator's input may have been merged with the view that the input is."""
    return value in dependencies or any(x in dependencies for x in value.operands)


def _check_constants(results: list[Value], graph: Graph) -> None:
    constants = [x for x in results if x.is_constant]
    for value in constants:
        check_constant_size(value)
    check_folding([*constants, *(x for value in graph.values for x in value.operands if x.is_constant)])
