"""The binary format of a plan: a program for a small register machine, which computes sizes and calls kernels.

A plan is an array of int64 words, and holds no address. It starts with a `PlanHeader`, which a `TensorRecord` for
each input and output follows. The *prologue* runs whenever an input's shape has changed: it checks the guards, computes
sizes and offsets, and reserves memory. The *body* runs every time.

An instruction's first word is `opcode | field << 8`. Most of its other words are *operands*, which stand for
`registers[index] + constant`. Register 0 is always 0, and the next ones hold the addresses of the constant segments.
"""

import ctypes
import enum

OPCODE_BITS = 8
REGISTER_BITS = 22
MAX_CONSTANT = 2 ** (63 - REGISTER_BITS) - 1
MAX_CALL_ARGUMENTS = 256
FIRST_SEGMENT_REGISTER = 1
BLOCK_REGISTER_COUNT = 2  # a block of memory has its address in one register, and its capacity in the next
WORD_BYTES = 8
MAX_SHARE_RATIO = 2  # between the shares of the fastest and the slowest thread


class Opcode(enum.IntEnum):
    """Each comment gives the field, then the words that follow. A distance counts words from the instruction."""

    CALL = 0  # argument count; the kernel's offset in the code, operands
    MULTIPLY_ADD = enum.auto()  # destination; a, b, c. Overflow fails like a guard.
    FLOOR_DIVIDE = enum.auto()  # destination; a, b. The result is 0 unless b is positive.
    MIN = enum.auto()  # destination; a, b
    MAX = enum.auto()  # destination; a, b
    LOAD = enum.auto()  # destination; address, the byte count of a signed integer
    STORE = enum.auto()  # unused; address, the value of an int64
    JUMP_IF_NEGATIVE = enum.auto()  # distance; a
    CHECK = enum.auto()  # 0 for a guard, or 1 + the index of an assertion; a, which fails if negative
    RESERVE = enum.auto()  # a block's register; the byte count. The contents are not preserved.
    PARALLEL = enum.auto()  # the task index's register; task count, distance, capture count, registers, instructions
    SPLIT = enum.auto()  # destination; a size, a task index, the task count. Where that task's share starts.
    START_LOOP = enum.auto()  # the loop's index. Starts the clock of an outermost while loop.
    POLL = enum.auto()  # unused. Yields from time to time, so that the caller can check for timeouts and signals.
    READ_CLOCK = enum.auto()  # destination, in nanoseconds
    RETURN = enum.auto()


class Status(enum.IntEnum):
    OK = 0
    MISMATCH = enum.auto()  # an array does not fit the plan, or a guard on the inputs' shapes failed
    GUARD_FAILED = enum.auto()  # a guard on a size that depends on data failed
    ASSERTION_FAILED = enum.auto()
    OUT_OF_MEMORY = enum.auto()
    YIELDED = enum.auto()  # the run can be resumed
    TIMED_OUT = enum.auto()


def record[T: type[ctypes.Structure]](cls: T) -> T:
    """Complete a structure that Python and generated code share. Each annotated field is an int64."""
    cls._fields_ = [(name, ctypes.c_int64) for name in cls.__annotations__]
    return cls


@record
class PlanHeader(ctypes.Structure):
    register_count: int
    segment_count: int
    thread_count: int  # the largest number of tasks in a parallel region
    input_count: int
    output_count: int
    prologue: int  # this and the next two are word indices
    body: int
    blocks: int  # the list of the blocks' registers
    block_count: int


@record
class TensorRecord(ctypes.Structure):
    """The tensor is contiguous. A symbolic size of an input is a bare register, which the caller sets."""

    address: int  # an operand
    item_size: int
    rank: int
    shape: int  # the word index of `rank` operands
    is_owned_by_plan: int  # true for an output whose shape depends on data. Its address is valid after the run.


def encode_operand(register: int, constant: int) -> int:
    return constant << REGISTER_BITS | register


def decode_operand(word: int) -> tuple[int, int]:
    return word & (2**REGISTER_BITS - 1), word >> REGISTER_BITS
