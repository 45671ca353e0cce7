"""Decodes custom operator options, which are usually a FlexBuffers map."""

import struct
from typing import Any

from nnjit.support.errors import InvalidModelError

# The library does not validate its input, so damaged data can raise any of these.
_DECODING_ERRORS = (ArithmeticError, AssertionError, LookupError, RecursionError, TypeError, ValueError, struct.error)


def read_map(data: bytes) -> dict[str, Any]:
    """Decode a FlexBuffers map into Python values. Empty `data` is an empty map."""
    from flatbuffers import flexbuffers  # Few models need it, and the import is slow.

    if not data:
        return {}
    try:
        options = _BoundedDecoder(len(data)).decode(flexbuffers.GetRoot(data))
    except _DECODING_ERRORS:
        options = None
    if not isinstance(options, dict):
        raise InvalidModelError("custom options are not a FlexBuffers map")
    return options


class _BoundedDecoder:
    """Converts references to values within a size budget, since containers may alias or contain themselves."""

    def __init__(self, size: int) -> None:
        self._budget = 8 * size

    def decode(self, reference: Any) -> Any:
        if reference.IsMap:
            entries = reference.AsMap
            return dict(zip(self._decode_vector(entries.Keys), self._decode_vector(entries.Values), strict=True))
        if reference.IsVector:
            return self._decode_vector(reference.AsVector)
        if reference.IsTypedVector:
            return self._decode_vector(reference.AsTypedVector)
        value = reference.Value
        if isinstance(value, str | bytes | bytearray):
            self._consume_budget(len(value))
        return value

    def _decode_vector(self, vector: Any) -> list[Any]:
        self._consume_budget(len(vector))
        return [self.decode(vector[index]) for index in range(len(vector))]

    def _consume_budget(self, cost: int) -> None:
        self._budget -= cost
        if self._budget < 0:
            raise OverflowError
