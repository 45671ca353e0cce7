"""The coordinates of the true elements of a mask."""

from dataclasses import dataclass

import numpy as np

from nnjit.ir import BOOL, INT64, Array, TensorType, Value
from nnjit.prims.multi_result import MultiResultPrimitive, apply_multi_result
from nnjit.support.errors import InvalidModelError


@dataclass(frozen=True)
class Nonzero(MultiResultPrimitive):
    """The results are [mask.size, mask.rank] coordinates in row-major order, and the count of rows that are defined."""

    def result_types(self, mask: TensorType) -> tuple[TensorType, ...]:
        if mask.dtype != BOOL:
            raise InvalidModelError(f"mask must be bool, not {mask}")
        return TensorType(INT64, (mask.size, len(mask.shape))), TensorType(INT64, ())

    def evaluate(self, mask: Array) -> list[Array]:
        found = np.argwhere(mask).astype(INT64, copy=False)
        return [np.pad(found, [(0, mask.size - len(found)), (0, 0)]), np.array(len(found), INT64)]


def find_nonzero(mask: Value) -> list[Value]:
    return apply_multi_result(Nonzero(), mask)
