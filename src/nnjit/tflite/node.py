"""The argument of a registered .tflite operator function."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from nnjit import prims
from nnjit.frontend.node import BaseHostNode, BaseNode
from nnjit.ir import FLOAT32, INT32, Array, Shape, Value, constant
from nnjit.ir.program import BoundedDynamicResult, Host, Program, TensorInfo, Tracer
from nnjit.ops.blockwise import Blocks
from nnjit.ops.quantization import Activation, QuantizedType, Tensor
from nnjit.support.errors import InvalidModelError, UnsupportedError
from nnjit.tflite import flexbuffer
from nnjit.tflite.records import OMITTED, BlockwiseRecord, OperatorRecord, TensorRecord

_ACTIVATIONS = {"RELU": Activation.RELU, "RELU_N1_TO_1": Activation.RELU1, "RELU6": Activation.RELU6}


@dataclass(frozen=True)
class OperatorContext:
    """An operator with its subgraph's tensors, and the subgraphs that it calls."""

    operator: OperatorRecord
    subgraph: int
    records: Sequence[TensorRecord]
    tensors: Sequence[TensorInfo] | Mapping[int, TensorInfo]
    variables: frozenset[int]
    """The subgraph's variable tensors, which keep their values between runs."""
    programs: Mapping[int, Program]
    """The subgraphs that the operator's options name."""
    resource_ids: Mapping[tuple[str, str], int]
    """The id of each resource variable in the model, by container and name."""
    matmul_weight_ids: frozenset[int] = frozenset()
    """The `id` of each buffer that is the weights of a FULLY_CONNECTED."""


def get_variable_key(subgraph: int, tensor: int) -> Hashable:
    """Return the key of a variable tensor in a compiled model's state."""
    return "tensor", subgraph, tensor


def make_initial_value(variable: TensorInfo) -> Array:
    """Return zeros. For int8 only, LiteRT starts from the zero point instead."""
    fill = variable.quantization.zero_point if variable.quantization and variable.dtype == np.int8 else 0
    return np.full(variable.default_shape or (), np.array(fill).astype(variable.dtype))


class _DeclaredOperator:
    """The static properties of an operator: its options and its declared types."""

    def __init__(self, context: OperatorContext) -> None:
        self.context = context
        self.name = context.operator.name
        self.options: Any = context.operator.options
        self.input_count = len(context.operator.inputs)

    @property
    def outputs(self) -> list[QuantizedType]:
        return [self._get_quantized_type(tensor) for tensor in self.context.operator.outputs]

    @property
    def intermediates(self) -> list[QuantizedType]:
        return [self._get_quantized_type(tensor) for tensor in self.context.operator.intermediates]

    def get_input_type(self, position: int) -> str:
        """Return the schema's type name, which distinguishes int4 from the int8 dtype that holds it."""
        return self.context.records[self.context.operator.inputs[position]].type

    def get_output_type(self, position: int = 0) -> str:
        return self.context.records[self.context.operator.outputs[position]].type

    def get_saved_output_shape(self, position: int = 0) -> Shape:
        """Return the output shape stored in the file. It is stale once an input is resized."""
        return self.context.records[self.context.operator.outputs[position]].shape

    def get_declared_output_shape(self) -> tuple[int | None, ...]:
        """Return the first output's shape, with None for each dynamic size."""
        return self.context.tensors[self.context.operator.outputs[0]].shape or ()

    @property
    def activation(self) -> Activation:
        """The fused activation as a clamp. TANH and SIGN_BIT map to NONE, as in most of LiteRT's kernels."""
        return _ACTIVATIONS.get(self.options.fused_activation_function, Activation.NONE)

    @property
    def custom_bytes(self) -> bytes:
        return self.context.operator.custom_options

    @cached_property
    def custom_options(self) -> dict[str, Any]:
        """A custom operator's options, decoded from a FlexBuffers map."""
        return flexbuffer.read_map(self.custom_bytes)

    def get_custom_size(self, key: str, default: int | None = None) -> int:
        size = self.custom_options.get(key, default)
        if not isinstance(size, int) or not 0 < size < 2**31:
            raise InvalidModelError(f"option {key!r} must be a positive int32, not {size!r}")
        return size

    def get_custom_number(self, key: str, default: float | None = None, allow_infinity: bool = False) -> float:
        number = self.custom_options.get(key, default)
        if not isinstance(number, int | float) or math.isnan(number) or (math.isinf(number) and not allow_infinity):
            raise InvalidModelError(
                f"option {key!r} must be a{'' if allow_infinity else ' finite'} number, not {number!r}"
            )
        return number

    def _get_quantized_type(self, tensor: int) -> QuantizedType:
        info = self.context.tensors[tensor]
        return QuantizedType(info.dtype, info.quantization)


class Node(_DeclaredOperator, BaseNode[int]):
    """An operator that is being lowered. A variable input has its current value from the state."""

    def __init__(self, context: OperatorContext, tracer: Tracer, values: Sequence[Value | None]) -> None:
        _DeclaredOperator.__init__(self, context)
        BaseNode.__init__(self, tracer, values)

    def describe_input(self, position: int) -> str:
        return f"input {position}"

    @property
    def inputs(self) -> list[Tensor]:
        """All inputs. None of them may be omitted."""
        return [self.get_input(position) for position in range(self.input_count)]

    def get_optional_input(self, position: int) -> Tensor | None:
        """Return an input, or None if it is omitted or `position` is past the last input."""
        index = self.context.operator.inputs[position] if position < self.input_count else OMITTED
        if index == OMITTED:
            return None
        info, value = self.context.tensors[index], self._values[position]
        if index in self.context.variables:
            value = self.tracer.get_state(self._get_variable_key(index), make_initial_value(info))
        if value is None:
            return None
        quantization = info.quantization
        if quantization and quantization.per_channel:
            axis, count = quantization.axis, len(quantization.scales)
            if value.shape[axis : axis + 1] != (count,):
                raise InvalidModelError(f"{info.name!r} has {count} scales for axis {axis} of {list(value.shape)}")
        return Tensor(value, quantization)

    def get_blocks(self, position: int) -> Blocks | None:
        """Return the blockwise quantisation of an input, or None if it has none."""
        record = self.context.records[self.context.operator.inputs[position]].quantization
        if not isinstance(record, BlockwiseRecord):
            return None
        shape = self.get_input(position).shape
        sizes = record.block_shape or (*[1] * (len(shape) - 1), record.block_size)
        if len(sizes) != len(shape) or min(sizes) < 1 or (not record.block_shape and shape[-1] % sizes[-1]):
            raise InvalidModelError(
                f"block shape {list(sizes)} does not divide shape {list(shape)} of input {position}"
            )
        scales = self._expand_block_parameter(record.scales, shape, sizes).cast(FLOAT32)
        zero_points = (
            None if record.zero_points == OMITTED else self._expand_block_parameter(record.zero_points, shape, sizes)
        )
        return Blocks(scales, zero_points, max(1, min(sizes[-1], shape[-1])))

    def is_matmul_weights(self, position: int) -> bool:
        """Return whether an input's buffer is also the weights of a FULLY_CONNECTED, in any subgraph."""
        return id(self.context.records[self.context.operator.inputs[position]].data) in self.context.matmul_weight_ids

    def update_state(self, position: int, value: Value) -> None:
        """Store the next value of a variable input. For any other input this has no effect."""
        index, current = self.context.operator.inputs[position], self.get_input(position)
        if value.dtype != current.dtype:
            raise InvalidModelError(f"state input {position} must be {value.dtype}, not {current.dtype}")
        if index in self.context.variables:
            self.tracer.set_state(self._get_variable_key(index), prims.reshape(value, current.shape))

    def write_variable(self, tensor: int, result: Value | BoundedDynamicResult) -> None:
        """Store the result of an operator whose output is a variable tensor."""
        info = self.context.tensors[tensor]
        if isinstance(result, BoundedDynamicResult) or result.shape != info.default_shape:
            raise UnsupportedError(
                f"variable tensor {info.name!r} must keep its shape {list(info.default_shape or ())}"
            )
        self.tracer.set_state(self._get_variable_key(tensor), result)

    def _get_variable_key(self, tensor: int) -> Hashable:
        return get_variable_key(self.context.subgraph, tensor)

    def _expand_block_parameter(self, tensor: int, shape: Shape, sizes: Shape) -> Value:
        """Return the scales or zero points in `tensor`, repeated so that only the last axis remains blocked."""
        info = self.context.tensors[tensor]
        if info.data is None or info.dtype.kind not in "iuf":
            raise InvalidModelError(f"blockwise quantisation parameter {info.name!r} must be a numeric constant")
        grid, stored = tuple(-(-length // size) for length, size in zip(shape, sizes, strict=True)), constant(info.data)
        parameter = prims.reshape(stored, grid) if stored.size == math.prod(grid) else prims.broadcast_to(stored, grid)
        for axis, size in enumerate(sizes[:-1]):
            if size > 1 and parameter.size:
                parameter = prims.gather(parameter, constant(np.arange(shape[axis]) // size, INT32), axis)
        return parameter if parameter.size else prims.full((*shape[:-1], grid[-1]), 0, parameter.dtype)


class HostNode(_DeclaredOperator, BaseHostNode):
    """An operator that is being run in Python."""

    def __init__(self, context: OperatorContext, host: Host, arrays: Sequence[Array | None]) -> None:
        _DeclaredOperator.__init__(self, context)
        BaseHostNode.__init__(self, host, arrays)
