"""Base classes of the argument that a registered operator function receives."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from nnjit.ir import Array, Dim, Value
from nnjit.ir.program import Host, Tracer
from nnjit.ops.quantization import QuantizedType, Tensor
from nnjit.support.errors import InvalidModelError


class BaseNode[Key](ABC):
    """An operator that is being lowered. A `Key` identifies one of its inputs."""

    def __init__(self, tracer: Tracer, values: Sequence[Value | None]) -> None:
        self.tracer = tracer
        self.require = tracer.require
        self._values = values

    @property
    @abstractmethod
    def outputs(self) -> list[QuantizedType]:
        """The declared element type of each output."""

    @property
    def output(self) -> QuantizedType:
        return self.outputs[0]

    @abstractmethod
    def get_optional_input(self, key: Key) -> Tensor | None:
        """Return an input, or None if the model omits it."""

    @abstractmethod
    def describe_input(self, key: Key) -> str:
        """Name an input for an error message."""

    def get_input(self, key: Key) -> Tensor:
        tensor = self.get_optional_input(key)
        if tensor is None:
            raise InvalidModelError(f"{self.describe_input(key)} is required, but is omitted")
        return tensor

    def read_integers(self, key: Key) -> list[int]:
        """Return the flattened elements of a parameter such as axes. The code is specialised on them."""
        return list(self._get_integers(key).read().ravel().tolist())

    def read_integer(self, key: Key) -> int:
        self._check_one_element(key)
        return self.read_integers(key)[0]

    def read_sizes(self, key: Key) -> list[Dim]:
        """Like `read_integers`, for sizes and offsets. Those that are computed at run time are symbolic."""
        return self.tracer.read_sizes(self._get_integers(key))

    def read_size(self, key: Key) -> Dim:
        self._check_one_element(key)
        return self.read_sizes(key)[0]

    def _get_integers(self, key: Key) -> Value:
        value = self.get_input(key).value
        if value.dtype.kind not in "iu":
            raise InvalidModelError(f"{self.describe_input(key)} must have an integer type, not {value.dtype}")
        return value

    def _check_one_element(self, key: Key) -> None:
        if (size := self.get_input(key).value.size) != 1:
            raise InvalidModelError(f"{self.describe_input(key)} must have 1 element, not {size}")


class BaseHostNode:
    """An operator that is being run in Python."""

    def __init__(self, host: Host, arrays: Sequence[Array | None]) -> None:
        self.host = host
        self.arrays = arrays

    @property
    def inputs(self) -> list[Array]:
        """All inputs. None of them may be omitted."""
        for index, array in enumerate(self.arrays):
            if array is None:
                raise InvalidModelError(f"input {index} is required, but is omitted")
        return [array for array in self.arrays if array is not None]
