"""The instructions of a plan, in plans that are written by hand."""

import ctypes

import numpy as np
import pytest

from nnjit.artifact.plan import (
    MAX_CONSTANT,
    MAX_SHARE_RATIO,
    OPCODE_BITS,
    Opcode,
    PlanHeader,
    Status,
    decode_operand,
    encode_operand,
)
from nnjit.artifact.runtime_abi import Context
from nnjit.dispatch.host import get_runtime_library
from nnjit.support.memory import get_address

REGISTER_COUNT = 16
MEMORY, BLOCK = 1, 8  # the registers of a segment's address, and of a block
INT64_MAX = 2**63 - 1


def encode_constant(value):
    return encode_operand(0, value)


def encode_register(index, addend=0):
    return encode_operand(index, addend)


def encode_instruction(opcode, field=0, *words):
    return [opcode | field << OPCODE_BITS, *words]


class PlanRunner:
    """A context for a plan without tensors. The offset of a kernel is its address."""

    def __init__(self, *instructions, thread_count=1):
        self.library, self.memory = get_runtime_library(), np.zeros(8, np.int64)
        start = ctypes.sizeof(PlanHeader) // 8
        header = PlanHeader(REGISTER_COUNT, 1, thread_count, 0, 0, start + 1, start + 2, start, 1)
        words = [BLOCK, Opcode.RETURN, *(word for words in instructions for word in words), Opcode.RETURN]
        self._plan = np.concatenate([np.frombuffer(header, np.int64), np.array(words, np.int64)])
        segments = np.array([get_address(self.memory)])
        pool = self.library.get_pool(thread_count) if thread_count > 1 else 0
        self._address = self.library.create_context(get_address(self._plan), 0, get_address(segments), pool)
        self.context = Context.from_address(self._address)
        self.registers = (ctypes.c_int64 * REGISTER_COUNT).from_address(self.context.registers)

    def __del__(self):
        self.library.destroy_context(self._address)

    def run(self, function="nnjit_run", argument=0, **registers):
        for name, value in registers.items():
            self.registers[int(name.removeprefix("r"))] = value
        return Status(ctypes.CFUNCTYPE(*[ctypes.c_int64] * 3)(self.library.exports[function])(self._address, argument))


@pytest.mark.parametrize("constant", [0, -1, MAX_CONSTANT, -MAX_CONSTANT])
def test_an_operand_is_a_register_plus_a_constant(constant):
    assert decode_operand(encode_register(2, constant)) == (2, constant)
    runner = PlanRunner(
        encode_instruction(
            Opcode.MULTIPLY_ADD, 4, encode_register(2, constant), encode_constant(-3), encode_register(3)
        )
    )
    assert (runner.run(r2=5, r3=7), runner.registers[4]) == (Status.OK, (5 + constant) * -3 + 7)


@pytest.mark.parametrize(("a", "b", "c"), [(2**32, 2**31, 0), (INT64_MAX, 1, 1), (-(2**62), 2, -1)])
def test_overflow_fails_like_a_guard(a, b, c):
    runner = PlanRunner(
        encode_instruction(Opcode.MULTIPLY_ADD, 5, encode_register(2), encode_register(3), encode_register(4))
    )
    assert runner.run(r2=a, r3=b, r4=c) == Status.GUARD_FAILED


@pytest.mark.parametrize(
    ("opcode", "function"), [(Opcode.MIN, min), (Opcode.MAX, max), (Opcode.FLOOR_DIVIDE, lambda a, b: b > 0 and a // b)]
)
def test_binary_operations(opcode, function):
    runner, values = (
        PlanRunner(encode_instruction(opcode, 4, encode_register(2), encode_register(3))),
        [-(2**63), -7, -6, -1, 0, 1, 3, 7, INT64_MAX],
    )
    for a in values:
        for b in values:
            assert (runner.run(r2=a, r3=b), runner.registers[4]) == (Status.OK, function(a, b))


@pytest.mark.parametrize("nbytes", [1, 2, 4, 8])
def test_a_load_extends_the_sign(nbytes):
    value = -0x0102_0304_7506_7778
    runner = PlanRunner(
        encode_instruction(Opcode.STORE, 0, encode_register(MEMORY, 8), encode_register(2)),
        encode_instruction(Opcode.LOAD, 3, encode_register(MEMORY, 8), encode_constant(nbytes)),
    )
    runner.run(r2=value)
    assert runner.memory[:3].tolist() == [0, value, 0]
    assert runner.registers[3] == runner.memory[1:].view(f"i{nbytes}")[0] < 0


def test_jumps_form_a_loop():
    runner = PlanRunner(
        encode_instruction(Opcode.JUMP_IF_NEGATIVE, 12, encode_register(2)),
        encode_instruction(Opcode.MULTIPLY_ADD, 3, encode_register(2), encode_register(2), encode_register(3)),
        encode_instruction(Opcode.MULTIPLY_ADD, 2, encode_register(2, -1), encode_constant(1), encode_constant(0)),
        encode_instruction(Opcode.JUMP_IF_NEGATIVE, -10, encode_constant(-1)),
    )
    assert (runner.run(r2=4, r3=0), runner.registers[3]) == (Status.OK, 30)


def test_a_failed_check_ends_the_run_and_names_its_assertion():
    runner = PlanRunner(
        encode_instruction(Opcode.CHECK, 0, encode_register(2)),
        encode_instruction(Opcode.CHECK, 6, encode_register(3)),
        encode_instruction(Opcode.STORE, 0, encode_register(MEMORY), encode_constant(1)),
    )
    assert runner.run(r2=-1, r3=0) == Status.GUARD_FAILED
    assert (runner.run(r2=0, r3=-1), runner.context.failure_index, runner.memory[0]) == (
        Status.ASSERTION_FAILED,
        5,
        0,
    )
    assert (runner.run(r2=0, r3=0), runner.memory[0]) == (Status.OK, 1)


def test_a_call_passes_its_evaluated_operands():
    calls = []
    kernel = ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_int64))(lambda arguments: calls.append(arguments[:3]))
    address = ctypes.cast(kernel, ctypes.c_void_p).value
    PlanRunner(
        encode_instruction(Opcode.CALL, 3, address, encode_register(2, 1), encode_constant(-5), encode_register(2))
    ).run(r2=40)
    assert calls == [[41, -5, 40]]


def test_a_block_only_grows_and_survives_a_failed_allocation():
    runner, capacities = PlanRunner(encode_instruction(Opcode.RESERVE, BLOCK, encode_register(2))), []
    for nbytes in (0, 1000, 10, 1001):
        assert runner.run(r2=nbytes) == Status.OK and runner.registers[BLOCK] % 64 == 0 < runner.registers[BLOCK]
        capacities.append(runner.registers[BLOCK + 1])
    assert capacities == [1, 1000, 1000, 1500]
    assert runner.run(r2=2**62) == Status.OUT_OF_MEMORY
    assert runner.run(r2=8) == Status.OK and runner.registers[BLOCK]


@pytest.mark.parametrize("thread_count", [1, 3])
@pytest.mark.parametrize("task_count", [1, 3, 7])
def test_each_task_of_a_region_runs_once_with_the_captured_registers(thread_count, task_count):
    body = [
        *encode_instruction(Opcode.MULTIPLY_ADD, 4, encode_register(3), encode_constant(8), encode_register(MEMORY)),
        *encode_instruction(Opcode.LOAD, 5, encode_register(4), encode_constant(8)),
        *encode_instruction(Opcode.MULTIPLY_ADD, 5, encode_register(3, 1), encode_register(2), encode_register(5)),
        *encode_instruction(Opcode.STORE, 0, encode_register(4), encode_register(5)),
        Opcode.RETURN,
    ]
    region = encode_instruction(Opcode.PARALLEL, 3, encode_constant(task_count), 6 + len(body), 2, MEMORY, 2, *body)
    runner = PlanRunner(region, thread_count=thread_count)
    for step in range(2000):
        runner.run(r2=step)
    assert runner.memory.tolist() == [sum(range(2000)) * (task + 1) * (task < task_count) for task in range(8)]


@pytest.mark.parametrize(("thread_count", "task_count"), [(1, 2), (2, 2), (2, 3), (3, 3)])
def test_shares_are_adjacent_and_bounded_while_one_task_is_slow(thread_count, task_count):
    size, task = 600, encode_register(3)
    body = [
        *encode_instruction(Opcode.MULTIPLY_ADD, 4, task, encode_constant(-30_000), encode_constant(-20_000)),
        *encode_instruction(Opcode.MULTIPLY_ADD, 4, encode_register(4, 1), encode_constant(1), encode_constant(0)),
        *encode_instruction(Opcode.JUMP_IF_NEGATIVE, -4, encode_register(4)),
        *encode_instruction(Opcode.MULTIPLY_ADD, 4, task, encode_constant(16), encode_register(MEMORY)),
    ]
    for n in range(2):
        body += encode_instruction(
            Opcode.SPLIT, 5, encode_constant(size), encode_register(3, n), encode_constant(task_count)
        )
        body += encode_instruction(Opcode.STORE, 0, encode_register(4, 8 * n), encode_register(5))
    region = encode_instruction(
        Opcode.PARALLEL, 3, encode_constant(task_count), 6 + len(body), 1, MEMORY, *body, Opcode.RETURN
    )
    runner = PlanRunner(region, thread_count=thread_count)
    for _ in range(100):
        runner.run()
        starts, stops = runner.memory[: 2 * task_count].reshape(-1, 2).T
        assert [*starts, size] == [0, *stops]
        assert max(stops - starts) <= MAX_SHARE_RATIO * (min(stops - starts) + 1) + 1


def test_an_endless_loop_yields_resumes_and_times_out():
    runner = PlanRunner(
        encode_instruction(Opcode.MULTIPLY_ADD, 3, encode_register(3, 1), encode_constant(1), encode_constant(0)),
        encode_instruction(Opcode.START_LOOP, 4),
        encode_instruction(Opcode.MULTIPLY_ADD, 2, encode_register(2, 1), encode_constant(1), encode_constant(0)),
        encode_instruction(Opcode.POLL),
        encode_instruction(Opcode.JUMP_IF_NEGATIVE, -5, encode_constant(-1)),
    )
    assert (runner.run(), runner.context.loop_index) == (Status.YIELDED, 4)
    iteration_count = runner.registers[2]
    assert runner.run(argument=True) == Status.YIELDED
    assert runner.registers[2] > iteration_count and runner.registers[3] == 1
    assert runner.run("nnjit_run_with_timeout", 5_000_000) == Status.TIMED_OUT
