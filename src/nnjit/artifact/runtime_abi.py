"""The structures through which Python, and other callers, use the runtime library."""

import ctypes

from nnjit.artifact.plan import record


@record
class Context(ctypes.Structure):
    """The mutable state of one run at a time. `nnjit_create_context` allocates it."""

    plan: int
    code: int
    registers: int  # `register_count` words for each task of a parallel region; the first are the caller's
    pool: int  # or null
    allocate: int  # void *(size_t), aligned to a cache line
    release: int  # void (void *)
    allocates_exactly: int  # blocks get no spare capacity, so that guard pages can follow them
    is_prepared: int  # the prologue has run for the current shapes
    has_acquired_pool: int
    resume_position: int
    failure_index: int
    loop_index: int
    finished_loop_duration: int  # of this run's finished loops. This and the next four are in nanoseconds.
    loop_start_time: int
    last_poll_time: int
    next_yield_time: int
    yield_interval: int
    poll_countdown: int
    poll_interval: int


@record
class ArrayRecord(ctypes.Structure):
    """What a binding requires of an input, or creates for an output."""

    dtype: int  # the address of a NumPy dtype
    contents: int  # the bytes that an input must have, if the plan is specialised on them
    content_bytes: int
    aliased_input: int  # of an output: 0, or 1 + the index of the input that may be the same array
    staging_array: int  # null, or the ndarray that takes the result while that input is still needed
    start: int  # this and the next two describe the array of the current `run_into`
    stop: int
    is_staged: int


@record
class Binding(ctypes.Structure):
    """A context, followed by an `ArrayRecord` for each input and each output of its plan."""

    context: int
    poll: int  # a Python callable, which raises to end a long loop


@record
class EntrySlot(ctypes.Structure):
    """Connects `CompiledModel.run` to a binding. Only the holder of the lock may use or change the other fields."""

    lock: int
    binding: int  # or null
    argument_count: int  # the plan's further inputs are state, which keeps the addresses of the last run


@record
class DelegateTable(ctypes.Structure):
    """The user data of a node of LiteRT's delegate. A `DelegateTensor` for each input and each output follows it."""

    slot: int  # the compiled model's EntrySlot, or null
    loop_timeout: int  # in nanoseconds
    status: int  # of the last native run


@record
class DelegateTensor(ctypes.Structure):
    tensor_index: int
    staging_buffer: int  # or null; for an output that must not be written during the run


class MethodDefinition(ctypes.Structure):
    """CPython's PyMethodDef."""

    _fields_ = (("name", ctypes.c_char_p), ("code", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p))


ENTRY_FALLBACK_INDEX, ENTRY_SLOT_INDEX = 0, 1
"""Positions in the tuple that is the `self` of `CompiledModel.run`."""
