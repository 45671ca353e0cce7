"""Matches a caller's arrays and shapes to a model's inputs and outputs."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from nnjit.ir import Array
from nnjit.ir.program import TensorInfo
from nnjit.support.errors import InputError

type InputArrays = Mapping[Any, Array | None] | Sequence[Array | None]
type OutputArrays = Mapping[Any, Array] | Sequence[Array]


class TensorIndex:
    """Finds an input or an output by its position, its name or its alias."""

    def __init__(self, tensors: Sequence[TensorInfo], kind: str) -> None:
        self.tensors, self._kind = tensors, kind
        by_name, by_alias = defaultdict[object, list[int]](list), defaultdict[object, list[int]](list)
        for position, info in enumerate(tensors):
            by_name[position].append(position)
            by_name[info.name].append(position)
            by_alias[info.alias or position].append(position)
        self._positions = {**by_alias, **by_name}
        self._last_keys: Sequence[object] = range(len(tensors))  # of the last mapping, by position

    def find_position(self, key: object) -> int:
        positions = self._positions.get(key)
        if not positions:
            names = [info.name for info in self.tensors]
            raise InputError(f"the model has no {self._kind} {key!r}; its {self._kind}s are {names}")
        if len(positions) > 1:
            raise InputError(f"{self._kind}s {positions} are all named {key!r}; pass them by position")
        return positions[0]

    def arrange(self, arrays: Sequence[object], keyed: Iterable[tuple[object, object]] = ()) -> Sequence[object]:
        """Return one item for each tensor. `arrays` has the first ones."""
        count = len(self.tensors)
        if len(arrays) > count:
            raise InputError(f"the model has {count} {self._kind}(s), but {len(arrays)} were given")
        arrays_by_position = dict(enumerate(arrays))
        for key, array in keyed:
            if (position := self.find_position(key)) in arrays_by_position:
                raise InputError(f"{self._kind} {key!r} was given twice")
            arrays_by_position[position] = array
        if len(arrays_by_position) < count:
            missing = [f"{n} ({info.name!r})" for n, info in enumerate(self.tensors) if n not in arrays_by_position]
            raise InputError(f"no array was given for {self._kind} {', '.join(missing)}")
        return [arrays_by_position[position] for position in range(count)]

    def arrange_collection(self, arrays: Any) -> tuple[object, ...]:
        """Return one item for each tensor. A list, or a dict with the same keys as the last one, is fastest."""
        if type(arrays) is dict:
            try:
                if len(arrays) == len(keys := self._last_keys):
                    return tuple([arrays[key] for key in keys])
            except KeyError:
                pass
        elif isinstance(arrays, (list, tuple)):
            return tuple(arrays if len(arrays) == len(self.tensors) else self.arrange(arrays))
        if not isinstance(arrays, Mapping):
            raise InputError(f"{self._kind}s must be a mapping or a list of arrays, not a {type(arrays).__name__}")
        self._last_keys = keys = self.arrange((), zip(arrays, arrays, strict=True))
        return tuple([arrays[key] for key in keys])

    def describe(self, position: int) -> str:
        return f"{self._kind} {position} ({self.tensors[position].name!r})"


class ArrayBinder:
    def __init__(self, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo], is_resizable: bool = False) -> None:
        self.inputs, self.outputs = TensorIndex(inputs, "input"), TensorIndex(outputs, "output")
        self._is_resizable = is_resizable

    def bind_inputs(self, arrays: Sequence[object], named: Mapping[str, object]) -> list[Array | None]:
        """Return one checked array, or None, for each input."""
        return [self._check_input(*item) for item in enumerate(self.inputs.arrange(arrays, named.items()))]

    def bind_outputs(self, arrays: Sequence[object]) -> list[Array]:
        return [self._check_output(*item) for item in enumerate(arrays)]

    def _check_input(self, position: int, array: object) -> Array | None:
        info = self.inputs.tensors[position]
        if array is None:
            return None
        if type(array) is not np.ndarray:
            if not isinstance(array, np.ndarray | np.generic):
                subject = self.inputs.describe(position)
                raise InputError(f"{subject} must be a NumPy array of {info.dtype}, not a {type(array).__name__}")
            array = np.asarray(array)
        if info.dtype.kind == "O" and array.dtype.kind in "OSU":
            array = _encode_strings(self.inputs.describe(position), array)
        if array.dtype != info.dtype:
            raise InputError(f"{self.inputs.describe(position)} must have dtype {info.dtype}, not {array.dtype}")
        shape, actual = info.shape, array.shape
        if shape is None or actual == shape or self._is_resizable:
            return array
        if len(shape) != len(actual) or any(size not in (None, n) for size, n in zip(shape, actual, strict=True)):
            raise InputError(f"{self.inputs.describe(position)} must have shape {list(shape)}, not {list(actual)}")
        return array

    def _check_output(self, position: int, array: object) -> Array:
        dtype = self.outputs.tensors[position].dtype
        if not isinstance(array, np.ndarray):
            problem = f"must be a NumPy array of {dtype}, not a {type(array).__name__}"
        elif array.dtype != dtype:
            problem = f"must have dtype {dtype}, not {array.dtype}"
        elif not array.flags.writeable:
            problem = "is read-only"
        elif (
            0 in array.strides
            and any(n > 1 and not step for n, step in zip(array.shape, array.strides, strict=True))
            and array.size
        ):
            problem = f"overlaps itself, with strides {list(array.strides)}"
        else:
            return array
        raise InputError(f"{self.outputs.describe(position)} {problem}")


def reshape_inputs(
    inputs: Sequence[TensorInfo], shapes: Mapping[str | int, Sequence[int | None]]
) -> tuple[TensorInfo, ...]:
    result, index = list(inputs), TensorIndex(inputs if shapes else (), "input")
    for key, shape in shapes.items():
        position = index.find_position(key)
        if not np.iterable(shape) or not all(n is None or (isinstance(n, int | np.integer) and n >= 0) for n in shape):
            raise InputError(f"the shape of input {key!r} must contain only sizes or None, not {shape!r}")
        sizes = tuple(None if size is None else int(size) for size in shape)
        result[position] = dataclasses.replace(inputs[position], shape=sizes)
    return tuple(result)


def _encode_strings(subject: str, array: Array) -> Array:
    items = array.ravel().tolist()
    if not all(isinstance(item, str | bytes) for item in items):
        raise InputError(f"{subject} must contain only str or bytes")
    return np.array([x.encode() if isinstance(x, str) else x for x in items], object).reshape(array.shape)
