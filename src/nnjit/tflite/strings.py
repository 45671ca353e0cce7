"""Runs operators that move or compare strings, by mapping the strings to int32 ids."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from nnjit.ir import INT32, Array, Value
from nnjit.ir.program import BoundedDynamicResult, Host, Operator, Program, Tracer
from nnjit.support.errors import Error
from nnjit.tflite.node import OperatorContext
from nnjit.tflite.records import OMITTED

Lower = Callable[[Tracer, list[Value | None]], Sequence[Value | BoundedDynamicResult]]


class StringOperatorAdapter:
    """Constant strings get their ids once, since a vocabulary is far larger than the part that one run uses."""

    def __init__(self, context: OperatorContext, index: int, make_lower: Callable[[OperatorContext], Lower]) -> None:
        record = context.operator
        infos = {tensor: context.tensors[tensor] for tensor in record.inputs + record.outputs if tensor != OMITTED}
        id_infos = {
            tensor: dataclasses.replace(x, dtype=INT32) if x.dtype.hasobject else x for tensor, x in infos.items()
        }
        count = len(record.inputs)
        inputs, outputs = tuple(range(count)), tuple(range(count, count + len(record.outputs)))
        lower = make_lower(dataclasses.replace(context, tensors=id_infos))
        self._operator = Operator(record.name, index, inputs, outputs, lower=lower)
        placeholder = next(iter(id_infos.values()))  # Declares an omitted input.
        declared = [id_infos.get(tensor, placeholder) for tensor in record.inputs + record.outputs]
        self._program = Program(declared, [self._operator], inputs, outputs)
        self._is_string_output = [infos[tensor].dtype.hasobject for tensor in record.outputs]

        self._ids = {b"": 0}  # Id 0 is the empty string, so zero fill produces empty strings.
        self._constants: dict[int, tuple[Array, Array]] = {}  # Maps id(array) to the strings and their ids.
        for data in (
            np.asarray(info.data) for info in infos.values() if info.data is not None and info.dtype.hasobject
        ):
            ids = [self._ids.setdefault(item, len(self._ids)) for item in data.flat]
            self._constants[id(data)] = data, np.array(ids, INT32).reshape(data.shape)
        self._strings = list(self._ids)

    def run(self, host: Host, arrays: list[Array | None]) -> list[Array]:
        constant_ids, constant_count = self._ids, len(self._ids)
        runtime_ids: dict[bytes, int] = {}

        def encode(array: Array | None) -> Array | None:
            if array is None or not array.dtype.hasobject:
                return array
            if id(array) in self._constants:
                return self._constants[id(array)][1]
            ids = [
                constant_ids[x] if x in constant_ids else runtime_ids.setdefault(x, constant_count + len(runtime_ids))
                for x in array.flat
            ]
            return np.array(ids, INT32).reshape(array.shape)

        try:
            results = host.call(self._program, [encode(array) for array in arrays])
        except Error as error:  # The runtime adds the operator's name again.
            error.args = (error.args[0].removeprefix(f"{self._operator}: "),)
            raise
        runtime_strings = list(runtime_ids)

        def decode(ids: Array) -> Array:
            strings = [
                self._strings[string_id] if string_id < constant_count else runtime_strings[string_id - constant_count]
                for string_id in ids.ravel().tolist()
            ]
            return np.array(strings, object).reshape(ids.shape)

        return [decode(x) if is_string else x for x, is_string in zip(results, self._is_string_output, strict=True)]
