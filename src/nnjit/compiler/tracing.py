"""Lowers operators to values, and records the assertions, symbols and state that they ask for."""

from collections import ChainMap
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nnjit import prims
from nnjit.compiler import size_evaluation
from nnjit.ir import (
    BOOL,
    INT32,
    INT64,
    Array,
    Dim,
    Graph,
    Shape,
    TensorType,
    Value,
    apply,
    get_contiguous_strides,
    get_value_range,
)
from nnjit.ir.order import topological_sort
from nnjit.ir.program import BoundedDynamicResult, HostFallbackRequired, Operator, Program
from nnjit.ir.symbolic import (
    DataDependentSizeError,
    Symbol,
    SymbolKind,
    SymbolScope,
    are_static,
    estimate_dim,
    find_symbols,
    get_hint,
    is_provably_equal,
    is_static,
)
from nnjit.ir.value import ConcretizationError, create_empty_value, placeholder, take_serial_number
from nnjit.prims.closures import lift_captured_values
from nnjit.prims.control_flow import Assert, Branch, VaryingSize, While
from nnjit.prims.multi_result import extract_results
from nnjit.prims.sizes import DefineSizes, Truncate
from nnjit.prims.views import View, is_empty, reshape_to_static
from nnjit.support.errors import Error, InputError, InvalidModelError, UnsupportedError

_MAX_DATA_SIZE = 2**31  # a larger value fails a guard, so that arithmetic on sizes matches int32 and int64 alike
_TYPICAL_DATA_SIZE = 32
_GENERIC_HINT = 7  # for a count that cannot be predicted: small, but no special case


@dataclass
class TraceContext:
    """What the trace of a stage shares with those of its nested bodies."""

    stored_state: Mapping[Hashable, Any]
    predicts_sizes: bool = False
    """Whether sizes that depend on data become symbols that later operators can use."""
    scope: SymbolScope = field(default_factory=SymbolScope)
    examples: dict[Value, Array] = field(default_factory=dict)  # contents of placeholders, for hints
    are_examples_actual: bool = True
    has_unpredictable_sizes: bool = False  # a symbol's value cannot be computed from the examples alone
    failed_prediction_index: int | None = None  # the index of the last one that an operator made before it failed
    state_shapes: dict[Hashable, Shape] = field(default_factory=dict)  # of the variables that have symbolic sizes
    dynamic_state_axes: set[tuple[Hashable, int]] = field(default_factory=set)  # those that are declared so
    state_inputs: dict[Hashable, Value] = field(default_factory=dict)
    initial_state: dict[Hashable, Array | None] = field(default_factory=dict)


class Trace:
    """The `program.Tracer` of a stage, or of the body of a loop or a branch."""

    def __init__(self, context: TraceContext, parent: Trace | None = None) -> None:
        self.context = context
        self.effects: list[Value] = []
        self.written_state: dict[Hashable, Value] = {}
        self._parent = parent
        self._operator: Operator | None = parent._operator if parent else None
        self._carried_state: dict[Hashable, Value] = {}
        self._sizes: ChainMap[Value, Array] = parent._sizes.new_child() if parent else ChainMap()
        self._first_serial_number, self._first_atom_index = take_serial_number(), len(context.scope.atoms)

    def lower(self, operator: Operator, inputs: list[Value | None]) -> list[Value]:
        if operator.lower is None:
            raise UnsupportedError(f"{operator} runs in Python, so it cannot be part of another operator")
        if not self.context.predicts_sizes and any(x is not None and has_data_dependent_shape(x) for x in inputs):
            raise DataDependentSizeError
        outer_operator, self._operator = self._operator, operator
        scope, prediction_count = self.context.scope, self.context.scope.prediction_count
        try:
            results = operator.lower(self, inputs)
            operator.check_result_count(results)
            return [
                self._truncate(x) if isinstance(x, BoundedDynamicResult) else self._simplify_shape(x) for x in results
            ]
        except Error as error:
            if scope.prediction_count > prediction_count:
                self.context.failed_prediction_index = scope.prediction_count - 1
            message_parts = scope.split_message(error.args[0])
            error.args = ("".join(x if isinstance(x, str) else str(get_hint(x)) for x in message_parts),)
            raise error.add_context(str(operator)) from error.__cause__
        finally:
            self._operator = outer_operator

    @contextmanager
    def fall_back_on_error(self) -> Iterator[None]:
        effect_count, written_state, sizes = len(self.effects), dict(self.written_state), dict(self._sizes.maps[0])
        try:
            yield
        except (ConcretizationError, DataDependentSizeError, HostFallbackRequired, Error) as error:
            del self.effects[effect_count:]
            self.written_state, self._sizes.maps[0] = written_state, sizes
            raise HostFallbackRequired from error

    def require(self, condition: Value, message: str, invalid_value: Value | None = None) -> None:
        is_satisfied = prims.reduce(condition, "min", keep_axes=False)
        if is_satisfied.is_constant and is_satisfied.read():
            return
        if invalid_value is not None and not is_provably_equal(invalid_value.size, 1):
            invalid_value = prims.select(condition, get_value_range(invalid_value.dtype)[0], invalid_value)
        example = is_satisfied if invalid_value is None else prims.reduce(invalid_value, "max", keep_axes=False)
        message_parts = self.context.scope.split_message(f"{self._operator}: {message}")
        self.effects.append(apply(Assert(tuple(message_parts)), is_satisfied, example))

    # Sizes.

    def read_sizes(self, value: Value) -> list[Dim]:
        value = reshape_to_static(value)
        if value.is_constant or value.size > size_evaluation.MAX_ELEMENTS:
            return list(map(int, value.read().ravel().tolist()))

        def is_leaf(x: Value) -> bool:
            if x in self._sizes or not _is_size_arithmetic(x):
                return True
            return size_evaluation.has_selection(x) and not self.depends_only_on_shapes(x)

        for node in topological_sort([value], lambda x: () if is_leaf(x) else x.operands):
            if node in self._sizes:
                continue
            if not is_leaf(node):
                self._sizes[node] = size_evaluation.evaluate_symbolically(node, [self._sizes[x] for x in node.operands])
            else:
                dims = list(map(int, node.read().flat)) if node.is_constant else self._define_symbols(node)
                if dims is None:
                    raise ConcretizationError(value)
                self._sizes[node] = size_evaluation.create_dim_array(dims, node.shape)
        return list(self._sizes[value].flat)

    def depends_only_on_shapes(self, value: Value) -> bool:
        nodes = topological_sort([value], lambda x: x.operands if _is_size_arithmetic(x) else ())
        return all(x.is_constant or _is_size_arithmetic(x) for x in nodes)

    def _define_symbols(self, value: Value) -> list[Dim] | None:
        if not self.context.predicts_sizes:
            return None
        scope, predicted = self.context.scope, size_evaluation.predict_contents(value, self.context.examples)
        hints = [_GENERIC_HINT] * value.size if predicted is None else list(map(int, predicted.flat))
        if any(abs(hint) > _MAX_DATA_SIZE for hint in hints):
            return None
        low, high = (0, 1) if value.dtype == BOOL else (None, None)
        symbols = tuple(scope.create_symbol(SymbolKind.DATA, _TYPICAL_DATA_SIZE, hint, low, high) for hint in hints)
        is_predictable = predicted is not None and self._parent is None
        self.context.has_unpredictable_sizes |= not is_predictable
        for symbol in symbols:
            symbol.is_predicted = not (is_predictable and self.context.are_examples_actual)
            scope.add_guard(_MAX_DATA_SIZE + symbol.dim)
            scope.add_guard(_MAX_DATA_SIZE - symbol.dim)
        self.effects.append(apply(DefineSizes(symbols), value if value.dtype == INT32 else value.cast(INT64)))
        return [symbol.dim for symbol in symbols]

    def _simplify_shape(self, value: Value) -> Value:
        """Make the sizes static that guards have determined, such as that of `x[i : i + 1]` after a SQUEEZE."""
        if are_static(value.shape):
            return value
        sizes = [
            simplified if is_static(simplified := self.context.scope.simplify(size)) else size for size in value.shape
        ]
        if list(map(is_static, sizes)) == list(map(is_static, value.shape)):
            return value
        return apply(View(tuple(sizes), get_contiguous_strides(tuple(sizes))), value)

    def _truncate(self, result: BoundedDynamicResult) -> Value:
        rows, length, capacity = result.rows, result.length, result.rows.shape[0]
        if length.is_constant or is_provably_equal(capacity, 0):
            return prims.slice_axis(rows, 0, 0, max(0, length.read().item()) if length.is_constant else 0)
        if length not in self._sizes:
            hint = min(get_hint(capacity), _GENERIC_HINT)
            estimate = min(estimate_dim(capacity), _TYPICAL_DATA_SIZE)
            symbol = self.context.scope.create_symbol(SymbolKind.DATA, estimate, hint, 0, capacity)
            self.context.has_unpredictable_sizes = True
            clamped = prims.minimum(prims.maximum(length.cast(INT64), 0), capacity)
            self.effects.append(apply(DefineSizes((symbol,)), clamped))
            self._sizes[length] = size_evaluation.create_dim_array([symbol.dim], ())
        primitive = Truncate(self._sizes[length].item())  # `apply` would drop it if the rows have no elements
        return Value(primitive, (rows, length), primitive.result_type(rows.type, length.type))

    # State.

    def get_state(self, key: Hashable, initial: Array | None = None, dynamic_axes: Sequence[int] = ()) -> Value:
        self.context.dynamic_state_axes.update((key, axis) for axis in dynamic_axes)
        for values in (self.written_state, self._carried_state):
            if key in values:
                return values[key]
        if self._parent:
            return self._parent.get_state(key, initial)
        context = self.context
        if key not in context.state_inputs:
            example = context.stored_state.get(key) if initial is None else initial
            if example is None:
                raise InputError(f"state variable {key!r} is read before initialization")
            shape = context.state_shapes.get(key, example.shape) if initial is None else example.shape
            context.state_inputs[key] = placeholder(TensorType(example.dtype, shape))
            context.initial_state[key] = initial
        value = context.state_inputs[key]
        return create_empty_value(value.type) if is_empty(value) else value

    def set_state(self, key: Hashable, value: Value) -> None:
        self.written_state[key] = value

    def _read_overwritten_state(self, key: Hashable, new_value: Value) -> Value:
        """Return the value that a variable keeps if a body that writes it does not run."""
        is_unset = key not in self.context.stored_state and are_static(new_value.shape)
        return self.get_state(key, np.zeros(new_value.shape, new_value.dtype) if is_unset else None)

    # Subgraphs.

    def inline(self, program: Program, inputs: Sequence[Value | None]) -> list[Value]:
        values = dict(zip(program.inputs, inputs, strict=True))

        def find_value(tensor: int | None) -> Value | None:
            return None if tensor is None else values[tensor] if tensor in values else program.tensors[tensor].value

        for operator in program.operators:
            results = self.lower(operator, list(map(find_value, operator.inputs)))
            values.update(zip(operator.outputs, results, strict=True))
        outputs = [value for tensor in program.outputs if (value := find_value(tensor)) is not None]
        if len(outputs) != len(program.outputs):
            raise InvalidModelError("an output of a subgraph has no value")
        return outputs

    def trace_if(self, condition: Value, if_true: Program, if_false: Program, inputs: Sequence[Value]) -> list[Value]:
        flag = _get_flag([condition])
        traces = Trace(self.context, self), Trace(self.context, self)
        outputs = [trace.inline(program, inputs) for trace, program in zip(traces, (if_true, if_false), strict=True)]
        result_count, written = len(outputs[0]), traces[0].written_state | traces[1].written_state
        for trace, branch_outputs in zip(traces, outputs, strict=True):
            branch_outputs += [
                trace.written_state[key] if key in trace.written_state else self._read_overwritten_state(key, value)
                for key, value in written.items()
            ]
        varying_axes = [
            (index, axis)
            for index, (a, b) in enumerate(_pair_compatible(*outputs))
            for axis, size in enumerate(a.shape)
            if not is_provably_equal(size, b.shape[axis]) or traces[0]._uses_own_symbols(size)
        ]
        bodies = [
            trace._close([], branch_outputs, is_hoisting=False)
            for trace, branch_outputs in zip(traces, outputs, strict=True)
        ]
        types, varying_sizes = self._generalize_types(outputs[0], varying_axes)
        primitive = Branch(bodies[0][0], bodies[1][0], tuple(types), varying_sizes)
        return self._add_control_flow(apply(primitive, flag, *bodies[0][1], *bodies[1][1]), result_count, list(written))

    def trace_while(
        self, condition: Program, body: Program, inputs: Sequence[Value], has_loop_timeout: bool = False
    ) -> list[Value]:
        first_flag = _get_flag(self.inline(condition, inputs))
        if first_flag.is_constant and not first_flag.read():
            return list(inputs)
        positions = [n for n, tensor in enumerate(body.outputs) if body.inputs[n] != tensor]
        initial = [first_flag, *(inputs[n] for n in positions)]
        state_keys: list[Hashable] = []
        varying_axes: list[tuple[int, int]] = []
        while True:  # until it is known which variables the body writes, and which sizes it changes
            trace = Trace(self.context, self)
            types, varying_sizes = self._generalize_types(initial, varying_axes)
            parameters = list(map(placeholder, types))
            for parameter, value in zip(parameters, initial, strict=True):
                if (example := size_evaluation.predict_contents(value, self.context.examples)) is not None:
                    self.context.examples[parameter] = example
            carried = [create_empty_value(x.type) if is_provably_equal(x.size, 0) else x for x in parameters[1:]]
            trace._carried_state = dict(zip(state_keys, carried[len(positions) :], strict=True))
            arguments = _replace_items(inputs, positions, carried)
            results = trace.inline(body, arguments)
            results += arguments[len(results) :]
            outputs = [_get_flag(trace.inline(condition, results)), *(results[n] for n in positions)]
            if new_keys := [key for key in trace.written_state if key not in state_keys]:
                initial += [self._read_overwritten_state(key, trace.written_state[key]) for key in new_keys]
                state_keys += new_keys
                continue
            outputs += [trace.get_state(key) for key in state_keys]
            new_axes = [
                (index, axis)
                for index, (before, after) in enumerate(_pair_compatible(parameters, outputs))
                for axis, size in enumerate(before.shape)
                if (index, axis) not in varying_axes and not is_provably_equal(size, after.shape[axis])
            ]
            if not new_axes:
                break
            varying_axes += new_axes
        graph, captured = trace._close(parameters, outputs, is_hoisting=True)
        token = apply(While(graph, varying_sizes, str(self._operator), has_loop_timeout), *initial, *captured)
        return _replace_items(inputs, positions, self._add_control_flow(token, 1 + len(positions), state_keys)[1:])

    def _generalize_types(
        self, values: Sequence[Value], varying_axes: Sequence[tuple[int, int]]
    ) -> tuple[list[TensorType], tuple[VaryingSize, ...]]:
        """Return the types of `values` with a new symbol for each (index, axis)."""
        if varying_axes and not self.context.predicts_sizes:
            raise HostFallbackRequired
        shapes, varying_sizes = [list(x.shape) for x in values], []
        for index, axis in varying_axes:
            size = shapes[index][axis]
            estimate = max(estimate_dim(size), _TYPICAL_DATA_SIZE)
            symbol = self.context.scope.create_symbol(SymbolKind.DATA, estimate, max(get_hint(size), 2))
            shapes[index][axis], self.context.has_unpredictable_sizes = symbol.dim, True
            varying_sizes.append(VaryingSize(index, axis, symbol))
        return [TensorType(x.dtype, tuple(shape)) for x, shape in zip(values, shapes, strict=True)], tuple(
            varying_sizes
        )

    def _uses_own_symbols(self, structure: object) -> bool:
        return any(symbol.index >= self._first_atom_index for symbol in find_symbols(structure))

    def _close(
        self, parameters: Sequence[Value], outputs: Sequence[Value], is_hoisting: bool
    ) -> tuple[Graph, list[Value]]:
        def is_pinned(value: Value) -> bool:
            return not is_hoisting or self._uses_own_symbols((value.type, value.primitive))

        return lift_captured_values(self._first_serial_number, parameters, outputs, self.effects, is_pinned)

    def _add_control_flow(self, token: Value, result_count: int, state_keys: Sequence[Hashable]) -> list[Value]:
        """The results after the first `result_count` are the new values of `state_keys`."""
        self.effects.append(token)
        results = extract_results(token)
        self.written_state.update(zip(state_keys, results[result_count:], strict=True))
        return results[:result_count]


def has_data_dependent_shape(value: Value) -> bool:
    return not are_static(value.shape) and any(map(is_data_symbol, find_symbols(value.shape)))


def is_data_symbol(symbol: Symbol) -> bool:
    return symbol.kind is SymbolKind.DATA


def _is_size_arithmetic(value: Value) -> bool:
    return not value.is_constant and size_evaluation.has_symbolic_form(value)


def _get_flag(condition: Sequence[Value]) -> Value:
    if [(x.dtype, x.size) for x in condition] != [(BOOL, 1)]:
        raise HostFallbackRequired
    return prims.reshape(condition[0], ())


def _pair_compatible(first: Sequence[Value], second: Sequence[Value]) -> list[tuple[Value, Value]]:
    if [(x.dtype, x.rank) for x in first] != [(x.dtype, x.rank) for x in second]:
        raise HostFallbackRequired
    return list(zip(first, second, strict=True))


def _replace_items(values: Sequence[Value], positions: Sequence[int], replacements: Sequence[Value]) -> list[Value]:
    by_position = dict(zip(positions, replacements, strict=False))
    return [by_position.get(position, value) for position, value in enumerate(values)]
