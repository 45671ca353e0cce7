"""A validated model."""

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from nnjit.api.compiled import CompiledModel, Precision, check_options
from nnjit.artifact.weights import WeightStores
from nnjit.ir.program import Operator, Program, Signature, TensorInfo
from nnjit.support.errors import InputError

if TYPE_CHECKING:
    from nnjit.export import ExportResult

type ReduceValue = tuple[Callable[..., Model], tuple[Any, ...]]


class Interface(NamedTuple):
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    input_indices: tuple[int, ...]  # this and the next are indices into `program.tensors`
    output_indices: tuple[int, ...]


class Model:
    """A validated, immutable model, which may be compiled any number of times."""

    def __init__(
        self,
        program: Program,
        reduce_value: ReduceValue | None = None,
        cache_id: str | None = None,
        weight_stores: WeightStores | None = None,
    ) -> None:
        """A model pickles as `reduce_value`. `cache_id` identifies the program and its constants on disk."""
        self._program, self._reduce_value, self.cache_id = program, reduce_value, cache_id
        self.weight_stores = weight_stores or WeightStores(cache_id or "")

    @property
    def program(self) -> Program:
        return self._program

    @property
    def interface(self) -> Interface:
        return describe_interface(self.program)

    @property
    def inputs(self) -> tuple[TensorInfo, ...]:
        return self.interface.inputs

    @property
    def outputs(self) -> tuple[TensorInfo, ...]:
        return self.interface.outputs

    @property
    def signatures(self) -> tuple[str, ...]:
        """The keys of the model's signatures."""
        return tuple(self.program.signatures)

    @property
    def default_precision(self) -> Precision:
        return "relaxed" if self.program.is_relaxed else "full"

    def compile(
        self,
        threads: int | None = None,
        backend: Literal["native", "reference"] = "native",
        shapes: Mapping[str | int, Sequence[int | None]] | None = None,
        cache: bool | str | os.PathLike[str] = True,
        *,
        signature: str | None = None,
        precision: Precision | None = None,
    ) -> CompiledModel:
        """Return the model, or one of its signatures, ready to run.

        `shapes` replaces the declared shapes of inputs, by name or position. None is a size that may vary.
        `cache` is the directory for compiled code: True for the user's own, False for none.
        `precision` is "full" unless the model itself asks for "relaxed".
        """
        model = self if signature is None else self.select_signature(signature)
        compiled = CompiledModel(model, threads, backend, shapes, cache, precision)
        model._finish_compilation(compiled, cache is True)
        return compiled

    def _finish_compilation(self, compiled: CompiledModel, uses_default_cache: bool) -> None:
        """Inputs may be omitted from a run, so in general nothing can be compiled before the first one."""

    def store_interface(self) -> None:
        """Let later loads of the same file, if the model has one, skip parsing it."""

    def export(
        self,
        directory: str | os.PathLike[str],
        name: str = "model",
        *,
        target: str | None = None,
        cpu: str | Sequence[str] | None = None,
        shapes: Mapping[str | int, Sequence[int | None]] | None = None,
        example_shapes: Mapping[str | int, Sequence[int]] | None = None,
        signature: str | Sequence[str] | None = None,
        threads: int | None = 1,
        precision: Precision | None = None,
        shared: bool = True,
    ) -> ExportResult:
        """Write the model to `directory` as a C library: NAME.h, libNAME.a, libNAME.so and NAME.py.

        `target` is a triple, and `cpu` one or more of LLVM's processor names. The default is this machine.
        `shapes` and `precision` are as for `compile`. The library accepts `example_shapes`, and starts with them.
        `signature` is one or more keys. The default is the main subgraph, followed by the other signatures.
        `shared=False` leaves out libNAME.so, which is otherwise linked if a linker for the target is installed.
        """
        from nnjit.compiler.options import CompileOptions
        from nnjit.export import export_library  # it imports the compiler

        check_options(threads, "native", precision)
        keys = None if signature is None else _list_strings(signature, "signature")
        return export_library(
            self._list_entry_points() if keys is None else {key: self.select_signature(key).program for key in keys},
            self.weight_stores,
            directory,
            name,
            triple=target,
            cpus=[] if cpu is None else _list_strings(cpu, "cpu"),
            shapes=shapes or {},
            example_shapes=example_shapes or {},
            options=CompileOptions(int(threads or 1), (precision or self.default_precision) == "relaxed"),
            links_shared_library=shared,
        )

    def _list_entry_points(self) -> dict[str, Program]:
        """Return what `compile()` runs, under its signature's key if it has one, and then the other signatures."""
        main, signatures = self.program, self.program.signatures
        programs = {key: self.select_signature(key).program for key in signatures}
        for key, program in programs.items():
            if signatures[key].program.operators is main.operators and program.outputs == main.outputs:
                return {key: program} | programs
        others = {key: x for key, x in programs.items() if signatures[key].program.operators is not main.operators}
        return {"" if "main" in others else "main": main} | others

    def select_signature(self, key: str) -> Model:
        """Return the model that a signature runs, whose inputs and outputs have the signature's names."""
        if key not in self.signatures:
            raise InputError(f"the model has no signature {key!r}; its signatures are {list(self.signatures)}")
        return self._create_signature_model(key)

    def _create_signature_model(self, key: str) -> Model:
        return self.derive(create_signature_program(self.program.signatures[key]), Model.select_signature, key)

    def with_outputs(self, tensors: Sequence[int]) -> Model:
        """Return this model with other outputs, given as indices into `program.tensors`."""
        program, outputs = self.program, tuple(tensors)
        computed = {*program.inputs, *(tensor for operator in program.operators for tensor in operator.outputs)}
        for tensor in outputs:
            is_constant = 0 <= tensor < len(program.tensors) and program.tensors[tensor].data is not None
            if tensor not in computed and not is_constant:
                raise InputError(f"tensor {tensor} is not an input, a constant or a result of the model")
        return self.derive(dataclasses.replace(program, outputs=outputs), Model.with_outputs, outputs)

    def derive(self, program: Program, method: Callable[..., Model], argument: object) -> Model:
        """Return a model that shares this one's weights. `method(self, argument)` must create it again."""
        cache_id = self.cache_id and f"{self.cache_id} {method.__name__} {argument!r}"
        return Model(program, (method, (self, argument)), cache_id, self.weight_stores)

    def __repr__(self) -> str:
        return f"<nnjit.Model from {[x.name for x in self.inputs]} to {[x.name for x in self.outputs]}>"

    def __reduce__(self) -> tuple[Any, ...]:
        if self._reduce_value is None:
            raise TypeError("cannot pickle a Model that was constructed directly from a Program")
        return self._reduce_value


def _list_strings(value: object, parameter: str) -> list[str]:
    items: list[Any] = list(value) if isinstance(value, list | tuple) else [value]
    if not items or not all(isinstance(item, str) for item in items):
        raise InputError(f"{parameter} must be a string or a non-empty list of strings, not {value!r}")
    return items


def describe_interface(program: Program) -> Interface:
    inputs, outputs = (tuple([program.tensors[t] for t in side]) for side in (program.inputs, program.outputs))
    return Interface(inputs, outputs, program.inputs, program.outputs)


def create_signature_program(signature: Signature) -> Program:
    """Keep the subgraph's order of inputs and outputs, and give each the signature's name."""
    program, tensors = signature.program, list(signature.program.tensors)
    for name, tensor in (*signature.outputs.items(), *signature.inputs.items()):
        tensors[tensor] = dataclasses.replace(program.tensors[tensor], name=name, alias=program.tensors[tensor].name)
    positions = {tensor: position for position, tensor in enumerate(program.outputs)}
    operators, outputs = list(program.operators), []
    for name, tensor in sorted(signature.outputs.items(), key=lambda item: positions.get(item[1], len(positions))):
        if tensors[tensor].name != name:  # the tensor has several names
            tensors.append(dataclasses.replace(tensors[tensor], name=name, data=None))
            operators.append(Operator("IDENTITY", len(operators), (tensor,), (len(tensors) - 1,), _lower_identity))
            tensor = len(tensors) - 1
        outputs.append(tensor)
    return dataclasses.replace(program, tensors=tensors, operators=operators, outputs=tuple(outputs))


def _lower_identity(tracer: object, inputs: list[Any]) -> list[Any]:
    return inputs
