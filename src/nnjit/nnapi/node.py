"""The argument of a registered NNAPI operation function.

An input is identified by its parameter name in the operation's signature, or by its position.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from nnjit import prims
from nnjit.frontend.node import BaseHostNode, BaseNode
from nnjit.ir import FLOAT16, FLOAT32, INT32, Array, DType, Value, constant
from nnjit.ir.program import Host, Program, Quantization, Tracer
from nnjit.nnapi.enums import FuseCode, OperandType
from nnjit.nnapi.graph import Operand, Operation
from nnjit.nnapi.validation.signature import Overload
from nnjit.nnapi.validation.signatures import SIGNATURES
from nnjit.ops.quantization import Activation, QuantizedType, Tensor
from nnjit.support.errors import InvalidModelError

type InputKey = str | int


def get_quantization(operand: Operand) -> Quantization | None:
    if channels := operand.channels:
        return Quantization(channels.scales, (0,) * len(channels.scales), channels.dim)
    return Quantization((operand.scale,), (operand.zero_point,)) if operand.scale else None


@dataclass(frozen=True)
class OperatorContext:
    """An operation with its operands, and the models that it refers to."""

    operation: Operation
    params: Overload
    """The signature parameter of each input."""
    inputs: Sequence[Operand]
    outputs: Sequence[Operand]
    programs: Mapping[int, Program]
    """The referenced models, by input position."""

    @cached_property
    def positions(self) -> dict[str, int]:
        return {param.name: position for position, param in enumerate(self.params)}

    def find_position(self, key: InputKey) -> int | None:
        """Return the position of an input, or None if the operation's overload does not have it."""
        if isinstance(key, str):
            return self.positions.get(key)
        return key if key < len(self.params) else None

    def describe_input(self, position: int) -> str:
        return f"input {position} ({self.params[position].name}, {self.inputs[position]})"


class Node(BaseNode[InputKey]):
    """An operation that is being lowered. Its types and counts are valid, and no required input is omitted."""

    def __init__(
        self, context: OperatorContext, tracer: Tracer, values: Sequence[Value | None], keeps_float16: bool
    ) -> None:
        super().__init__(tracer, values)
        self.context = context
        self.name = context.operation.type.name
        self._keeps_float16 = keeps_float16

    def describe_input(self, key: InputKey) -> str:
        return self.context.describe_input(self._get_position(key))

    def has_input(self, key: InputKey) -> bool:
        """Return whether the operation's overload has the input, and the input has a value."""
        position = self.context.find_position(key)
        return position is not None and self._values[position] is not None

    def get_operand(self, key: InputKey) -> Operand:
        """Return the declaration of an input."""
        return self.context.inputs[self._get_position(key)]

    def get_optional_input(self, key: InputKey) -> Tensor | None:
        """Return an input, or its default if this overload ends before it. A scalar has shape `()`."""
        position = self.context.find_position(key)
        if position is None:
            default = SIGNATURES[self.context.operation.type].defaults.get(str(key))
            return None if default is None else Tensor(constant(default, INT32))
        value, operand = self._values[position], self.context.inputs[position]
        if value is None:
            return None
        is_bias = self.context.params[position].name.endswith("bias")
        quantization = get_quantization(operand) if is_bias else _get_effective_quantization(operand)
        dtype = self._get_compute_type(value.dtype)
        return Tensor(value if dtype == value.dtype else value.cast(dtype), quantization)

    def get_repeated_inputs(self, name: str) -> list[Tensor]:
        """Return all inputs of the repeated parameter `name`."""
        return [self.get_input(position) for position, param in enumerate(self.context.params) if param.name == name]

    def read_float(self, key: InputKey) -> float:
        return float(self.get_input(key).value.read().item())

    def read_bool(self, key: InputKey) -> bool:
        return bool(self.get_input(key).value.read().item())

    @property
    def activation(self) -> Activation:
        """The fused activation. Recurrent operations use other codes, which they read with `read_integer`."""
        code = self.read_integer("activation")
        try:
            return Activation[FuseCode(code).name]
        except ValueError:
            raise InvalidModelError(f"activation must be a FuseCode, 0 to 3, not {code}") from None

    def get_nhwc_input(self, key: InputKey = 0) -> Tensor:
        """Return an input of rank 4 as NHWC, transposing it if the operation's layout is NCHW."""
        tensor = self.get_input(key)
        if tensor.rank != 4:
            raise InvalidModelError(f"{self.describe_input(key)} must have rank 4, not shape {list(tensor.shape)}")
        if self.read_bool("nchw"):
            return Tensor(prims.transpose(tensor.value, (0, 2, 3, 1)), tensor.quantization)
        return tensor

    def restore_layout(self, image: Value | Tensor) -> Value:
        """Convert an NHWC result to the operation's layout."""
        value = image.value if isinstance(image, Tensor) else image
        return prims.transpose(value, (0, 3, 1, 2)) if self.read_bool("nchw") else value

    @property
    def outputs(self) -> list[QuantizedType]:
        return [
            QuantizedType(self._get_compute_type(x.dtype), _get_effective_quantization(x)) for x in self.context.outputs
        ]

    def _get_position(self, key: InputKey) -> int:
        position = self.context.find_position(key)
        assert position is not None, f"this overload of {self.name} has no input {key!r}"
        return position

    def _get_compute_type(self, dtype: DType) -> DType:
        return FLOAT32 if dtype == FLOAT16 and not self._keeps_float16 else dtype


def _get_effective_quantization(operand: Operand) -> Quantization | None:
    """Return the quantisation that affects arithmetic. The scale of a TENSOR_INT32 applies only to a bias."""
    return None if operand.type == OperandType.TENSOR_INT32 else get_quantization(operand)


class HostNode(BaseHostNode):
    """An operation that is being run in Python. Its `arrays` exclude the MODEL operands."""

    def __init__(self, context: OperatorContext, host: Host, arrays: Sequence[Array | None]) -> None:
        super().__init__(host, [array for position, array in enumerate(arrays) if position not in context.programs])
        self.context = context
