"""Compiles the signatures of a library, and describes their tensors and the variables that they share."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from nnjit.api.binding import TensorIndex, reshape_inputs
from nnjit.artifact.stage import ShapePattern
from nnjit.artifact.target import Target
from nnjit.artifact.weights import WeightStore
from nnjit.compiler.options import CompileOptions
from nnjit.dispatch.backends import ReferenceBackend
from nnjit.dispatch.dispatcher import Dispatcher, ProgramSource
from nnjit.export.variants import InputShapes, Variant, VariantCompiler, check_exportable
from nnjit.ir import Array, Shape
from nnjit.ir.program import RANDOM_SEEDS, Program, TensorInfo
from nnjit.ir.symbolic import is_static
from nnjit.support.errors import Error, InputError, UnsupportedError

type ShapeMapping = Mapping[str | int, Sequence[int | None]]


class Tensor(NamedTuple):
    """An input or an output."""

    info: TensorInfo
    shape: ShapePattern | None  # None if even the rank depends on the inputs' shapes
    default_shape: Shape | None  # before any shape is set
    is_data_dependent: bool = False
    max_bytes: int | None = None  # of an output whose shape depends on data, if there is a bound

    @property
    def default_bytes(self) -> int | None:
        return None if self.default_shape is None else math.prod(self.default_shape) * self.info.dtype.itemsize


class Variable(NamedTuple):
    initial: Array
    is_assigned: bool  # by the setup. This matters only to operators that give no initial value themselves.
    is_random: bool


class Signature(NamedTuple):
    key: str
    variants: Sequence[Variant]  # in order of preference
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    shape_conditions: str  # that the inputs' dynamic sizes must meet, or ""
    data_conditions: str  # that the sizes that depend on data must meet, or ""


@dataclass(frozen=True)
class Library:
    name: str
    targets: Sequence[Target]  # best first
    signatures: Sequence[Signature]
    variables: Mapping[Hashable, Variable]

    @property
    def variants(self) -> list[Variant]:
        return [variant for signature in self.signatures for variant in signature.variants]

    @property
    def thread_count(self) -> int:
        return max(variant.artifact.read_header().thread_count for variant in self.variants)

    @property
    def max_rank(self) -> int:
        return max([1, *(len(x.shape) for v in self.variants for x in (*v.input_types, *v.output_types))])


def resolve_input_shapes(
    programs: Mapping[str, Program], shapes: ShapeMapping, example_shapes: ShapeMapping
) -> dict[str, InputShapes]:
    inputs = {key: [program.tensors[tensor] for tensor in program.inputs] for key, program in programs.items()}
    shapes_by_signature, examples_by_signature = (
        _distribute_shapes(inputs, shapes),
        _distribute_shapes(inputs, example_shapes),
    )
    result = {}
    for key, infos in inputs.items():
        declared, examples = (
            reshape_inputs(infos, shapes_by_signature[key]),
            reshape_inputs(infos, examples_by_signature[key]),
        )
        patterns, defaults = [], []
        for index, (info, example) in enumerate(zip(declared, examples, strict=True)):
            is_example = index in examples_by_signature[key]
            sizes = example.shape if is_example else info.default_shape
            pattern = (None,) * len(sizes) if info.shape is None and sizes is not None else info.shape
            if pattern is None:
                raise InputError(f"input {index} ({info.name!r}) has an unknown rank; specify its shape")
            sizes = sizes if sizes is not None and len(sizes) == len(pattern) else (None,) * len(pattern)
            default = tuple([size if fixed is None else fixed for fixed, size in zip(pattern, sizes, strict=True)])
            if is_example and (default != example.shape or None in default):
                raise InputError(
                    f"the example shape {list(example.shape or ())} of input {index} ({info.name!r}) "
                    f"must give every size of {list(pattern)}"
                )
            patterns.append(pattern)
            defaults.append(default)
        result[key] = InputShapes(patterns, defaults, bool(examples_by_signature[key]))
    return result


def _distribute_shapes(
    inputs: Mapping[str, Sequence[TensorInfo]], shapes: ShapeMapping
) -> dict[str, dict[str | int, Sequence[int | None]]]:
    """Return the shapes by signature and position. A name applies in every signature, and a position in the first."""
    result: dict[str, dict[str | int, Sequence[int | None]]] = {key: {} for key in inputs}
    indices = {key: TensorIndex(infos, "input") for key, infos in inputs.items()}
    for name, shape in shapes.items():
        matches: list[tuple[str, str | int]] = [
            (key, tensor_name)
            for key, infos in inputs.items()
            if isinstance(name, str)
            for tensor_name in dict.fromkeys([name, name.removeprefix(f"{key}/")])
            if any(tensor_name in (info.name, info.alias) for info in infos)
        ]
        for key, tensor_key in matches or [(next(iter(inputs)), name)]:
            result[key][indices[key].find_position(tensor_key)] = shape
    return result


def compile_library(
    name: str,
    programs: Mapping[str, Program],
    input_shapes: Mapping[str, InputShapes],
    weights: WeightStore,
    targets: Sequence[Target],
    options: CompileOptions,
) -> Library:
    def add_signature_context(error: Error, key: str) -> Error:
        return error.add_context(f"signature {key!r}") if len(programs) > 1 else error

    for key, program in programs.items():
        try:
            check_exportable(program)
        except Error as error:
            raise add_signature_context(error, key) from None
    initial_state = _run_setup(next(iter(programs.values())))
    variables, signatures = dict[Hashable, Variable](), dict[str, Signature]()

    def add_signature(key: str, state: Mapping[Hashable, Any]) -> None:
        compilers = (VariantCompiler(programs[key], input_shapes[key], state, weights, x, options) for x in targets)
        variants_by_target = [compiler.compile_variants() for compiler in compilers]
        signatures[key] = _describe_signature(key, programs[key], input_shapes[key], variants_by_target)
        for variant in signatures[key].variants:
            _add_variables(variables, variant, initial_state)

    # A signature that reads a variable which only another one assigns can be traced once that one has given its type.
    pending, state = list(programs), initial_state
    while pending:
        errors = {}
        for key in pending:
            try:
                add_signature(key, state)
            except InputError as error:
                errors[key] = add_signature_context(error, key)
            except Error as error:
                raise add_signature_context(error, key) from None
        if errors and variables.keys() <= state.keys():
            raise next(iter(errors.values()))
        pending, state = list(errors), initial_state | {key: x.initial for key, x in variables.items()}
    return Library(name, targets, [signatures[key] for key in programs], variables)


def _run_setup(program: Program) -> dict[Hashable, Any]:
    return Dispatcher(ProgramSource(lambda: program, None, []), ReferenceBackend(), None).read_state()


def _add_variables(
    variables: dict[Hashable, Variable], variant: Variant, initial_state: Mapping[Hashable, Any]
) -> None:
    for key, (expected, initial, _) in variant.traced.interface.state_inputs.items():
        is_random = isinstance(key, tuple) and key[0] == RANDOM_SEEDS
        if key not in variables:
            contents = initial_state.get(key, initial)
            assert contents is not None
            variables[key] = Variable(
                np.zeros_like(contents) if is_random else contents, key in initial_state, is_random
            )
        if (actual := (variables[key].initial.dtype, variables[key].initial.shape)) != expected:
            raise UnsupportedError(
                f"cannot export ASSIGN_VARIABLE operators that give variable {key!r} both the type {expected} "
                f"and the type {actual[0]}{list(actual[1])}"
            )


def _describe_signature(
    key: str, program: Program, input_shapes: InputShapes, variants_by_target: Sequence[Sequence[Variant]]
) -> Signature:
    variants = [variant for group in variants_by_target for variant in group]
    patterns, defaults = input_shapes.patterns, input_shapes.complete_defaults
    bindings = [] if defaults is None else [(x, x.bind_symbols(defaults)) for x in variants]
    default_variant, values = next(((x, values) for x, values in bindings if values is not None), (None, {}))
    inputs = []
    for tensor, pattern, default in zip(program.inputs, patterns, input_shapes.defaults, strict=True):
        sizes: Any = default if default_variant or None not in pattern else None
        inputs.append(Tensor(program.tensors[tensor], pattern, sizes))
    outputs = []
    for index, tensor in enumerate(program.outputs):
        shapes = [[dim if is_static(dim) else None for dim in x.output_types[index].shape] for x in variants]
        shape = None
        if len(set(map(len, shapes))) == 1:
            shape = tuple([sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*shapes, strict=True)])
        if variants[0].data_dependence[index]:
            bounds = [variant.get_max_output_bytes(index) for variant in variants]
            max_bytes = None if None in bounds else max(bound or 0 for bound in bounds)
            outputs.append(Tensor(program.tensors[tensor], shape, None, True, max_bytes))
            continue
        sizes = shape if shape is not None and None not in shape else None
        if default_variant:
            scope = default_variant.traced.scope
            sizes = tuple([scope.substitute(dim, values) for dim in default_variant.output_types[index].shape])
        outputs.append(Tensor(program.tensors[tensor], shape, sizes))
    # Every processor that runs the library runs the last target, or one that differs only in its kernels.
    shape_conditions = [x.describe_conditions(patterns, on_data=False) for x in variants_by_target[-1]]
    data_conditions = [text for x in variants_by_target[-1] for text in x.describe_conditions(patterns, on_data=True)]
    return Signature(
        key,
        variants,
        inputs,
        outputs,
        "; or ".join(map(" and ".join, shape_conditions)) if all(shape_conditions) else "",
        " and ".join(dict.fromkeys(data_conditions)),
    )
