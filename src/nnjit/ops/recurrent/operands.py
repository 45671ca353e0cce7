"""Shape helpers for the operands of recurrent layers."""

import math

from nnjit import prims
from nnjit.ir import Shape, Value
from nnjit.ops.quantization import Tensor
from nnjit.ops.validation import check_shape
from nnjit.support.errors import InvalidModelError


def get_matrix_shape(name: str, tensor: Tensor) -> tuple[int, int]:
    if tensor.rank != 2 or not tensor.value.size:
        raise InvalidModelError(f"{name} must be a non-empty matrix, but has shape {list(tensor.shape)}")
    return tensor.shape[0], tensor.shape[1]


def reshape_state(name: str, state: Tensor, shape: Shape) -> Value:
    """Reshape `state` to `shape`. Converters store a state with any shape of the right size."""
    if state.value.size != math.prod(shape):
        check_shape(state, name, *shape)
    return prims.reshape(state.value, shape)
