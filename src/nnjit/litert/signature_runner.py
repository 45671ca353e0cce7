"""A drop-in replacement for the SignatureRunner of LiteRT's Interpreter."""

from typing import TYPE_CHECKING, Any

import numpy as np

from nnjit.ir import Array
from nnjit.litert.details import get_array_dtype
from nnjit.litert.errors import make_value_error

if TYPE_CHECKING:
    from nnjit.litert.interpreter import Interpreter

_MIN_SHARED_BYTES = 64 << 10
"""The interpreter shares a larger input or result with the caller. It keeps a copy of a smaller one, as LiteRT does."""


class SignatureRunner:
    """Runs one signature on arrays passed by name, and resizes its inputs to their shapes."""

    def __init__(self, interpreter: Interpreter | None = None, signature_key: str | None = None) -> None:
        if interpreter is None:
            raise make_value_error("interpreter must be an Interpreter, not None")
        signatures = interpreter._get_full_signature_list()
        if signature_key is None or signature_key not in signatures:
            raise make_value_error(f"signature_key must be one of {list(signatures)}, not {signature_key!r}")
        # The attribute names are LiteRT's: quantization tools read `_subgraph_index`.
        self._interpreter = interpreter
        self._subgraph_index = interpreter._nnjit_session.model.signatures[signature_key].subgraph
        self._inputs = signatures[signature_key]["inputs"]
        self._outputs = signatures[signature_key]["outputs"].items()
        self._session = interpreter._nnjit_session
        self._subgraph = self._session.subgraphs[self._subgraph_index]

    def __call__(self, /, **inputs: Any) -> dict[str, Any]:
        session, subgraph = self._session, self._subgraph
        if inputs.keys() != self._inputs.keys():
            raise make_value_error(f"the signature's inputs are {list(self._inputs)}, not {list(inputs)}")
        remaining: dict[int, Array] = {}
        for name, tensor in self._inputs.items():
            value, buffer = inputs[name], subgraph.input_slots.get(tensor)
            is_small = type(value) is np.ndarray and value.nbytes < _MIN_SHARED_BYTES
            if buffer is not None and is_small and subgraph.try_copy_into(buffer, value):
                subgraph.are_inputs_modified = True
            else:
                remaining[tensor] = subgraph.convert_value(tensor, value)
        if remaining or not subgraph.is_allocated:
            self._resize_and_set_inputs(remaining)
        session.invoke(subgraph)
        outputs, uncopied = {}, dict(subgraph.result_indices)
        for name, tensor in self._outputs:
            index = uncopied.pop(tensor, None)  # a tensor with two names must give two arrays
            if index is None or not (result := subgraph.results[index]).ndim:
                outputs[name] = subgraph.read_tensor(tensor)
            else:
                outputs[name] = result if result.nbytes >= _MIN_SHARED_BYTES else subgraph.copy_array(result)
        return outputs

    def _resize_and_set_inputs(self, arrays: dict[int, Array]) -> None:
        session, subgraph = self._session, self._subgraph
        for tensor, array in arrays.items():
            subgraph.resize(tensor, array.shape, strict=False)
        if not subgraph.is_allocated:
            for tensor in arrays:
                subgraph.borrowed_inputs.pop(tensor, None)  # allocation would copy the old contents
            session.allocate(subgraph)
        shared = {}
        for tensor, array in arrays.items():
            is_large = array.nbytes >= _MIN_SHARED_BYTES and not array.dtype.hasobject
            has_dtype = is_large and array.dtype == get_array_dtype(subgraph.record.tensors[tensor])
            if has_dtype and tensor in subgraph.record.inputs and not session.live_views:
                shared[tensor] = array
            else:
                subgraph.write_tensor(tensor, array)
        if shared:
            subgraph.borrow_inputs(shared)

    def get_input_details(self) -> dict[str, dict[str, Any]]:
        get_details = self._interpreter._get_tensor_details
        return {name: get_details(tensor, self._subgraph_index) for name, tensor in self._inputs.items()}

    def get_output_details(self) -> dict[str, dict[str, Any]]:
        get_details = self._interpreter._get_tensor_details
        return {name: get_details(tensor, self._subgraph_index) for name, tensor in self._outputs}
