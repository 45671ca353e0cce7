"""Compiles a program ahead of time, as one variant or as several that differ in their guards."""

import contextlib
import dataclasses
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from nnjit.artifact.artifact import Artifact
from nnjit.artifact.stage import ShapePattern
from nnjit.artifact.target import Target
from nnjit.artifact.weights import WeightStore
from nnjit.compiler.options import CompileOptions
from nnjit.compiler.pipeline import CompileRequest, compile_graph
from nnjit.compiler.stages import ContentsRequiredError, StageRequest, TracedStage, trace_stage
from nnjit.compiler.tracing import has_data_dependent_shape, is_data_symbol
from nnjit.export.conditions import describe_guards
from nnjit.ir import Dim, Shape, TensorType
from nnjit.ir.program import Operator, Program
from nnjit.ir.symbolic import (
    DataDependentSizeError,
    ExpressionTooLargeError,
    Symbol,
    find_symbols,
    get_upper_bound,
    is_static,
)
from nnjit.prims.sizes import DefineSizes
from nnjit.support import limits
from nnjit.support.compiling import enter_compiler
from nnjit.support.errors import Error, InputError, InvalidModelError, UnsupportedError

# Sizes to trace with. They are no special case, and images stay divisible by the usual strides.
_BATCH_SIZE, _IMAGE_SIDE, _SEQUENCE_LENGTH, _SIZE_STEP = 5, 256, 128, 32
_SCALE_FACTOR = 8

type Shapes = tuple[Shape, ...]


class InputShapes(NamedTuple):
    """What is known of a program's inputs."""

    patterns: Sequence[ShapePattern]
    defaults: Sequence[ShapePattern]  # the example's sizes, or else those that the model was saved with
    is_default_required: bool  # failing to compile for `defaults` is an error

    @property
    def complete_defaults(self) -> Shapes | None:
        shapes: Any = tuple(self.defaults)
        return None if any(None in shape for shape in shapes) else shapes


@dataclasses.dataclass(frozen=True)
class Variant:
    program: Program
    traced: TracedStage
    artifact: Artifact

    @property
    def input_types(self) -> list[TensorType]:
        return [value.type for value in self.traced.graph.inputs[: len(self.program.inputs)]]

    @property
    def output_types(self) -> list[TensorType]:
        return [value.type for value in self.traced.graph.outputs[: len(self.program.outputs)]]

    @property
    def data_dependence(self) -> list[bool]:
        """Whether each output's shape depends on the inputs' contents."""
        return list(map(has_data_dependent_shape, self.traced.graph.outputs[: len(self.program.outputs)]))

    def bind_symbols(self, shapes: Shapes) -> dict[Symbol, int] | None:
        """Return the value of each input symbol, or None if the variant does not accept `shapes`."""
        scope, values = self.traced.scope, dict[Symbol, int]()
        for input_type, shape in zip(self.input_types, shapes, strict=True):
            for dim, size in zip(input_type.shape, shape, strict=True):
                if size != (dim if is_static(dim) else values.setdefault(_get_symbol(dim), size)):
                    return None
        guards = (guard for guard in scope.guards if scope.find_symbols(guard) <= values.keys())
        return values if all(scope.substitute(guard, values) >= 0 for guard in guards) else None

    def get_max_output_bytes(self, index: int) -> int | None:
        bound = get_upper_bound(self.output_types[index].nbytes)
        return int(bound) if bound < limits.TENSOR_BYTES.value // 2 else None

    def describe_conditions(self, patterns: Sequence[ShapePattern], on_data: bool) -> list[str]:
        """Return the guards on sizes that depend on data, or else those on the inputs' shapes."""
        names, equalities = dict[Symbol, str](), []
        for index, (pattern, input_type) in enumerate(zip(patterns, self.input_types, strict=True)):
            for axis, dim in enumerate(input_type.shape):
                name = f"input{index}.shape[{axis}]"
                value = dim if is_static(dim) else names.setdefault(_get_symbol(dim), name)
                if pattern[axis] is None and value != name:
                    equalities.append(f"{name} == {value}")
        conditions = describe_guards(self.traced.scope, names | self._data_symbol_names)
        texts = [text for text, symbols in conditions if any(map(is_data_symbol, symbols)) == on_data]
        return texts if on_data else [*equalities, *texts]

    @cached_property
    def _data_symbol_names(self) -> dict[Symbol, str]:
        symbols = [atom for atom in self.traced.scope.atoms if isinstance(atom, Symbol) and is_data_symbol(atom)]
        operators = _find_defining_operators(self.program, self.traced)
        # A symbol without an operator is from a trace that was discarded.
        return {x: f"<size {n} of {operators[x]}>" for n, x in enumerate(x for x in symbols if x in operators)}


@dataclasses.dataclass(frozen=True)
class VariantCompiler:
    program: Program
    input_shapes: InputShapes
    state: Mapping[Hashable, Any]
    weights: WeightStore
    target: Target
    options: CompileOptions

    def compile_variants(self) -> list[Variant]:
        """Compile for generic sizes, and then for each sample of valid sizes that no variant accepts yet."""
        variants, errors, defaults = list[Variant](), dict[Shapes, Error](), self.input_shapes.complete_defaults
        for shapes in self._iterate_samples(variants):
            if shapes not in errors and not _is_accepted(shapes, variants):
                try:
                    self._add_variant(shapes, self.input_shapes.patterns, variants)
                except Error as error:
                    errors[shapes] = self._describe_failure(error, shapes)
        if defaults is not None and defaults in errors:
            if isinstance(errors[defaults], UnsupportedError) and list(defaults) != self.input_shapes.patterns:
                with contextlib.suppress(Error):  # what is unsupported may be only that a size varies
                    self._add_variant(defaults, defaults, variants)
                    return variants
            if self.input_shapes.is_default_required or not variants:
                raise errors[defaults]
        if not variants:
            raise next(iter(errors.values()))
        return variants

    def _describe_failure(self, error: Error, shapes: Shapes) -> Error:
        """Attribute an operator's error to the shapes, unless they are the model's own."""
        infos = [self.program.tensors[tensor] for tensor in self.program.inputs]
        if not isinstance(error, InvalidModelError) or list(shapes) == [x.default_shape or x.shape for x in infos]:
            return error
        advice = "" if shapes == self.input_shapes.complete_defaults else "; give shapes or example shapes that fit"
        return InputError(f"{error} (the inputs have shapes {list(map(list, shapes))}{advice})")

    def _iterate_samples(self, variants: Sequence[Variant]) -> Iterator[Shapes]:
        patterns, defaults, _ = self.input_shapes
        sizes = {
            (index, axis): _choose_generic_size(axis, index, defaults)
            for index, pattern in enumerate(patterns)
            for axis, size in enumerate(pattern)
            if size is None
        }

        def fill(dynamic_sizes: Mapping[tuple[int, int], int]) -> Shapes:
            return tuple(
                tuple([dynamic_sizes[index, axis] if size is None else size for axis, size in enumerate(pattern)])
                for index, pattern in enumerate(patterns)
            )

        # The axes of one input differ, so that no comparison finds them equal. Those of two inputs may match.
        last_axes = dict(sizes.keys())
        yield fill(
            {(index, axis): n + _SIZE_STEP * (0 < axis < last_axes[index]) for (index, axis), n in sizes.items()}
        )
        yield fill({(index, axis): n + _SIZE_STEP * (axis == last_axes[index]) for (index, axis), n in sizes.items()})
        yield fill(sizes)
        if (complete_defaults := self.input_shapes.complete_defaults) is not None:
            yield complete_defaults
        if not variants:
            yield fill(sizes := dict.fromkeys(sizes, _SIZE_STEP))
        for axis in sorted({axis for _, axis in sizes}):
            group = [key for key in sizes if key[1] == axis]
            yield fill(sizes | {key: sizes[key] * _SCALE_FACTOR for key in group})
            if _is_accepted(fill(sizes | dict.fromkeys(group, 2)), variants):  # broadcasting makes 1 a special case
                yield fill(sizes | dict.fromkeys(group, 1))
        if _is_accepted(fill(dict.fromkeys(sizes, 2)), variants):
            yield fill(dict.fromkeys(sizes, 1))

    def _add_variant(self, shapes: Shapes, patterns: Sequence[ShapePattern], variants: list[Variant]) -> None:
        try:
            with enter_compiler():
                traced = self._trace(shapes, patterns)
                if (pinned := self._pin_specialized_sizes(traced, shapes)) != shapes:
                    if _is_accepted(pinned, variants):
                        return
                    traced = self._trace(pinned, patterns)
                variant = Variant(self.program, traced, self._compile(traced))
        except ExpressionTooLargeError:
            raise UnsupportedError("the model's sizes have too many symbolic terms; specify fixed shapes") from None
        if variants and variant.data_dependence != variants[0].data_dependence:
            raise UnsupportedError("whether an output's shape depends on data changes with the inputs' shapes")
        variants.append(variant)

    def _pin_specialized_sizes(self, traced: TracedStage, shapes: Shapes) -> Shapes:
        """If an operator needs the exact value of a size, only the default size is compiled."""

        def fix_dim(index: int, axis: int, dim: Dim) -> int:
            if not is_static(dim) or dim == 1:
                return shapes[index][axis]
            if (default := self.input_shapes.defaults[index][axis]) is None:
                raise UnsupportedError(
                    f"the model needs the exact size of axis {axis} of input {index} at compile time; specify its shape"
                )
            return default

        inputs = traced.graph.inputs[: len(shapes)]
        return tuple(tuple([fix_dim(n, axis, dim) for axis, dim in enumerate(x.shape)]) for n, x in enumerate(inputs))

    def _trace(self, shapes: Shapes, patterns: Sequence[ShapePattern]) -> TracedStage:
        program, infos = self.program, [self.program.tensors[tensor] for tensor in self.program.inputs]
        arrays = [np.broadcast_to(np.zeros((), x.dtype), shape) for x, shape in zip(infos, shapes, strict=True)]
        try:
            traced = trace_stage(
                StageRequest(
                    program,
                    0,
                    dict(zip(program.inputs, arrays, strict=True)),
                    dict(zip(program.inputs, patterns, strict=True)),
                    self.state,
                    predicts_sizes=True,
                    has_contents=False,
                    has_static_state=True,
                )
            )
        except ContentsRequiredError as error:
            raise _create_unsupported_error([error.operator], "need the contents of an input at compile time") from None
        interface = traced.interface
        if interface.stop < len(program.operators):
            reason = "run in Python, or need at compile time a value that the model computes"
            if interface.is_stopped_by_error:
                reason = f"fail for inputs of shapes {list(map(list, shapes))}, or for the sizes that they compute"
            raise _create_unsupported_error([program.operators[interface.stop]], reason)
        if not interface.is_whole_program:
            raise InvalidModelError("an output of the model has no value")
        if interface.state_outputs:
            operators = [x for x in program.operators if x.has_state and x.name != "READ_VARIABLE"]
            raise _create_unsupported_error(operators, "may change the shape of a variable")
        return traced

    def _compile(self, traced: TracedStage) -> Artifact:
        def describe_origin(position: int) -> str:
            return str(self.program.operators[position])

        request = CompileRequest(
            traced.graph, traced.scope, traced.updated_inputs, self.weights, describe_origin=describe_origin
        )
        try:
            return compile_graph(request, self.target, self.options)
        except DataDependentSizeError:
            operators = _find_defining_operators(self.program, traced).values()
            reason = "compute a size from data, and a kernel needs that size at compile time"
            raise _create_unsupported_error(operators, reason) from None


def check_exportable(program: Program) -> None:
    """Reject a program that needs Python whatever its inputs are."""
    if operators := [operator for operator in program.operators if operator.lower is None]:
        reason = "run in Python (strings, hash tables, Python operators, or subgraphs that have them)"
        raise _create_unsupported_error(operators, reason)
    for info in (program.tensors[tensor] for tensor in (*program.inputs, *program.outputs)):
        if info.dtype.kind == "O":
            raise UnsupportedError(f"cannot export the model: tensor {info.name!r} holds strings, which need Python")


def _create_unsupported_error(operators: Iterable[Operator], reason: str) -> UnsupportedError:
    """Every kind of operator is named, with the first of its instances."""
    by_name: dict[str, list[Operator]] = {}
    for operator in dict.fromkeys(operators):
        by_name.setdefault(operator.name, []).append(operator)
    names = [f"{first}{f' and {len(others)} more' if others else ''}" for first, *others in by_name.values()]
    return UnsupportedError(f"cannot export operators that {reason}: {', '.join(names)}")


def _find_defining_operators(program: Program, traced: TracedStage) -> dict[Symbol, Operator]:
    """Return the top-level operator that defines each symbol that depends on data."""
    operators: dict[Symbol, Operator] = {}

    def visit(effect: Any, operator: Operator) -> None:
        primitive = effect.primitive
        symbols = primitive.symbols if isinstance(primitive, DefineSizes) else ()
        operators.update(
            dict.fromkeys([*symbols, *(x.symbol for x in getattr(primitive, "varying_sizes", ()))], operator)
        )
        for graph in filter(None, (getattr(primitive, name, None) for name in ("body", "if_true", "if_false"))):
            for inner in graph.effects:
                visit(inner, operator)

    for effect in traced.graph.effects:
        visit(effect, program.operators[effect.origins[0]])
    return operators


def _get_symbol(input_dim: Dim) -> Symbol:
    (symbol,) = find_symbols(input_dim)
    return symbol


def _choose_generic_size(axis: int, index: int, defaults: Sequence[ShapePattern]) -> int:
    """Prefer the default of input `index`, then that of another input of its rank, since the two may have to match."""
    rank = len(defaults[index])
    for shape in (defaults[index], *defaults):
        if len(shape) == rank and (size := shape[axis]) is not None and size > 1:
            return size
    return _BATCH_SIZE if axis == 0 and rank > 1 else _IMAGE_SIDE if rank == 4 else _SEQUENCE_LENGTH


def _is_accepted(shapes: Shapes, variants: Iterable[Variant]) -> bool:
    return any(variant.bind_symbols(shapes) is not None for variant in variants)
