"""How the type passed to `setInput` or `setOutput` may relate to the dimensions that the model declares."""

import itertools
import mmap
import tempfile

import numpy as np
import pytest
from c_client import NULL, CModel, Type, get_pointer_and_length

from nnjit.nnapi import ResultCode
from support.nnapi_graphs import finish_model

FULL, UNKNOWN_DIMENSION, UNKNOWN_RANK, NULL_TYPE = (2, 3), (2, 0), (), None
OTHER_UNKNOWN_DIMENSION, OTHER_RANK = (0, 3), (2, 3, 1)
MODEL_DIMS = [FULL, UNKNOWN_DIMENSION, UNKNOWN_RANK]
EXECUTION_DIMS = [FULL, UNKNOWN_DIMENSION, OTHER_UNKNOWN_DIMENSION, UNKNOWN_RANK, OTHER_RANK, NULL_TYPE]

# By the model's dimensions: the execution's dimensions that are accepted. All others are BAD_DATA.
ACCEPTED_FOR_INPUT = {FULL: [FULL, NULL_TYPE], UNKNOWN_DIMENSION: [FULL], UNKNOWN_RANK: [FULL, OTHER_RANK]}
ACCEPTED_FOR_OUTPUT_OR_OMITTED = {
    FULL: [FULL, NULL_TYPE],
    UNKNOWN_DIMENSION: [FULL, UNKNOWN_DIMENSION, NULL_TYPE],
    UNKNOWN_RANK: EXECUTION_DIMS,
}
VALUES = np.arange(6, dtype=np.float32).reshape(FULL)


def compile_negation(nn, dims):
    model = CModel(nn)
    x, y = (model.add_operand("TENSOR_FLOAT32", dims) for _ in range(2))
    model.add_operation("NEG", [x], [y])
    return finish_model(model, [x], [y]).compile(backend="reference").handle


def create_file_memory(nn):
    with tempfile.TemporaryFile() as file:
        file.truncate(VALUES.nbytes)
        return nn.get("Memory_createFromFd", VALUES.nbytes, mmap.PROT_READ | mmap.PROT_WRITE, file.fileno(), 0)


def create_device_memory(nn, compilation, direction):
    descriptor = nn.get("MemoryDesc_create")
    getattr(nn, f"MemoryDesc_add{direction}Role")(descriptor, compilation, 0, 1.0)
    nn.MemoryDesc_finish(descriptor)
    return nn.get("Memory_createFromDesc", descriptor)


@pytest.mark.parametrize("storage", ["buffer", "omitted", "file memory", "device memory"])
@pytest.mark.parametrize("direction", ["Input", "Output"])
def test_result_code_for_each_pair_of_dimensions(nn, direction, storage):
    accepted = ACCEPTED_FOR_INPUT if direction == "Input" and storage != "omitted" else ACCEPTED_FOR_OUTPUT_OR_OMITTED
    actual, expected = {}, {}
    for model_dims, execution_dims in itertools.product(MODEL_DIMS, EXECUTION_DIMS):
        compilation = compile_negation(nn, model_dims)
        suffix, *arguments = {
            "buffer": ("", *get_pointer_and_length(VALUES)),
            "omitted": ("", NULL, 0),
            "file memory": ("FromMemory", create_file_memory(nn), 0, VALUES.nbytes),
            "device memory": ("FromMemory", create_device_memory(nn, compilation, direction), 0, 0),
        }[storage]
        type = None if execution_dims is NULL_TYPE else Type("TENSOR_FLOAT32", execution_dims)
        setter = nn.get_function(f"Execution_set{direction}{suffix}")
        code = setter(nn.get("Execution_create", compilation), 0, type.pointer if type else NULL, *arguments)
        actual[model_dims, execution_dims] = ResultCode(code)
        is_accepted = execution_dims in accepted[model_dims]
        expected[model_dims, execution_dims] = ResultCode.NO_ERROR if is_accepted else ResultCode.BAD_DATA
    assert actual == expected


def test_descriptor_dimensions_do_not_complete_an_input_type(nn):
    compilation = compile_negation(nn, UNKNOWN_DIMENSION)
    descriptor = nn.get("MemoryDesc_create")
    nn.MemoryDesc_addInputRole(descriptor, compilation, 0, 1.0)
    nn.MemoryDesc_setDimensions(descriptor, len(FULL), FULL)
    nn.MemoryDesc_finish(descriptor)
    memory, execution = nn.get("Memory_createFromDesc", descriptor), nn.get("Execution_create", compilation)
    assert nn.get_function("Execution_setInputFromMemory")(execution, 0, NULL, memory, 0, 0) == ResultCode.BAD_DATA
    assert "has unspecified dimensions" in nn.get_last_error()


@pytest.mark.parametrize("model_dims", MODEL_DIMS)
def test_rejected_type_can_be_corrected(nn, model_dims):
    execution, output = nn.get("Execution_create", compile_negation(nn, model_dims)), np.empty_like(VALUES)
    incomplete, complete = Type("TENSOR_FLOAT32", UNKNOWN_DIMENSION), Type("TENSOR_FLOAT32", FULL)
    set_input = nn.get_function("Execution_setInput")
    assert set_input(execution, 0, incomplete.pointer, *get_pointer_and_length(VALUES)) == ResultCode.BAD_DATA
    nn.Execution_setInput(execution, 0, complete.pointer, *get_pointer_and_length(VALUES))
    nn.Execution_setOutput(execution, 0, NULL, *get_pointer_and_length(output))
    nn.Execution_compute(execution)
    np.testing.assert_array_equal(output, -VALUES)
