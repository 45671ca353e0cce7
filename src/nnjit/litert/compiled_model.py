"""A drop-in replacement for LiteRT's CompiledModel."""

import contextlib
import os
from collections.abc import Buffer, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Self, SupportsIndex, TypedDict

from nnjit.api import compiled
from nnjit.api.loading import load
from nnjit.api.model import Model
from nnjit.litert.arguments import convert_index
from nnjit.litert.environment import Environment
from nnjit.litert.errors import add_exception_base, make_runtime_error, make_type_error, make_value_error
from nnjit.litert.options import HardwareAccelerator, Options, convert_options
from nnjit.litert.signature import Signature, SignatureTensor
from nnjit.litert.tensor_buffer import TensorBuffer
from nnjit.runtime.state import State
from nnjit.support.errors import Error

_DEFAULT_SIGNATURE_KEY = "<placeholder signature>"  # LiteRT's, for the main subgraph of a model without signatures


class AcceleratorDelegationMetrics(TypedDict):
    accelerator_name: str
    hardware_type: int
    delegated_node_count: int
    partition_count: int


class DelegationMetrics(TypedDict):
    total_node_count: int
    accelerators: list[AcceleratorDelegationMetrics]


@contextlib.contextmanager
def _raise_runtime_errors() -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise add_exception_base(error, RuntimeError) from error.__cause__


class CompiledModel:
    """Its signatures share their weights and variables. Like LiteRT's, it is not thread-safe."""

    def __init__(self, model: Model, environment: Environment, options: Options | None = None) -> None:
        """Use `from_file` or `from_buffer`."""
        self._environment = environment
        arguments = convert_options(options or Options())
        with _raise_runtime_errors():
            compiled.check_options(**arguments)
        arguments |= {"cache": environment.options.compiler_cache_dir or True, "state": State()}
        models = {key: model.select_signature(key) for key in model.signatures} or {_DEFAULT_SIGNATURE_KEY: model}
        self._signatures = [Signature(key, x, partial(_compile_model, **arguments)) for key, x in models.items()]
        self._signatures_by_index: dict[object, Signature] = dict(enumerate(self._signatures))
        self._signatures_by_key = {"": self._signatures[0]} | {x.key: x for x in self._signatures}

    @classmethod
    def from_file(
        cls,
        model_path: str | os.PathLike[str],
        hardware_accel: HardwareAccelerator | None = None,
        environment: Environment | None = None,
        options: Options | None = None,
    ) -> Self:
        if not isinstance(model_path, str | bytes | os.PathLike):
            raise make_type_error(f"model_path must be a path, not {type(model_path).__name__}")
        try:
            return cls._create(os.fsdecode(model_path), hardware_accel, environment, options)
        except OSError as error:
            raise make_runtime_error(f"cannot read model_path {os.fsdecode(model_path)!r}: {error.strerror}") from error

    @classmethod
    def from_buffer(
        cls,
        model_data: Buffer,
        hardware_accel: HardwareAccelerator | None = None,
        environment: Environment | None = None,
        options: Options | None = None,
    ) -> Self:
        if not isinstance(model_data, Buffer):
            raise make_type_error(f"model_data must be bytes, not {type(model_data).__name__}")
        return cls._create(bytes(model_data), hardware_accel, environment, options)

    @classmethod
    def _create(
        cls,
        source: str | bytes,
        hardware_accel: HardwareAccelerator | None,
        environment: Environment | None,
        options: Options | None,
    ) -> Self:
        if hardware_accel is not None:
            if options is not None:
                raise make_value_error("pass either options or hardware_accel, not both")
            options = Options(hardware_accel)
        environment = environment or Environment.create()
        _ = environment.capsule  # raises if the environment is closed
        with _raise_runtime_errors():
            model = load(source)
        return cls(model, environment, options)

    def close(self) -> None:
        self._signatures, self._signatures_by_index, self._signatures_by_key = [], {}, {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()

    @property
    def environment(self) -> Environment:
        return self._environment

    def get_signature_list(self) -> dict[str, dict[str, list[str]]]:
        return {signature.key: signature.describe() for signature in self._get_signatures()}

    def get_signature_by_index(self, index: SupportsIndex) -> dict[str, Any]:
        signature = self._get_signature_at(index)
        return {"key": signature.key, **signature.describe()}

    def get_num_signatures(self) -> int:
        return len(self._get_signatures())

    def get_signature_index(self, key: str) -> int:
        """Return -1 if there is no such signature. The empty key selects the first one."""
        signatures, signature = self._get_signatures(), self._signatures_by_key.get(_check_string(key, "key"))
        return signatures.index(signature) if signature else -1

    def get_input_tensor_details(self, signature_key: str) -> dict[str, Any]:
        return {x.info.name: x.get_details() for x in self._find_signature(signature_key).inputs}

    @_raise_runtime_errors()
    def get_output_tensor_details(self, signature_key: str) -> dict[str, Any]:
        """A shape that depends on data is that of the last run."""
        return {x.info.name: x.get_details() for x in self._find_signature(signature_key).get_outputs()}

    def get_input_buffer_requirements(
        self, input_index: SupportsIndex, signature_index: SupportsIndex = 0
    ) -> dict[str, Any]:
        inputs = self._get_signature_at(signature_index).inputs
        return inputs[_check_index(input_index, inputs, "input_index")].get_buffer_requirements()

    @_raise_runtime_errors()
    def get_output_buffer_requirements(
        self, output_index: SupportsIndex, signature_index: SupportsIndex = 0
    ) -> dict[str, Any]:
        outputs = self._get_signature_at(signature_index).get_outputs()
        return outputs[_check_index(output_index, outputs, "output_index")].get_buffer_requirements()

    def is_fully_accelerated(self) -> bool:
        """nnjit runs every operator of a model that it has loaded."""
        return bool(self._get_signatures())

    def is_non_cpu_fully_accelerated(self) -> bool:
        return not self._get_signatures()

    def get_delegation_metrics(self) -> DelegationMetrics:
        """Report nnjit as LiteRT's CPU accelerator, with one partition for each signature."""
        signatures = self._get_signatures()
        count = sum(len(signature.model.program.operators) for signature in signatures)
        metrics = AcceleratorDelegationMetrics(
            accelerator_name="CpuAccelerator",
            hardware_type=int(HardwareAccelerator.CPU),
            delegated_node_count=count,
            partition_count=len(signatures),
        )
        return {"total_node_count": count, "accelerators": [metrics]}

    @_raise_runtime_errors()
    def create_input_buffer_by_name(self, signature_key: str, input_name: str) -> TensorBuffer:
        return _find_tensor(self._find_signature(signature_key).inputs, input_name, "input_name").create_buffer()

    @_raise_runtime_errors()
    def create_output_buffer_by_name(self, signature_key: str, output_name: str) -> TensorBuffer:
        outputs = self._find_signature(signature_key).get_outputs()
        return _find_tensor(outputs, output_name, "output_name").create_buffer()

    @_raise_runtime_errors()
    def create_input_buffers(self, signature_index: SupportsIndex) -> list[TensorBuffer]:
        return [tensor.create_buffer() for tensor in self._get_signature_at(signature_index).inputs]

    @_raise_runtime_errors()
    def create_output_buffers(self, signature_index: SupportsIndex) -> list[TensorBuffer]:
        return [tensor.create_buffer() for tensor in self._get_signature_at(signature_index).get_outputs()]

    def resize_input_tensor(
        self,
        input_index: SupportsIndex,
        dims: Sequence[SupportsIndex],
        signature_index: SupportsIndex = 0,
        strict: bool = True,
    ) -> None:
        """With `strict`, only the sizes that the model declares as dynamic may change."""
        shape = tuple(convert_index(size, "each size in dims") for size in dims)
        signature = self._get_signature_at(signature_index)
        if not shape:
            raise make_runtime_error("dims must not be empty")
        signature.resize_input(_check_index(input_index, signature.inputs, "input_index"), shape, strict)

    def resize_input_tensor_by_name(
        self, signature_key: str, input_name: str, dims: Sequence[SupportsIndex], strict: bool = True
    ) -> None:
        try:
            inputs = self._find_signature(signature_key).inputs
            position = inputs.index(_find_tensor(inputs, input_name, "input_name"))
        except Error as error:
            raise add_exception_base(error, ValueError) from None
        self.resize_input_tensor(position, dims, self.get_signature_index(signature_key), strict)

    # Call overhead matters for small models, so the two run methods inline their lookups and their error handling.

    def run_by_name(
        self, signature_key: str, input_map: Mapping[str, TensorBuffer], output_map: Mapping[str, TensorBuffer]
    ) -> None:
        """A buffer that is both an input and an output is updated in place. Names that are unknown are ignored."""
        try:
            try:
                signature = self._signatures_by_key[signature_key]
                inputs = [input_map[name] for name in signature.input_names]
                outputs = [output_map[name] for name in signature.output_names]
            except KeyError:
                signature = self._find_signature(signature_key)
                inputs, outputs = _complete_buffers(signature, input_map, output_map)
            signature.run(inputs, outputs)
        except Error as error:
            raise add_exception_base(error, RuntimeError) from error.__cause__

    def run_by_index(
        self,
        signature_index: SupportsIndex,
        input_buffers: Sequence[TensorBuffer],
        output_buffers: Sequence[TensorBuffer],
    ) -> None:
        signature = self._signatures_by_index.get(signature_index) or self._get_signature_at(signature_index)
        try:
            signature.run([*input_buffers], [*output_buffers])
        except Error as error:
            raise add_exception_base(error, RuntimeError) from error.__cause__

    def _get_signatures(self) -> list[Signature]:
        if not self._signatures:
            raise add_exception_base(make_runtime_error("the CompiledModel is closed"), AttributeError)
        return self._signatures

    def _get_signature_at(self, signature_index: SupportsIndex) -> Signature:
        signatures = self._get_signatures()
        return signatures[_check_index(signature_index, signatures, "signature_index")]

    def _find_signature(self, signature_key: str) -> Signature:
        if (index := self.get_signature_index(signature_key)) < 0:
            keys = [signature.key for signature in self._signatures]
            raise make_runtime_error(f"signature_key must be one of {keys}, not {signature_key!r}")
        return self._signatures[index]


def _compile_model(model: Model, **arguments: Any) -> compiled.CompiledModel:
    result = compiled.CompiledModel(model, is_resizable=True, **arguments)
    if result.backend == "native" and arguments["cache"] is True:
        model.store_interface()
    return result


def _complete_buffers(
    signature: Signature, input_map: Mapping[str, TensorBuffer], output_map: Mapping[str, TensorBuffer]
) -> tuple[list[TensorBuffer], list[TensorBuffer]]:
    if missing := [name for name in signature.output_names if name not in output_map]:
        raise make_runtime_error(f"output_map has no buffer for the outputs {missing} of signature {signature.key!r}")
    inputs = [input_map.get(name) or signature.get_unbound_input(n) for n, name in enumerate(signature.input_names)]
    return inputs, [output_map[name] for name in signature.output_names]


def _find_tensor(tensors: Sequence[SignatureTensor], name: str, parameter: str) -> SignatureTensor:
    names = [tensor.info.name for tensor in tensors]
    if _check_string(name, parameter) not in names:
        raise make_runtime_error(f"{parameter} must be one of {names}, not {name!r}")
    return tensors[names.index(name)]


def _check_index(index: SupportsIndex, items: Sequence[object], parameter: str) -> int:
    if not 0 <= (index := convert_index(index, parameter)) < len(items):
        raise make_runtime_error(f"{parameter} {index} is out of range [0, {len(items)})")
    return index


def _check_string(value: str, parameter: str) -> str:
    if not isinstance(value, str):
        raise make_type_error(f"{parameter} must be a str, not {value!r}")
    return value
