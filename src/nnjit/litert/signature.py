"""One signature of a `litert.CompiledModel`: its current shapes, and its runs on TensorBuffers."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from nnjit.api.compiled import CompiledModel
from nnjit.api.model import Model
from nnjit.ir import DType, Shape, TensorType
from nnjit.ir.program import TensorInfo
from nnjit.ir.value import check_tensor_limits
from nnjit.litert.arguments import check_resized_shape
from nnjit.litert.errors import add_exception_base, make_runtime_error, make_type_error
from nnjit.litert.shapes import ShapeInference
from nnjit.litert.tensor_buffer import TensorBuffer, format_dtype, get_array, view_buffer
from nnjit.support.memory import allocate_zeros

_HOST_MEMORY = 1  # kLiteRtTensorBufferTypeHostMemory


class SignatureTensor(NamedTuple):
    """An input or an output, with its current shape."""

    info: TensorInfo
    tensor_index: int  # in its subgraph
    shape: Shape

    def get_details(self) -> dict[str, Any]:
        name, dtype = self.info.alias or self.info.name, format_dtype(self.info.dtype)
        return {"name": name, "index": self.tensor_index, "dtype": dtype, "shape": list(self.shape)}

    def get_buffer_requirements(self) -> dict[str, Any]:
        return {"buffer_size": math.prod(self.shape) * self.info.dtype.itemsize, "supported_types": [_HOST_MEMORY]}

    def create_buffer(self) -> TensorBuffer:
        self.check_is_numeric()
        check_tensor_limits(TensorType(self.info.dtype, self.shape))
        return TensorBuffer(allocate_zeros(self.shape, self.info.dtype))

    def check_is_numeric(self) -> None:
        if self.info.dtype.hasobject:
            raise make_runtime_error(f"a TensorBuffer cannot hold the strings of tensor {self.info.name!r}")


class Signature:
    """A signature, which is compiled when its outputs' shapes are first needed."""

    def __init__(self, key: str, model: Model, compile_model: Callable[[Model], CompiledModel]) -> None:
        self.key, self.model, self._compile_model = key, model, compile_model
        interface = model.interface
        self.inputs = _describe_tensors(interface.inputs, interface.input_indices)
        self._outputs = _describe_tensors(interface.outputs, interface.output_indices)
        self.input_names, self.output_names = ([x.info.name for x in side] for side in (self.inputs, self._outputs))
        self._are_outputs_inferred = False
        self._are_output_shapes_known = False  # if not, they are those of the last run
        self._last_inputs: Sequence[TensorBuffer] = ()
        self._buffer_types: tuple[list[tuple[DType, Shape]], ...] = ()  # of the buffers that need no reinterpretation

    @cached_property
    def _compiled(self) -> CompiledModel:
        return self._compile_model(self.model)

    @cached_property
    def _shape_inference(self) -> ShapeInference:
        return ShapeInference(self.model.program)

    def describe(self) -> dict[str, list[str]]:
        return {"inputs": list(self.input_names), "outputs": list(self.output_names)}

    def get_outputs(self) -> list[SignatureTensor]:
        if not self._are_outputs_inferred:
            shapes = self._infer_output_shapes()
            self._outputs = [
                output if shape is None else output._replace(shape=shape)
                for output, shape in zip(self._outputs, shapes, strict=True)
            ]
            self._are_outputs_inferred, self._are_output_shapes_known = True, None not in shapes
        return self._outputs

    def resize_input(self, position: int, shape: Shape, strict: bool) -> None:
        tensor = self.inputs[position]
        if shape != tensor.shape:
            declared = [-1 if size is None else size for size in tensor.info.shape or tensor.shape]
            check_resized_shape(f"input {tensor.info.name!r}", shape, declared, strict)
            self.inputs[position] = tensor._replace(shape=shape)
            self._are_outputs_inferred, self._buffer_types = False, ()

    def get_unbound_input(self, position: int) -> TensorBuffer:
        """As in LiteRT, an input that a run leaves out keeps its last buffer, or else is zero."""
        tensor = self.inputs[position]
        if self._last_inputs and (last := self._last_inputs[position])._type and last._array.shape == tensor.shape:
            return last
        return tensor.create_buffer()

    def run(self, inputs: list[TensorBuffer], outputs: list[TensorBuffer]) -> None:
        try:
            is_repeated = ([x._type for x in inputs], [x._type for x in outputs]) == self._buffer_types
        except AttributeError:
            other = next(x for x in (*inputs, *outputs) if not isinstance(x, TensorBuffer))
            error = make_type_error(f"a run takes nnjit's TensorBuffers, not {type(other)}")
            raise add_exception_base(error, AttributeError) from None
        if is_repeated:
            self._compiled.run_into([x._array for x in inputs], [x._array for x in outputs])
        else:
            self._resize_and_run(inputs, outputs)
        self._last_inputs = inputs

    def _resize_and_run(self, inputs: Sequence[TensorBuffer], outputs: Sequence[TensorBuffer]) -> None:
        """An input's buffer sets its dynamic sizes. An output's buffer only has to have enough bytes."""
        for kind, buffers, names in (("input", inputs, self.input_names), ("output", outputs, self.output_names)):
            if len(buffers) != len(names):
                raise make_runtime_error(f"signature {self.key!r} has {len(names)} {kind}(s), not {len(buffers)}")
        for position, buffer in enumerate(inputs):
            self.resize_input(position, get_array(buffer).shape, strict=True)
        arrays, tensors = _view_buffers(inputs, self.inputs, "input"), self.get_outputs()
        if self._are_output_shapes_known:
            self._compiled.run_into(arrays, _view_buffers(outputs, tensors, "output"))
            self._buffer_types = tuple([(x.info.dtype, x.shape) for x in side] for side in (self.inputs, tensors))
            return
        results = self._compiled.run(*arrays)
        self._outputs = [x._replace(shape=result.shape) for x, result in zip(tensors, results, strict=True)]
        for view, result in zip(_view_buffers(outputs, self._outputs, "output"), results, strict=True):
            view[...] = result

    def _infer_output_shapes(self) -> Sequence[Shape | None]:
        """Return None for a shape that depends on data, on a host operator, or on a variable that changes shape."""
        input_shapes = [x.shape for x in self.inputs]
        if (shapes := self._compiled.infer_output_shapes(input_shapes, should_compile=True)) is not None:
            return shapes
        inferred = self._shape_inference.infer(input_shapes, self._compiled.read_state())
        return [inferred.by_tensor.get(x) if inferred.are_stable else None for x in self.model.program.outputs]


def _describe_tensors(infos: Sequence[TensorInfo], indices: Sequence[int]) -> list[SignatureTensor]:
    return [SignatureTensor(info, index, info.default_shape or ()) for info, index in zip(infos, indices, strict=True)]


def _view_buffers(buffers: Sequence[TensorBuffer], tensors: Sequence[SignatureTensor], kind: str) -> list[Any]:
    arrays = []
    for buffer, tensor in zip(buffers, tensors, strict=True):
        tensor.check_is_numeric()
        is_exact = buffer._type == (tensor_type := (tensor.info.dtype, tensor.shape))
        arrays.append(buffer._array if is_exact else view_buffer(buffer, *tensor_type, f"{kind} {tensor.info.name!r}"))
    return arrays
