"""The `ANeuralNetworksCompilation_` and `ANeuralNetworksBurst_` functions."""

import os
from pathlib import Path

from nnjit.capi.boundary import (
    NewHandle,
    NullablePointer,
    Pointer,
    create_handle,
    export_status_function,
    export_value_function,
    ffi,
    release_handle,
)
from nnjit.capi.compilation import Burst, Compilation, Direction
from nnjit.capi.enums import PreferenceCode, PriorityCode
from nnjit.capi.errors import convert_enum
from nnjit.capi.functions.runtime import convert_timeout, resolve_devices
from nnjit.nnapi import Model

_CACHE_LINE_BYTES = 64
_NO_PADDING = 1  # Kernels never read or write past the end of a buffer.


@export_status_function("ANeuralNetworksCompilation_create")
def create(model: Model, compilation: NewHandle) -> None:
    compilation[0] = create_handle(Compilation(model))


@export_status_function("ANeuralNetworksCompilation_createForDevices")
def create_for_devices(model: Model, devices: Pointer, count: int, compilation: NewHandle) -> None:
    compilation[0] = create_handle(Compilation(model, resolve_devices(devices, count)))


@export_value_function("ANeuralNetworksCompilation_free")
def free(compilation: NullablePointer) -> None:
    release_handle(compilation, Compilation)


@export_status_function("ANeuralNetworksCompilation_setPreference")
def set_preference(compilation: Compilation, preference: int) -> None:
    compilation.require_unfinished()
    compilation.preference = convert_enum(PreferenceCode, preference)


@export_status_function("ANeuralNetworksCompilation_setPriority")
def set_priority(compilation: Compilation, priority: int) -> None:
    """Only validates `priority`: executions are never queued, so there is nothing to order."""
    compilation.require_unfinished()
    convert_enum(PriorityCode, priority)


@export_status_function("ANeuralNetworksCompilation_setTimeout")
def set_timeout(compilation: Compilation, duration: int) -> None:
    compilation.require_unfinished()
    compilation.require_one_device()
    compilation.timeout = convert_timeout(duration)


@export_status_function("ANeuralNetworksCompilation_setCaching")
def set_caching(compilation: Compilation, directory: Pointer, token: Pointer) -> None:
    """The cache is content-addressed and ignores `token`, so a wrongly reused token cannot load the wrong code."""
    compilation.require_unfinished()
    compilation.cache = Path(os.fsdecode(ffi.string(directory)), "nnjit").absolute()


@export_status_function("ANeuralNetworksCompilation_finish")
def finish(compilation: Compilation) -> None:
    compilation.finish()


def _export_memory_preference(name: str, direction: Direction, size: int) -> None:
    @export_status_function(f"ANeuralNetworksCompilation_getPreferredMemory{name}")
    def get_preference(compilation: Compilation, index: int, result: Pointer) -> None:
        compilation.get_compiled_model()
        compilation.get_operand(direction, index)
        result[0] = size


_export_memory_preference("AlignmentForInput", Direction.INPUT, _CACHE_LINE_BYTES)
_export_memory_preference("AlignmentForOutput", Direction.OUTPUT, _CACHE_LINE_BYTES)
_export_memory_preference("PaddingForInput", Direction.INPUT, _NO_PADDING)
_export_memory_preference("PaddingForOutput", Direction.OUTPUT, _NO_PADDING)


@export_status_function("ANeuralNetworksBurst_create")
def create_burst(compilation: Compilation, burst: NewHandle) -> None:
    burst[0] = create_handle(Burst(compilation))


@export_value_function("ANeuralNetworksBurst_free")
def free_burst(burst: NullablePointer) -> None:
    release_handle(burst, Burst)
