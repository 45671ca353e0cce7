"""The `ANeuralNetworksMemory_` and `ANeuralNetworksMemoryDesc_` functions."""

from nnjit.capi.boundary import (
    NewHandle,
    NullablePointer,
    Pointer,
    create_handle,
    export_status_function,
    export_value_function,
    read_array,
    release_handle,
)
from nnjit.capi.compilation import Compilation, Direction
from nnjit.capi.errors import OpFailedError
from nnjit.capi.memory import FileMemory, Memory, MemoryDesc, Role


@export_status_function("ANeuralNetworksMemory_createFromFd")
def create_from_fd(size: int, protect: int, fd: int, offset: int, memory: NewHandle) -> None:
    memory[0] = create_handle(FileMemory(size, protect, fd, offset))


@export_status_function("ANeuralNetworksMemory_createFromDesc")
def create_from_desc(desc: MemoryDesc, memory: NewHandle) -> None:
    memory[0] = create_handle(desc.allocate())


@export_status_function("ANeuralNetworksMemory_createFromAHardwareBuffer")
def create_from_hardware_buffer(buffer: Pointer, memory: NewHandle) -> None:
    raise OpFailedError("AHardwareBuffer exists only on Android; use ANeuralNetworksMemory_createFromFd")


@export_status_function("ANeuralNetworksMemory_copy")
def copy(source: Memory, destination: Memory) -> None:
    if source is not destination:
        destination.copy_from(source)


@export_value_function("ANeuralNetworksMemory_free")
def free(memory: NullablePointer) -> None:
    release_handle(memory, Memory)  # type: ignore[type-abstract]


@export_status_function("ANeuralNetworksMemoryDesc_create")
def create_desc(desc: NewHandle) -> None:
    desc[0] = create_handle(MemoryDesc())


@export_value_function("ANeuralNetworksMemoryDesc_free")
def free_desc(desc: NullablePointer) -> None:
    release_handle(desc, MemoryDesc)


@export_status_function("ANeuralNetworksMemoryDesc_addInputRole")
def add_input_role(desc: MemoryDesc, compilation: Compilation, index: int, frequency: float) -> None:
    desc.add_role(Role(compilation, Direction.INPUT, index), frequency)


@export_status_function("ANeuralNetworksMemoryDesc_addOutputRole")
def add_output_role(desc: MemoryDesc, compilation: Compilation, index: int, frequency: float) -> None:
    desc.add_role(Role(compilation, Direction.OUTPUT, index), frequency)


@export_status_function("ANeuralNetworksMemoryDesc_setDimensions")
def set_dimensions(desc: MemoryDesc, rank: int, dimensions: NullablePointer) -> None:
    desc.set_dimensions(tuple(read_array(dimensions, rank, "dimensions")))


@export_status_function("ANeuralNetworksMemoryDesc_finish")
def finish_desc(desc: MemoryDesc) -> None:
    desc.finish()
