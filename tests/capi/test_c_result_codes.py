"""The result code of each call that the specification rejects."""

import mmap
import os
import re
from functools import cached_property, partial

import numpy as np
import pytest
from c_client import NULL, CModel, Type, ffi, get_pointer_and_length, make_index_array

from nnjit.capi import boundary
from nnjit.capi.enums import PreferenceCode
from nnjit.capi.header import render_declarations
from nnjit.dispatch.backends import NativeBackend
from nnjit.nnapi import ResultCode
from support.nnapi_graphs import add_constant, build_binary_model, build_counting_loop, finish_model, make_float_inputs

READ, WRITE = mmap.PROT_READ, mmap.PROT_WRITE
VECTOR, LONGER_VECTOR, INT32_VECTOR = (
    Type("TENSOR_FLOAT32", [4]),
    Type("TENSOR_FLOAT32", [5]),
    Type("TENSOR_INT32", [4]),
)
BAD_SCALAR = Type("INT32", [1])
DATA = get_pointer_and_length(np.zeros(4, np.float32))
PADDED = get_pointer_and_length(np.zeros(8, np.float32))
TOKEN = bytes(32)
OUT = object()  # placeholder for an out-parameter


class Fixtures:
    """NNAPI objects in every state, each created on first use. The models add two vectors of four."""

    def __init__(self, nn, backend, fd):
        self.nn, self.backend, self.fd = nn, backend, fd
        self.device = nn.find_device(backend)

    def call_on(self, target, function, *arguments):
        getattr(self.nn, function)(target, *arguments)
        return target

    def compile(self, model):
        return model.compile(backend=self.backend).handle

    def build_add_model(self, dims=(4,)):
        return build_binary_model(dims=dims, make=partial(CModel, self.nn))

    def create_execution(self, compilation, output=DATA, type=NULL):
        execution = self.nn.get("Execution_create", compilation)
        for position in range(2):
            self.nn.Execution_setInput(execution, position, type, *DATA)
        return self.call_on(execution, "Execution_setOutput", 0, NULL, *output)

    def create_file_memory(self, size=16, protection=READ | WRITE):
        return self.nn.get("Memory_createFromFd", size, protection, self.fd, 0)

    @cached_property
    def unfinished_model(self):
        model = CModel(self.nn)
        for c_type, dims in (("TENSOR_FLOAT32", [4]), ("TENSOR_QUANT8_SYMM_PER_CHANNEL", [2]), ("MODEL", [])):
            model.add_operand(c_type, dims)
        return model.handle

    @cached_property
    def invalid_model(self):
        """A model on which finish has failed."""
        assert self.nn.get_function("Model_finish")(self.unfinished_model) == ResultCode.BAD_DATA
        return self.unfinished_model

    model = cached_property(lambda self: self.build_add_model().handle)
    unfinished_compilation = cached_property(lambda self: self.nn.get("Compilation_create", self.model))
    compilation = cached_property(lambda self: self.compile(self.build_add_model()))
    dynamic_compilation = cached_property(lambda self: self.compile(self.build_add_model([0])))
    new_execution = cached_property(lambda self: self.nn.get("Execution_create", self.compilation))
    new_dynamic_execution = cached_property(lambda self: self.nn.get("Execution_create", self.dynamic_compilation))
    ready_execution = cached_property(lambda self: self.create_execution(self.compilation))
    completed_execution = cached_property(lambda self: self.call_on(self.ready_execution, "Execution_compute"))
    burst = cached_property(lambda self: self.nn.get("Burst_create", self.compilation))
    event = cached_property(lambda self: self.nn.get("Execution_startCompute", self.create_execution(self.compilation)))
    memory = cached_property(create_file_memory)
    empty_desc = cached_property(lambda self: self.nn.get("MemoryDesc_create"))
    desc = cached_property(
        lambda self: self.call_on(self.empty_desc, "MemoryDesc_addInputRole", self.compilation, 0, 1)
    )
    finished_desc = cached_property(lambda self: self.call_on(self.desc, "MemoryDesc_finish"))
    device_memory = cached_property(lambda self: self.nn.get("Memory_createFromDesc", self.finished_desc))

    @cached_property
    def multi_device_execution(self):
        """An execution whose compilation has more than one device."""
        devices = [self.nn.get("_getDevice", index) for index in range(2)]
        compilation = self.nn.get("Compilation_createForDevices", self.model, devices, 2)
        return self.create_execution(self.call_on(compilation, "Compilation_finish"))


def make_channel_params(dim, count):
    scales = ffi.new("float[]", [1.0] * count)
    return ffi.gc(ffi.new("ANeuralNetworksSymmPerChannelQuantParams *", [dim, count, scales]), lambda _: scales)


BAD_DATA = [
    ("_getDevice", lambda f: (2, OUT)),
    ("Model_addOperand", lambda f: (f.unfinished_model, BAD_SCALAR.pointer)),
    ("Model_addOperand", lambda f: (f.unfinished_model, ffi.new("ANeuralNetworksOperandType *", [3, 1, NULL]))),
    ("Model_addOperand", lambda f: (f.unfinished_model, ffi.new("ANeuralNetworksOperandType *", [99]))),
    ("Model_setOperandValue", lambda f: (f.unfinished_model, 0, *PADDED)),
    ("Model_setOperandValue", lambda f: (f.unfinished_model, 0, DATA[0], 0)),
    ("Model_setOperandValue", lambda f: (f.unfinished_model, 0, DATA[0], 2**31)),
    ("Model_setOperandValue", lambda f: (f.unfinished_model, 0, DATA[0], 2**64 - 1)),
    ("Model_setOperandValue", lambda f: (f.unfinished_model, -1, *DATA)),
    ("Model_setOperandValueFromMemory", lambda f: (f.unfinished_model, 0, f.memory, 4, 16)),
    ("Model_setOperandValueFromMemory", lambda f: (f.unfinished_model, 0, f.memory, 0, 8)),
    ("Model_setOperandValueFromMemory", lambda f: (f.unfinished_model, 0, f.device_memory, 0, 16)),
    ("Model_setOperandValueFromModel", lambda f: (f.unfinished_model, 0, f.model)),
    ("Model_setOperandSymmPerChannelQuantParams", lambda f: (f.unfinished_model, 1, make_channel_params(0, 3))),
    ("Model_setOperandSymmPerChannelQuantParams", lambda f: (f.unfinished_model, 0, make_channel_params(0, 4))),
    ("Model_addOperation", lambda f: (f.unfinished_model, 106, *make_index_array([0]), *make_index_array([0]))),
    ("Model_addOperation", lambda f: (f.unfinished_model, 0, *make_index_array([0]), *make_index_array([0]))),
    ("Model_identifyInputsAndOutputs", lambda f: (f.unfinished_model, *make_index_array([0]), *make_index_array([0]))),
    ("Model_identifyInputsAndOutputs", lambda f: (f.unfinished_model, *make_index_array([0]), *make_index_array([7]))),
    ("Model_finish", lambda f: (f.unfinished_model,)),
    ("Model_finish", lambda f: (f.call_on(f.unfinished_model, "Model_free"),)),
    ("Model_finish", lambda f: (ffi.cast("void *", f.compilation),)),
    ("Model_getSupportedOperationsForDevices", lambda f: (f.model, [f.device], 0, OUT)),
    ("Model_getSupportedOperationsForDevices", lambda f: (f.model, [f.device] * 2, 2, OUT)),
    ("Compilation_createForDevices", lambda f: (f.model, [f.device], 0, OUT)),
    ("Compilation_createForDevices", lambda f: (f.model, [f.device] * 2, 2, OUT)),
    ("Compilation_setPreference", lambda f: (f.unfinished_compilation, 3)),
    ("Compilation_setPriority", lambda f: (f.unfinished_compilation, 101)),
    ("Compilation_setTimeout", lambda f: (f.unfinished_compilation, 1)),
    ("Compilation_getPreferredMemoryAlignmentForInput", lambda f: (f.compilation, 2, OUT)),
    ("Compilation_getPreferredMemoryAlignmentForOutput", lambda f: (f.compilation, 1, OUT)),
    ("Compilation_getPreferredMemoryPaddingForInput", lambda f: (f.compilation, 2, OUT)),
    ("Compilation_getPreferredMemoryPaddingForOutput", lambda f: (f.compilation, 1, OUT)),
    ("Execution_setMeasureTiming", lambda f: (f.multi_device_execution, True)),
    ("Execution_setTimeout", lambda f: (f.multi_device_execution, 1)),
    ("Execution_setInput", lambda f: (f.new_execution, 2, NULL, *DATA)),
    ("Execution_setInput", lambda f: (f.new_execution, -1, NULL, *DATA)),
    ("Execution_setInput", lambda f: (f.new_execution, 0, NULL, *PADDED)),
    ("Execution_setInput", lambda f: (f.new_execution, 0, NULL, DATA[0], 12)),
    ("Execution_setInput", lambda f: (f.new_execution, 0, LONGER_VECTOR.pointer, PADDED[0], 20)),
    ("Execution_setInput", lambda f: (f.new_execution, 0, INT32_VECTOR.pointer, *DATA)),
    ("Execution_setInput", lambda f: (f.new_dynamic_execution, 0, NULL, *DATA)),
    ("Execution_setOutput", lambda f: (f.new_execution, 1, NULL, *DATA)),
    ("Execution_setOutput", lambda f: (f.new_execution, 0, NULL, DATA[0], 12)),
    ("Execution_setOutput", lambda f: (f.new_execution, 0, NULL, *PADDED)),
    ("Execution_setInputFromMemory", lambda f: (f.new_execution, 0, NULL, f.memory, 4, 16)),
    ("Execution_setInputFromMemory", lambda f: (f.new_execution, 0, NULL, f.memory, 0, 0)),
    ("Execution_setInputFromMemory", lambda f: (f.new_execution, 0, NULL, f.create_file_memory(protection=0), 0, 16)),
    ("Execution_setInputFromMemory", lambda f: (f.new_execution, 1, NULL, f.device_memory, 0, 0)),
    ("Execution_setInputFromMemory", lambda f: (f.new_execution, 0, NULL, f.device_memory, 0, 16)),
    (
        "Execution_setOutputFromMemory",
        lambda f: (f.new_execution, 0, NULL, f.create_file_memory(protection=READ), 0, 16),
    ),
    ("Execution_setOutputFromMemory", lambda f: (f.new_execution, 0, NULL, f.device_memory, 0, 0)),
    ("Execution_compute", lambda f: (f.new_execution,)),
    ("Execution_startCompute", lambda f: (f.new_execution, OUT)),
    ("Execution_burstCompute", lambda f: (f.multi_device_execution, f.burst)),
    ("Execution_startComputeWithDependencies", lambda f: (f.multi_device_execution, NULL, 0, 1, OUT)),
    (
        "Execution_startComputeWithDependencies",
        lambda f: (f.create_execution(f.dynamic_compilation, type=VECTOR.pointer), NULL, 0, 0, OUT),
    ),
    ("Execution_getOutputOperandRank", lambda f: (f.completed_execution, 1, OUT)),
    ("Execution_getOutputOperandDimensions", lambda f: (f.completed_execution, -1, OUT)),
    ("Execution_getDuration", lambda f: (f.completed_execution, 4, OUT)),
    ("Event_createFromSyncFenceFd", lambda f: (-1, OUT)),
    ("Event_getSyncFenceFd", lambda f: (f.event, OUT)),
    ("Memory_createFromFd", lambda f: (0, READ, f.fd, 0, OUT)),
    ("Memory_createFromFd", lambda f: (16, READ, -1, 0, OUT)),
    ("Memory_createFromFd", lambda f: (16, mmap.PROT_EXEC, f.fd, 0, OUT)),
    ("Memory_createFromFd", lambda f: (16, READ, f.fd, 1, OUT)),
    ("Memory_createFromFd", lambda f: (2**20, READ, f.fd, 0, OUT)),
    ("Memory_copy", lambda f: (f.memory, f.create_file_memory(32))),
    ("Memory_copy", lambda f: (f.memory, f.create_file_memory(protection=READ))),
    ("Memory_copy", lambda f: (f.create_file_memory(32), f.device_memory)),
    ("Memory_copy", lambda f: (f.device_memory, f.memory)),
    ("MemoryDesc_addInputRole", lambda f: (f.desc, f.compilation, 0, 1)),
    ("MemoryDesc_addInputRole", lambda f: (f.desc, f.compilation, 2, 1)),
    ("MemoryDesc_addInputRole", lambda f: (f.desc, f.unfinished_compilation, 0, 1)),
    ("MemoryDesc_addInputRole", lambda f: (f.desc, f.compile(f.build_add_model([5])), 0, 1)),
    ("MemoryDesc_addOutputRole", lambda f: (f.desc, f.compilation, 0, 0)),
    ("MemoryDesc_addOutputRole", lambda f: (f.desc, f.compilation, 0, 1.5)),
    ("MemoryDesc_setDimensions", lambda f: (f.desc, *make_index_array([5]))),
    ("MemoryDesc_setDimensions", lambda f: (f.desc, *make_index_array([4, 1]))),
    ("MemoryDesc_finish", lambda f: (f.empty_desc,)),
]

BAD_STATE = [
    ("Model_addOperand", lambda f: (f.model, VECTOR.pointer)),
    ("Model_setOperandValue", lambda f: (f.model, 0, *DATA)),
    ("Model_setOperandValueFromMemory", lambda f: (f.model, 0, f.memory, 0, 16)),
    ("Model_setOperandValueFromModel", lambda f: (f.unfinished_model, 2, f.unfinished_model)),
    ("Model_setOperandSymmPerChannelQuantParams", lambda f: (f.model, 0, make_channel_params(0, 4))),
    ("Model_addOperation", lambda f: (f.model, 67, *make_index_array([0]), *make_index_array([1]))),
    ("Model_identifyInputsAndOutputs", lambda f: (f.model, *make_index_array([0]), *make_index_array([1]))),
    ("Model_relaxComputationFloat32toFloat16", lambda f: (f.model, True)),
    ("Model_finish", lambda f: (f.model,)),
    ("Model_finish", lambda f: (f.invalid_model,)),
    ("Model_addOperand", lambda f: (f.invalid_model, VECTOR.pointer)),
    ("Compilation_create", lambda f: (f.invalid_model, OUT)),
    ("Model_getSupportedOperationsForDevices", lambda f: (f.unfinished_model, [f.device], 1, OUT)),
    ("Compilation_create", lambda f: (f.unfinished_model, OUT)),
    ("Compilation_createForDevices", lambda f: (f.unfinished_model, [f.device], 1, OUT)),
    ("Compilation_setPreference", lambda f: (f.compilation, 0)),
    ("Compilation_setPriority", lambda f: (f.compilation, 100)),
    ("Compilation_setTimeout", lambda f: (f.compilation, 1)),
    ("Compilation_setCaching", lambda f: (f.compilation, b".", TOKEN)),
    ("Compilation_finish", lambda f: (f.compilation,)),
    ("Compilation_getPreferredMemoryAlignmentForInput", lambda f: (f.unfinished_compilation, 0, OUT)),
    ("Burst_create", lambda f: (f.unfinished_compilation, OUT)),
    ("Execution_create", lambda f: (f.unfinished_compilation, OUT)),
    ("Execution_setReusable", lambda f: (f.completed_execution, True)),
    ("Execution_enableInputAndOutputPadding", lambda f: (f.ready_execution, True)),
    ("Execution_setMeasureTiming", lambda f: (f.completed_execution, True)),
    ("Execution_setTimeout", lambda f: (f.completed_execution, 1)),
    ("Execution_setLoopTimeout", lambda f: (f.completed_execution, 1)),
    ("Execution_setInput", lambda f: (f.ready_execution, 0, NULL, *DATA)),
    ("Execution_setOutput", lambda f: (f.ready_execution, 0, NULL, *DATA)),
    ("Execution_setInputFromMemory", lambda f: (f.completed_execution, 0, NULL, f.memory, 0, 16)),
    ("Execution_setOutputFromMemory", lambda f: (f.completed_execution, 0, NULL, f.memory, 0, 16)),
    ("Execution_compute", lambda f: (f.completed_execution,)),
    ("Execution_burstCompute", lambda f: (f.completed_execution, f.burst)),
    ("Execution_startCompute", lambda f: (f.completed_execution, OUT)),
    ("Execution_startComputeWithDependencies", lambda f: (f.completed_execution, NULL, 0, 0, OUT)),
    ("Execution_getOutputOperandRank", lambda f: (f.ready_execution, 0, OUT)),
    ("Execution_getOutputOperandDimensions", lambda f: (f.ready_execution, 0, OUT)),
    ("Execution_getDuration", lambda f: (f.ready_execution, 0, OUT)),
    ("Execution_getDuration", lambda f: (f.completed_execution, 0, OUT)),
    ("Memory_createFromDesc", lambda f: (f.desc, OUT)),
    ("MemoryDesc_addInputRole", lambda f: (f.finished_desc, f.compilation, 1, 1)),
    ("MemoryDesc_addOutputRole", lambda f: (f.finished_desc, f.compilation, 0, 1)),
    ("MemoryDesc_setDimensions", lambda f: (f.finished_desc, *make_index_array([4]))),
    ("MemoryDesc_finish", lambda f: (f.finished_desc,)),
]

UNEXPECTED_NULL = [
    ("Compilation_createForDevices", lambda f: (f.model, [NULL], 1, OUT)),
    ("Execution_startComputeWithDependencies", lambda f: (f.ready_execution, [NULL], 1, 0, OUT)),
]

OP_FAILED = [("Memory_createFromAHardwareBuffer", lambda f: (ffi.cast("void *", 8), OUT))]

MISSED_DEADLINE_TRANSIENT = [
    ("Execution_compute", lambda f: (f.call_on(f.ready_execution, "Execution_setTimeout", 1),))
]

FAILING_CALLS = [
    pytest.param(function, arguments, code, id=f"{function}-{code.name}")
    for code, table in {
        ResultCode.BAD_DATA: BAD_DATA,
        ResultCode.BAD_STATE: BAD_STATE,
        ResultCode.UNEXPECTED_NULL: UNEXPECTED_NULL,
        ResultCode.OP_FAILED: OP_FAILED,
        ResultCode.MISSED_DEADLINE_TRANSIENT: MISSED_DEADLINE_TRANSIENT,
    }.items()
    for function, arguments in table
]


@pytest.fixture
def fixtures(nn, tmp_path):
    fd = os.open(tmp_path / "memory", os.O_RDWR | os.O_CREAT)
    os.ftruncate(fd, mmap.PAGESIZE)
    yield Fixtures(nn, "reference", fd)
    os.close(fd)


def call_function(nn, name, arguments):
    function = nn.get_function(name)
    parameters = ffi.typeof(function).args
    return function(*(ffi.new(c_type) if x is OUT else x for x, c_type in zip(arguments, parameters, strict=True)))


@pytest.mark.parametrize(("function", "arguments", "code"), FAILING_CALLS)
def test_result_code(nn, fixtures, function, arguments, code):
    assert call_function(nn, function, arguments(fixtures)) == code, nn.get_last_error()
    assert nn.get_last_error().startswith(f"ANeuralNetworks{function}: ")


@pytest.mark.parametrize("function", re.findall(r"^int ANeuralNetworks(\w+)\(", render_declarations(), re.MULTILINE))
def test_each_null_pointer(nn, fixtures, function):
    handles = {
        "Model": "unfinished_model",
        "Compilation": "compilation",
        "Execution": "new_execution",
        "MemoryDesc": "desc",
    }

    def make_valid_argument(c_type):
        if c_type.kind != "pointer":
            return 1
        if c_type.item.cname == "ANeuralNetworksOperandType":
            return VECTOR.pointer
        if handle := re.fullmatch(r"ANeuralNetworks(\w+)", c_type.item.cname.removesuffix("SymmPerChannelQuantParams")):
            return getattr(fixtures, handles.get(handle[1], handle[1].lower()))
        return ffi.cast(c_type, get_pointer_and_length(scratch_buffer)[0])

    scratch_buffer = bytearray(64)
    parameters = ffi.typeof(nn.get_function(function)).args
    for position, c_type in enumerate(parameters):
        is_optional = c_type.cname == "ANeuralNetworksOperandType *" and function.startswith("Execution")
        if c_type.kind == "pointer" and not is_optional:
            arguments = [NULL if n == position else make_valid_argument(other) for n, other in enumerate(parameters)]
            assert call_function(nn, function, arguments) == ResultCode.UNEXPECTED_NULL, (
                f"{position}: {nn.get_last_error()}"
            )


@pytest.mark.parametrize("function", re.findall(r"^void ANeuralNetworks(\w+)\(", render_declarations(), re.MULTILINE))
def test_freeing_null_or_wrong_handle_type_is_ignored(nn, fixtures, function):
    nn.get_function(function)(NULL)
    nn.get_function(function)(ffi.cast("void *", fixtures.device))
    assert call_function(nn, "Device_wait", [fixtures.device]) == ResultCode.NO_ERROR


def test_failed_creation_stores_null_handle(nn, fixtures):
    handle = ffi.new("ANeuralNetworksCompilation **", ffi.cast("void *", 8))
    assert call_function(nn, "Compilation_create", [NULL, handle]) == ResultCode.UNEXPECTED_NULL
    assert handle[0] == NULL


def test_execution_outlives_compilation_handle(nn, fixtures):
    output = np.ones(4, np.float32)
    execution = fixtures.create_execution(fixtures.compilation, get_pointer_and_length(output))
    nn.Compilation_free(fixtures.compilation)
    nn.Execution_compute(execution)
    assert output.tolist() == [0] * 4


def test_uninitialized_memory_fails_computation(nn, fixtures):
    nn.Execution_setInputFromMemory(fixtures.new_execution, 0, NULL, fixtures.device_memory, 0, 0)
    nn.Execution_setInput(fixtures.new_execution, 1, NULL, *DATA)
    nn.Execution_setOutput(fixtures.new_execution, 0, NULL, *DATA)
    assert call_function(nn, "Execution_compute", [fixtures.new_execution]) == ResultCode.OP_FAILED
    assert call_function(nn, "Execution_getOutputOperandRank", [fixtures.new_execution, 0, OUT]) == ResultCode.BAD_STATE


def test_invalid_option_fails_computation_not_compilation(nn, fixtures):
    model = CModel(nn)
    x, y, total = (model.add_operand("TENSOR_FLOAT32", [4]) for _ in range(3))
    model.add_operation("ADD", [x, y, add_constant(model, "INT32", np.int32(999))], [total])
    execution = fixtures.create_execution(fixtures.compile(finish_model(model, [x, y], [total])))
    assert call_function(nn, "Execution_compute", [execution]) == ResultCode.OP_FAILED
    assert "not 999" in nn.get_last_error()


def test_loop_timeout_propagates_to_dependent_events(nn, fixtures):
    execution = nn.get("Execution_create", fixtures.compile(build_counting_loop(partial(CModel, nn))))
    arrays = make_float_inputs(0, 0, 1)
    for position, array in enumerate(arrays):
        nn.Execution_setInput(execution, position, NULL, *get_pointer_and_length(array))
    nn.Execution_setOutput(execution, 0, NULL, DATA[0], 4)
    nn.Execution_setLoopTimeout(execution, 10**7)
    first = nn.get("Execution_startCompute", execution)
    second = nn.get("Execution_startComputeWithDependencies", fixtures.ready_execution, [first], 1, 0)
    for event in (second, first):
        assert call_function(nn, "Event_wait", [event]) == ResultCode.MISSED_DEADLINE_TRANSIENT
        assert "over 0.01 seconds" in nn.get_last_error()


def test_closed_fence_fails(nn, fixtures):
    reader, writer = os.pipe()
    event = nn.get("Event_createFromSyncFenceFd", reader)
    os.close(reader)
    os.close(writer)
    assert call_function(nn, "Event_wait", [event]) == ResultCode.OP_FAILED
    assert (
        call_function(nn, "Execution_startComputeWithDependencies", [fixtures.ready_execution, [event], 1, 0, OUT])
        == ResultCode.OP_FAILED
    )
    nn.Event_free(event)


def test_compilation_finish_generates_code(nn, fixtures, monkeypatch):
    compilation = fixtures.build_add_model().compile(backend="native").handle
    monkeypatch.setattr(NativeBackend, "compile_stage", lambda *_: pytest.fail("the execution compiled"))
    assert call_function(nn, "Execution_compute", [fixtures.create_execution(compilation)]) == ResultCode.NO_ERROR


def get_object(handle):
    return boundary.resolve_handle(ffi.cast("void *", handle), object, "handle")


@pytest.mark.parametrize(
    ("preference", "thread_count"),
    [(PreferenceCode.PREFER_LOW_POWER, 1), (PreferenceCode.PREFER_SUSTAINED_SPEED, None)],
)
def test_preference_selects_thread_count_on_native_device(nn, fixtures, preference, thread_count):
    nn.Compilation_setPreference(fixtures.unfinished_compilation, preference)
    nn.Compilation_finish(fixtures.unfinished_compilation)
    compiled = get_object(fixtures.unfinished_compilation).get_compiled_model()
    assert (compiled.backend, compiled.threads) == ("native", thread_count)


def test_busy_burst_is_rejected(nn, fixtures):
    arguments = [fixtures.ready_execution, fixtures.burst]
    with get_object(fixtures.burst).compute_lock:
        assert call_function(nn, "Execution_burstCompute", arguments) == ResultCode.BAD_STATE
    assert call_function(nn, "Execution_burstCompute", arguments) == ResultCode.NO_ERROR


def test_fenced_execution_timeout(nn, fixtures):
    event = nn.get("Execution_startComputeWithDependencies", fixtures.ready_execution, NULL, 0, 1)
    assert call_function(nn, "Event_wait", [event]) == ResultCode.MISSED_DEADLINE_TRANSIENT


def test_result_shape_must_match_output_type(nn, fixtures):
    execution = fixtures.new_dynamic_execution
    for index in range(2):
        nn.Execution_setInput(execution, index, VECTOR.pointer, *DATA)
    nn.Execution_setOutput(execution, 0, LONGER_VECTOR.pointer, PADDED[0], 20)
    assert call_function(nn, "Execution_compute", [execution]) == ResultCode.OP_FAILED


def test_failed_computation_invalidates_output_memory(nn, fixtures):
    nn.MemoryDesc_addOutputRole(fixtures.desc, fixtures.compilation, 0, 1)
    nn.Memory_copy(fixtures.memory, fixtures.device_memory)
    execution = fixtures.new_execution
    for index in range(2):
        nn.Execution_setInput(execution, index, NULL, *DATA)
    nn.Execution_setOutputFromMemory(execution, 0, NULL, fixtures.device_memory, 0, 0)
    nn.Execution_setTimeout(execution, 1)
    assert call_function(nn, "Execution_compute", [execution]) == ResultCode.MISSED_DEADLINE_TRANSIENT
    assert call_function(nn, "Memory_copy", [fixtures.device_memory, fixtures.memory]) == ResultCode.BAD_DATA


def test_any_nonzero_byte_is_true(nn):
    model = CModel(nn)
    x, y, is_equal = (model.add_operand("TENSOR_BOOL8", [4]) for _ in range(3))
    model.add_operation("EQUAL", [x, y], [is_equal])
    compiled = finish_model(model, [x, y], [is_equal]).compile()
    (result,) = compiled.run(np.uint8([0, 1, 2, 128]), np.uint8([4, 4, 4, 4]))
    assert result.view(np.uint8).tolist() == [0, 1, 1, 1]
