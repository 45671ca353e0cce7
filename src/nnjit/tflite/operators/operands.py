"""Operand type checks that elementwise operators and reductions share."""

from nnjit.ops.quantization import Tensor
from nnjit.support.errors import InvalidModelError
from nnjit.tflite.node import Node


def get_same_type_inputs(node: Node, first: int = 0) -> list[Tensor]:
    """Return the inputs from position `first` on, which must have the same type."""
    tensors = node.inputs[first:]
    if len({x.dtype for x in tensors}) > 1:
        raise InvalidModelError(f"inputs must have the same type, not {' and '.join(str(x.dtype) for x in tensors)}")
    return tensors


def get_input_of_output_type(node: Node) -> Tensor:
    """Return input 0, which must have the output's type."""
    x = node.get_input(0)
    if x.dtype != node.output.dtype:
        raise InvalidModelError(f"output must have the input's type {x.dtype}, not {node.output.dtype}")
    return x


def get_binary_inputs(node: Node) -> tuple[Tensor, Tensor]:
    """Return inputs 0 and 1, which must have the output's type."""
    return get_input_of_output_type(node), get_same_type_inputs(node)[1]
