"""The tensor buffers of one subgraph of an Interpreter, and its execution."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, SupportsIndex

import numpy as np

from nnjit.api.binding import ArrayBinder
from nnjit.api.compiled import CompiledModel
from nnjit.ir import Array, DType, Shape
from nnjit.ir.program import TensorInfo
from nnjit.litert.arguments import check_index, check_resized_shape, convert_array
from nnjit.litert.details import get_array_dtype, get_tensor_details
from nnjit.litert.errors import add_exception_base, make_runtime_error, make_value_error
from nnjit.litert.intermediates import IntermediateTensors
from nnjit.litert.shapes import ShapeInference
from nnjit.support.errors import Error
from nnjit.support.memory import allocate_aligned
from nnjit.tflite import constants
from nnjit.tflite.node import get_variable_key, make_initial_value
from nnjit.tflite.records import SubgraphRecord


class Subgraph:
    """Input buffers persist until the input is resized. `results` are those of the last run.

    The Interpreter's fast paths use the public attributes directly. Methods take indices that `check_index` returned.
    """

    def __init__(self, index: int, record: SubgraphRecord) -> None:
        self.index, self.record = index, record
        self.compiled: CompiledModel | None = None
        self.is_allocated = False
        self.fast_path: Callable[..., Sequence[Array]] | None = None  # `compiled.run`, while it is all `invoke` needs
        # The runtime library's functions replace these. The first returns False for a source that it does not copy.
        self.try_copy_into: Callable[[Array, object], bool] = lambda destination, source: False
        self.copy_array: Callable[[Array], Array] = np.ndarray.copy
        self.input_buffers: tuple[Array, ...] = ()
        self.input_slots: dict[Any, Array] = {}  # the buffers, by tensor index
        self.are_inputs_modified = False  # since the last run
        self.results: Sequence[Array] = ()
        self.result_indices: dict[Any, int] = {}  # by tensor index
        self.borrowed_inputs: dict[int, Array] = {}  # a caller's arrays, which stand in for input buffers
        self._shapes = {tensor_index: tensor.shape for tensor_index, tensor in enumerate(record.tensors)}
        self.variable_keys = {
            get_variable_key(index, n) for n, tensor in enumerate(record.tensors) if tensor.is_variable
        }
        self._resized_tensors: set[int] = set()  # since the last allocation
        self._input_memory: dict[int, tuple[Array, DType]] = {}  # an input keeps it while its shapes fit
        self.output_positions: dict[Any, int] = {}  # what `result_indices` becomes after a run
        self._placeholder_buffers: dict[int, Array] = {}  # of operator outputs, until a run computes them
        self._pending_variables: dict[Hashable, Array] = {}  # written to the model's state by the next run
        self._shape_inference: ShapeInference | None = None
        self._uninferred_input_shapes: list[Shape] | None = None  # until the intermediate tensors' shapes are needed
        self._are_output_shapes_stale = False  # until they are needed
        self._intermediates: IntermediateTensors | None = None

    @property
    def input_shapes(self) -> list[Shape]:
        return [self._shapes[tensor] for tensor in self.record.inputs]

    def check_index(self, tensor_index: SupportsIndex) -> int:
        return check_index(tensor_index, len(self.record.tensors), "tensor_index")

    def is_constant(self, tensor: int) -> bool:
        return self.record.tensors[tensor].data is not None and tensor not in self.record.inputs

    def is_variable(self, tensor: int) -> bool:
        return self.record.tensors[tensor].is_variable and tensor not in self.record.inputs

    def get_details(self, tensor: int) -> dict[str, Any]:
        return get_tensor_details(self.record.tensors, tensor, self._get_shape(tensor))

    def resize(self, tensor: int, shape: Shape, strict: bool) -> bool:
        """Set the shape of `tensor`, and return whether it changed. If so, the subgraph must be allocated again."""
        if tensor not in self._shapes:
            raise make_runtime_error(f"input_index {tensor} is out of range [0, {len(self._shapes)})")
        is_plain_input = tensor in self._input_memory
        current = self._shapes[tensor] if is_plain_input else self._get_shape(tensor)
        if shape == current:
            return False
        if strict or not is_plain_input or (shape and min(shape) < 0):
            self._check_resize(tensor, current, shape, strict)
            self.result_indices = {key: n for key, n in self.result_indices.items() if key != tensor}
            self._placeholder_buffers.pop(tensor, None)
        self._shapes[tensor] = shape
        self._resized_tensors.add(tensor)
        self.input_slots.pop(tensor, None)
        self.borrowed_inputs.pop(tensor, None)
        self.is_allocated, self.fast_path, self.are_inputs_modified = False, None, True
        return True

    def _check_resize(self, tensor: int, current: Shape, shape: Shape, strict: bool) -> None:
        subject = self._format_tensor(tensor)
        if self.is_constant(tensor):
            raise make_runtime_error(
                f"cannot resize {subject} to {list(shape)}: the tensor is a constant of shape {list(current)}"
            )
        check_resized_shape(subject, shape, self.record.tensors[tensor].shape_signature or current, strict)

    def allocate(self, compiled: CompiledModel) -> None:
        self.set_compiled_model(compiled)
        if self.variable_keys:
            self.reset_variables()
        self._uninferred_input_shapes = self.input_shapes
        self._are_output_shapes_stale = self._try_reusing_input_memory(compiled)
        self._resized_tensors.clear()
        if not self._are_output_shapes_stale:
            self._infer_output_shapes()
            for tensor in set(self.record.inputs) - self.input_slots.keys():
                self._allocate_input(tensor)
            self._collect_input_buffers()
        self.discard_results()
        self.is_allocated, self.fast_path = True, compiled.run

    def _try_reusing_input_memory(self, compiled: CompiledModel) -> bool:
        """The common case of `allocate`: only inputs are resized, and they fit both their memory and the last plan."""
        slots = self.input_slots.copy()
        try:
            for tensor in self._resized_tensors:
                (memory, dtype), shape = self._input_memory[tensor], self._shapes[tensor]
                slots[tensor] = np.ndarray(shape, dtype, memory)
            buffers = tuple([slots[tensor] for tensor in self.record.inputs])
        except KeyError, TypeError, ValueError:
            return False
        if not (compiled.try_prepare and compiled.try_prepare(*buffers)):
            return False
        self.input_slots, self.input_buffers = slots, buffers
        return True

    def borrow_inputs(self, arrays: dict[int, Array]) -> None:
        """Let runs read these arrays, of the inputs' types, in place. They are copied if the tensors are accessed."""
        self.borrowed_inputs |= arrays
        for tensor in arrays:
            self.input_slots.pop(tensor, None)
        self._collect_input_buffers()

    def set_compiled_model(self, compiled: CompiledModel) -> None:
        if compiled is not self.compiled:
            self.compiled, self.fast_path, self._shape_inference, self._intermediates = compiled, None, None, None
            if library := compiled.runtime_library:
                self.try_copy_into, self.copy_array = library.try_copy_into, library.copy_array
            outputs, records = compiled.model.program.outputs, self.record.tensors
            self.output_positions = {tensor: n for n, tensor in enumerate(outputs) if not records[tensor].is_variable}

    def invoke(self) -> None:
        if not self.is_allocated or self.compiled is None:
            raise make_runtime_error("the model is not ready: call allocate_tensors() first, and after each resize")
        try:
            if self._pending_variables:
                self.compiled.write_state({**self.compiled.read_state(), **self._pending_variables})
                self._pending_variables = {}
            self.results = self.compiled.run(*self.input_buffers)
        except Error as error:
            raise add_exception_base(error, RuntimeError) from error.__cause__
        self.are_inputs_modified, self.result_indices, self.fast_path = False, self.output_positions, self.compiled.run

    def discard_results(self) -> None:
        self.results, self.result_indices, self._placeholder_buffers, self.fast_path = (), {}, {}, None

    def reset_variables(self) -> None:
        """Reset the variable tensors. As in LiteRT, resource variables and hash tables keep their contents."""
        self._pending_variables, self.fast_path = {}, None
        if self.compiled and self.variable_keys:
            state = self.compiled.read_state()
            self.compiled.write_state({key: value for key, value in state.items() if key not in self.variable_keys})

    def read_tensor(self, tensor: int) -> Any:
        array = self.get_buffer(tensor)
        return self.copy_array(array) if array.ndim or array.dtype.hasobject else array[()]

    def write_tensor(self, tensor: int, value: object) -> None:
        buffer = self.get_buffer(tensor)
        if type(value) is not np.ndarray or (value.shape, value.dtype) != (buffer.shape, buffer.dtype):
            value = self._check_value(tensor, value, buffer)
        buffer[...] = value
        if tensor in self.input_slots:
            self.are_inputs_modified = True

    def write_constant(self, tensor: int, value: object) -> None:
        """Update the constant's record. The caller must compile the model again."""
        record, current = self.record.tensors[tensor], self.get_buffer(tensor)
        if record.sparsity or current.dtype.name != record.type:
            storage = "sparse" if record.sparsity else record.type
            raise make_value_error(f"cannot set {self._format_tensor(tensor)}: {storage} constants are read-only")
        record.data = np.frombuffer(self._check_value(tensor, value, current).tobytes(), np.uint8)
        self.fast_path = None

    def convert_value(self, tensor: int, value: object) -> Array:
        return convert_array(value, self.record.tensors[tensor].type == "string")

    def get_buffer(self, tensor: int) -> Array:
        """Return the array that holds `tensor`. The next run reads inputs and variables, and overwrites the rest."""
        if tensor in self.borrowed_inputs:
            self._allocate_input(tensor)
            if self.is_allocated:
                self._collect_input_buffers()
        if tensor in self.input_slots:
            return self.input_slots[tensor]
        if tensor in self.result_indices:
            return self.results[self.result_indices[tensor]]
        record = self.record.tensors[tensor]
        if self.is_constant(tensor):
            return constants.decode(record).astype(get_array_dtype(record), copy=False)
        if record.type == "string" and tensor in self.record.inputs:  # LiteRT allocates strings when they are set
            return self._allocate_input(tensor)
        if self.compiled is None or tensor in self._resized_tensors or tensor in self.record.inputs:
            raise make_value_error(f"{self._format_tensor(tensor)} is not allocated: call allocate_tensors() first")
        if record.is_variable:
            key, initial = (
                get_variable_key(self.index, tensor),
                make_initial_value(self.compiled.model.program.tensors[tensor]),
            )
            self.fast_path = None
            return self._pending_variables.setdefault(key, self.compiled.read_state().get(key, initial))
        if not self.results:
            if tensor not in self._placeholder_buffers:
                self._placeholder_buffers[tensor] = self._allocate_buffer(tensor)
            return self._placeholder_buffers[tensor]
        try:
            self._intermediates = self._intermediates or IntermediateTensors(self.compiled)
            inputs = None if self.are_inputs_modified else self.input_buffers
            return self._intermediates.get_tensor(tensor, inputs, self.results)
        except Error as error:
            raise add_exception_base(error, ValueError) from error.__cause__

    def _check_value(self, tensor: int, value: object, buffer: Array) -> Array:
        """Return `value` as an array with the dtype and shape of `buffer`, or raise ValueError."""
        array = self.convert_value(tensor, value)
        try:
            return np.asarray(ArrayBinder([TensorInfo("", buffer.dtype, buffer.shape)], []).bind_inputs([array], {})[0])
        except Error:
            expected = f"{'string' if buffer.dtype.hasobject else buffer.dtype}{list(buffer.shape)}"
            raise make_value_error(
                f"{self._format_tensor(tensor)} is {expected}, not {array.dtype}{list(array.shape)}"
            ) from None

    def _format_tensor(self, tensor: int) -> str:
        return f"tensor {tensor} ({self.record.tensors[tensor].name!r})"

    def _get_shape(self, tensor: int) -> Shape:
        if tensor in self.result_indices:
            return self.results[self.result_indices[tensor]].shape
        if self._are_output_shapes_stale and tensor not in self.record.inputs:
            self._infer_output_shapes()
        if self._uninferred_input_shapes is not None and tensor not in (*self.record.inputs, *self.record.outputs):
            self._infer_intermediate_shapes()
        return self._shapes[tensor]

    def _infer_output_shapes(self) -> None:
        assert self.compiled is not None and self._uninferred_input_shapes is not None
        self._are_output_shapes_stale = False
        if (shapes := self.compiled.infer_output_shapes(self._uninferred_input_shapes)) is None:
            return self._infer_intermediate_shapes()
        for tensor, shape in zip(self.compiled.model.program.outputs, shapes, strict=True):
            if shape is not None and tensor not in self._resized_tensors:
                self._shapes[tensor] = shape

    def _infer_intermediate_shapes(self) -> None:
        assert self.compiled is not None and self._uninferred_input_shapes is not None
        self._shape_inference = self._shape_inference or ShapeInference(self.compiled.model.program)
        shapes = self._shape_inference.infer(self._uninferred_input_shapes, self.compiled.read_state()).by_tensor
        self._shapes |= {tensor: shape for tensor, shape in shapes.items() if tensor not in self._resized_tensors}
        self._uninferred_input_shapes = None

    def _allocate_input(self, tensor: int) -> Array:
        buffer = self._allocate_buffer(tensor)
        if tensor in self.borrowed_inputs:
            buffer[...] = self.borrowed_inputs.pop(tensor)
        self.input_slots[tensor] = buffer
        if not buffer.dtype.hasobject:
            self._input_memory[tensor] = buffer, buffer.dtype
        return buffer

    def _collect_input_buffers(self) -> None:
        borrowed, slots = self.borrowed_inputs, self.input_slots
        self.input_buffers = tuple([borrowed[x] if x in borrowed else slots[x] for x in self.record.inputs])

    def _allocate_buffer(self, tensor: int) -> Array:
        dtype, shape = get_array_dtype(self.record.tensors[tensor]), self._get_shape(tensor)
        if dtype.kind == "O":
            return np.full(shape, b"", dtype)
        return np.ndarray(shape, dtype, allocate_aligned(math.prod(shape) * dtype.itemsize, zeroed=True))
