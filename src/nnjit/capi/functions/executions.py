"""The `ANeuralNetworksExecution_` and `ANeuralNetworksEvent_` functions."""

import os
from typing import Any

from nnjit.capi.boundary import (
    NewHandle,
    NullablePointer,
    Pointer,
    create_handle,
    export_status_function,
    export_value_function,
    release_handle,
    resolve_handle,
    resolve_handles,
    view_caller_buffer,
)
from nnjit.capi.compilation import Burst, Compilation, Direction
from nnjit.capi.enums import DurationCode
from nnjit.capi.errors import BadDataError, BadStateError, convert_enum
from nnjit.capi.events import Completion, Event, Fence
from nnjit.capi.execution import Execution
from nnjit.capi.functions.models import read_dimensions
from nnjit.capi.functions.runtime import convert_timeout, convert_to_seconds
from nnjit.capi.memory import Memory, refine_operand
from nnjit.nnapi.graph import Operand

_UNKNOWN_DURATION = 2**64 - 1


@export_status_function("ANeuralNetworksExecution_create")
def create(compilation: Compilation, execution: NewHandle) -> None:
    execution[0] = create_handle(Execution(compilation))


@export_value_function("ANeuralNetworksExecution_free")
def free(execution: NullablePointer) -> None:
    release_handle(execution, Execution)


@export_status_function("ANeuralNetworksExecution_setReusable")
def set_reusable(execution: Execution, reusable: bool) -> None:
    execution.require_unstarted()
    execution.is_reusable = reusable


@export_status_function("ANeuralNetworksExecution_enableInputAndOutputPadding")
def enable_padding(execution: Execution, enable: bool) -> None:
    execution.allow_padding(enable)


@export_status_function("ANeuralNetworksExecution_setMeasureTiming")
def set_measure_timing(execution: Execution, measure: bool) -> None:
    execution.compilation.require_one_device()
    execution.require_unstarted()
    execution.measures_timing = measure


@export_status_function("ANeuralNetworksExecution_setTimeout")
def set_timeout(execution: Execution, duration: int) -> None:
    execution.compilation.require_one_device()
    execution.require_unstarted()
    execution.timeout = convert_timeout(duration)


@export_status_function("ANeuralNetworksExecution_setLoopTimeout")
def set_loop_timeout(execution: Execution, duration: int) -> None:
    execution.require_unstarted()
    execution.loop_timeout = convert_to_seconds(duration)


def _apply_type(operand: Operand, type: Any, require_full_shape: bool) -> Operand:
    """Return `operand` with the dimensions of `type`, which may be null.

    `type` may fill in the rank and dimensions that the model leaves unspecified, and must repeat all the others.
    """
    if type:
        if (type.type, type.scale, type.zeroPoint) != (operand.type, operand.scale, operand.zero_point):
            raise BadDataError(
                f"type {type.type}, scale {type.scale:g} and zero point {type.zeroPoint} differ from {operand}"
            )
        dims = read_dimensions(type)
        refined = refine_operand(operand, dims)
        if refined.dims != dims:
            raise BadDataError(f"type has dimensions {list(dims)}, which are less specified than those of {operand}")
        operand = refined
    if require_full_shape and not operand.has_known_shape:
        raise BadDataError(f"{operand} has unspecified dimensions; pass a type that specifies all of them")
    return operand


def _export_setters(name: str, direction: Direction) -> None:
    is_input = direction == Direction.INPUT

    @export_status_function(f"ANeuralNetworksExecution_{name}")
    def set_buffer(
        execution: Execution, index: int, type: NullablePointer, buffer: NullablePointer, length: int
    ) -> None:
        data = view_caller_buffer(buffer, length)
        operand = _apply_type(execution.get_settable_operand(direction, index), type, is_input and data is not None)
        execution.set_buffer(direction, index, operand, data)

    @export_status_function(f"ANeuralNetworksExecution_{name}FromMemory")
    def set_memory(
        execution: Execution, index: int, type: NullablePointer, memory: Memory, offset: int, length: int
    ) -> None:
        operand = _apply_type(execution.get_settable_operand(direction, index), type, is_input)
        execution.set_memory(direction, index, operand, memory, offset, length)


_export_setters("setInput", Direction.INPUT)
_export_setters("setOutput", Direction.OUTPUT)


@export_status_function("ANeuralNetworksExecution_compute")
def compute(execution: Execution) -> None:
    execution.compute()


@export_status_function("ANeuralNetworksExecution_burstCompute")
def burst_compute(execution: Execution, burst: Burst) -> None:
    if burst.compilation is not execution.compilation:
        raise BadDataError("the burst and the execution come from different compilations")
    if not burst.compute_lock.acquire(blocking=False):
        raise BadStateError("the burst is computing another execution")
    try:
        execution.compute()
    finally:
        burst.compute_lock.release()


@export_status_function("ANeuralNetworksExecution_startCompute")
def start(execution: Execution, event: NewHandle) -> None:
    event[0] = create_handle(Completion(execution.start()))


@export_status_function("ANeuralNetworksExecution_startComputeWithDependencies")
def start_with_dependencies(
    execution: Execution, dependencies: NullablePointer, count: int, duration: int, event: NewHandle
) -> None:
    events = resolve_handles(dependencies, count, Event, "dependencies")
    if duration:
        execution.compilation.require_one_device()
    execution.require_output_shapes()
    event[0] = create_handle(Completion(execution.start(events, convert_timeout(duration))))


@export_status_function("ANeuralNetworksExecution_getOutputOperandRank")
def get_output_rank(execution: Execution, index: int, rank: Pointer) -> None:
    rank[0] = len(execution.get_output_shape(index))
    execution.require_sufficient_size(index)


@export_status_function("ANeuralNetworksExecution_getOutputOperandDimensions")
def get_output_dimensions(execution: Execution, index: int, dimensions: Pointer) -> None:
    shape = execution.get_output_shape(index)
    if not shape:
        raise BadDataError(f"output {index} is a scalar, so it has no dimensions")
    dimensions[0 : len(shape)] = shape
    execution.require_sufficient_size(index)


@export_status_function("ANeuralNetworksExecution_getDuration")
def get_duration(execution: Execution, code: int, duration: Pointer) -> None:
    duration[0] = _UNKNOWN_DURATION  # NNAPI requires this value on failure.
    duration[0] = execution.get_duration(convert_enum(DurationCode, code))


@export_status_function("ANeuralNetworksEvent_createFromSyncFenceFd")
def create_fence(fd: int, event: NewHandle) -> None:
    if fd <= 0:
        raise BadDataError(f"a fence's file descriptor must be positive, not {fd}")
    event[0] = create_handle(Fence(fd))


@export_status_function("ANeuralNetworksEvent_getSyncFenceFd")
def get_fence_fd(event: NullablePointer, fd: Pointer) -> None:
    fd[0] = -1
    fence = resolve_handle(event, Event, "event")
    if not isinstance(fence, Fence):
        raise BadDataError("the event is not backed by a fence")
    fd[0] = os.dup(fence.fd)


@export_status_function("ANeuralNetworksEvent_wait")
def wait(event: Event) -> None:
    event.wait()


@export_value_function("ANeuralNetworksEvent_free")
def free_event(event: NullablePointer) -> None:
    released = release_handle(event, Event)
    if isinstance(released, Completion):
        released.wait_without_raising()
