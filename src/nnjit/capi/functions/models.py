"""The `ANeuralNetworksModel_` functions."""

import mmap
from typing import Any

from nnjit.capi.boundary import (
    NewHandle,
    NullablePointer,
    Pointer,
    create_handle,
    export_status_function,
    export_value_function,
    read_array,
    release_handle,
    view_caller_buffer,
)
from nnjit.capi.errors import BadDataError
from nnjit.capi.functions.runtime import resolve_devices
from nnjit.capi.memory import Memory
from nnjit.nnapi import Model


def read_dimensions(type: Any) -> tuple[int, ...]:
    """Return the dimensions of an `ANeuralNetworksOperandType`."""
    return tuple(_read_struct_array(type.dimensions, type.dimensionCount, "dimensions"))


def _read_struct_array(pointer: Any, count: int, name: str) -> list[Any]:
    """Return an array member of a struct, for which NNAPI reports a null pointer as BAD_DATA."""
    if bool(pointer) != bool(count):
        raise BadDataError(f"{name} must be null if and only if the count is 0, and the count is {count}")
    return read_array(pointer, count, name)


@export_status_function("ANeuralNetworksModel_create")
def create(model: NewHandle) -> None:
    model[0] = create_handle(Model())


@export_value_function("ANeuralNetworksModel_free")
def free(model: NullablePointer) -> None:
    release_handle(model, Model)


@export_status_function("ANeuralNetworksModel_addOperand")
def add_operand(model: Model, type: Pointer) -> None:
    model.add_operand(type.type, read_dimensions(type), type.scale, type.zeroPoint)


@export_status_function("ANeuralNetworksModel_setOperandValue")
def set_value(model: Model, index: int, buffer: NullablePointer, length: int) -> None:
    model.set_operand_value(index, view_caller_buffer(buffer, length))


@export_status_function("ANeuralNetworksModel_setOperandValueFromMemory")
def set_value_from_memory(model: Model, index: int, memory: Memory, offset: int, length: int) -> None:
    model.set_operand_value(index, memory.get_region(offset, length, mmap.PROT_READ))


@export_status_function("ANeuralNetworksModel_setOperandValueFromModel")
def set_value_from_model(model: Model, index: int, value: Model) -> None:
    model.set_operand_model(index, value)


@export_status_function("ANeuralNetworksModel_setOperandSymmPerChannelQuantParams")
def set_channel_scales(model: Model, index: int, channels: Pointer) -> None:
    scales = _read_struct_array(channels.scales, channels.scaleCount, "scales")
    model.set_operand_channel_scales(index, channels.channelDim, scales)


@export_status_function("ANeuralNetworksModel_addOperation")
def add_operation(
    model: Model, type: int, input_count: int, inputs: Pointer, output_count: int, outputs: Pointer
) -> None:
    model.add_operation(type, inputs[0:input_count], outputs[0:output_count])


@export_status_function("ANeuralNetworksModel_identifyInputsAndOutputs")
def identify_inputs_and_outputs(
    model: Model, input_count: int, inputs: Pointer, output_count: int, outputs: Pointer
) -> None:
    model.identify_inputs_and_outputs(inputs[0:input_count], outputs[0:output_count])


@export_status_function("ANeuralNetworksModel_relaxComputationFloat32toFloat16")
def relax_float32(model: Model, allow: bool) -> None:
    model.relax_float32(allow)


@export_status_function("ANeuralNetworksModel_finish")
def finish(model: Model) -> None:
    model.finish()


@export_status_function("ANeuralNetworksModel_getSupportedOperationsForDevices")
def get_supported_operations(model: Model, devices: Pointer, count: int, supported: Pointer) -> None:
    resolve_devices(devices, count)
    is_supported = model.supported_operations()
    supported[0 : len(is_supported)] = is_supported
