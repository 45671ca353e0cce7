"""A client of libneuralnetworks.so that uses only its exported C functions."""

import cffi
import numpy as np

import nnjit
from nnjit.capi.header import render_declarations
from nnjit.nnapi import OperandType, OperationType
from nnjit.nnapi.graph import DTYPES

ffi = cffi.FFI()
ffi.cdef(render_declarations())
NULL = ffi.NULL


class Client:
    """`nn.Model_finish(model)` calls `ANeuralNetworksModel_finish`, and raises nnjit.Error if that fails."""

    def __init__(self, path):
        self.lib = ffi.dlopen(str(path))

    def get_function(self, name):
        return getattr(self.lib, f"ANeuralNetworks{name}")

    def get_last_error(self):
        return ffi.string(self.lib.nnjit_last_error()).decode()

    def __getattr__(self, name):
        def call(*arguments):
            if code := self.get_function(name)(*arguments):
                raise nnjit.Error(self.get_last_error(), code)

        return call

    def get(self, name, *arguments):
        """Call a function whose last parameter is an out-parameter, and return its value."""
        result = ffi.new(ffi.typeof(self.get_function(name)).args[-1])
        getattr(self, name)(*arguments, result)
        return result[0]

    def find_device(self, backend):
        devices = [self.get("_getDevice", index) for index in range(self.get("_getDeviceCount"))]
        return next(x for x in devices if ffi.string(self.get("Device_getName", x)) == f"nnjit-{backend}".encode())

    def get_output_shape(self, execution, index):
        """Ignores the result codes, because the shape is valid after OUTPUT_INSUFFICIENT_SIZE too."""
        rank, dims = ffi.new("uint32_t *"), ffi.new("uint32_t[16]")
        self.lib.ANeuralNetworksExecution_getOutputOperandRank(execution, index, rank)
        self.lib.ANeuralNetworksExecution_getOutputOperandDimensions(execution, index, dims)
        return tuple(dims[0 : rank[0]])


class Type:
    """An ANeuralNetworksOperandType, with the array that it points to."""

    def __init__(self, type_name, dims=(), scale=0.0, zero_point=0):
        self.code, self.scale, self.zero_point = OperandType[type_name], scale, zero_point
        self._dims = ffi.new("uint32_t[]", list(dims)) if len(dims) else NULL
        self.pointer = ffi.new("ANeuralNetworksOperandType *", [self.code, len(dims), self._dims, scale, zero_point])

    def with_dims(self, dims):
        return Type(self.code.name, dims, self.scale, self.zero_point)


def get_pointer_and_length(array):
    """Return the C arguments for `array`. None means an omitted operand."""
    return (NULL, 0) if array is None else (ffi.from_buffer(array), memoryview(array).nbytes)


def make_index_array(values):
    return len(values), ffi.new("uint32_t[]", [*values, 0])


class CModel:
    """The interface of nnapi.Model."""

    def __init__(self, nn):
        self.nn, self.handle, self.types = nn, nn.get("Model_create"), []

    def add_operand(self, type_name, dims=(), scale=0.0, zero_point=0):
        self.types.append(Type(type_name, dims, scale, zero_point))
        self.nn.Model_addOperand(self.handle, self.types[-1].pointer)
        return len(self.types) - 1

    def set_operand_value(self, index, value):
        self.nn.Model_setOperandValue(self.handle, index, *get_pointer_and_length(value))

    def set_operand_channel_scales(self, index, dim, scales):
        array = ffi.new("float[]", scales)
        channels = ffi.new("ANeuralNetworksSymmPerChannelQuantParams *", [dim, len(scales), array])
        self.nn.Model_setOperandSymmPerChannelQuantParams(self.handle, index, channels)

    def set_operand_model(self, index, model):
        self.nn.Model_setOperandValueFromModel(self.handle, index, model.handle)

    def add_operation(self, type_name, inputs, outputs):
        self.nn.Model_addOperation(
            self.handle, OperationType[type_name], *make_index_array(inputs), *make_index_array(outputs)
        )

    def identify_inputs_and_outputs(self, inputs, outputs):
        self.inputs, self.outputs = inputs, outputs
        self.nn.Model_identifyInputsAndOutputs(self.handle, *make_index_array(inputs), *make_index_array(outputs))

    def relax_float32(self, allow):
        self.nn.Model_relaxComputationFloat32toFloat16(self.handle, allow)

    def finish(self):
        self.nn.Model_finish(self.handle)

    def compile(self, threads=None, backend="native"):
        return CCompiled(self, backend)


class CCompiled:
    """The interface of nnjit.CompiledModel."""

    def __init__(self, model, backend):
        self.nn, self.model = model.nn, model
        self.handle = self.nn.get("Compilation_createForDevices", model.handle, [self.nn.find_device(backend)], 1)
        self.nn.Compilation_finish(self.handle)

    def run(self, *arrays, output_bytes=None):
        """Without `output_bytes`, a first execution that omits every output finds their sizes."""
        dtypes = [DTYPES[self.model.types[index].code] for index in self.model.outputs]
        if output_bytes is None:
            shapes = self._compute(arrays, [None] * len(dtypes))
            output_bytes = [max(np.empty(shape, dtype).nbytes, 1) for shape, dtype in zip(shapes, dtypes, strict=True)]
        output_buffers = [bytearray(size) for size in output_bytes]
        shapes = self._compute(arrays, output_buffers)
        return [np.ndarray(*parts) for parts in zip(shapes, dtypes, output_buffers, strict=True)]

    def _compute(self, arrays, output_buffers):
        nn = self.nn
        execution = nn.get("Execution_create", self.handle)
        arrays = [None if array is None else np.array(array, order="C") for array in arrays]
        for position, (index, array) in enumerate(zip(self.model.inputs, arrays, strict=True)):
            if array is None:
                nn.Execution_setInput(execution, position, NULL, NULL, 0)
            else:
                type = self.model.types[index].with_dims(array.shape)
                nn.Execution_setInput(execution, position, type.pointer, *get_pointer_and_length(array))
        for position, scratch_buffer in enumerate(output_buffers):
            nn.Execution_setOutput(execution, position, NULL, *get_pointer_and_length(scratch_buffer))
        nn.Execution_compute(execution)
        shapes = [nn.get_output_shape(execution, position) for position in range(len(output_buffers))]
        nn.Execution_free(execution)
        return shapes
