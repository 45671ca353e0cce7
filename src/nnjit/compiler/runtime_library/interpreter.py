"""The interpreter of plans. `artifact.plan` defines their format."""

from collections.abc import Callable

from nnjit.artifact.plan import (
    MAX_CALL_ARGUMENTS,
    OPCODE_BITS,
    REGISTER_BITS,
    WORD_BYTES,
    Opcode,
    PlanHeader,
    Status,
)
from nnjit.artifact.runtime_abi import Context
from nnjit.compiler.llvm.builder import Pointer, Variable, Vector, divide_unsigned
from nnjit.compiler.llvm.records import RecordPointer
from nnjit.compiler.runtime_library.module import RuntimeModule, call, emit_return, return_if, store_fields
from nnjit.ir import BOOL, INT8, INT16, INT32, INT64
from nnjit.prims import maximum, minimum, select

_FIRST_YIELD_NANOSECONDS = 1_000_000
_MAX_YIELD_NANOSECONDS = 50_000_000  # yielding to Python can cost a wait for the GIL, so the interval grows to this
_SHORT_POLL_NANOSECONDS = 20_000
_MAX_POLL_INTERVAL = 64  # iterations between readings of the clock
_REGION_HEADER_WORDS = 4


def define_functions(module: RuntimeModule) -> None:
    _Interpreter(module).emit()
    _define_run_task(module)


def get_word_address(words: Pointer, index: Vector | int) -> Pointer:
    return words + index * WORD_BYTES


def get_register_index(operand: Vector) -> Vector:
    mask: int = 2**REGISTER_BITS - 1
    return operand & mask


def evaluate_operand(registers: Pointer, operand: Vector) -> Vector:
    return get_word_address(registers, get_register_index(operand)).load() + (operand >> REGISTER_BITS)


def get_loop_duration(context: RecordPointer) -> Vector:
    """Return the nanoseconds that the run has spent in while loops."""
    return context.finished_loop_duration.load() + (context.last_poll_time.load() - context.loop_start_time.load())


def _define_run_task(module: RuntimeModule) -> None:
    """`nnjit_run_task(context, region, task_index, thread_index)` runs one task of a PARALLEL instruction."""
    f = module.define("nnjit_run_task", "ppii")
    context, (region, task_index, thread_index) = RecordPointer(f.parameters[0], Context), f.parameters[1:]
    register_count = RecordPointer(context.plan.load_pointer(), PlanHeader).register_count.load()
    shared = context.registers.load_pointer()
    registers = get_word_address(shared, thread_index * register_count)
    capture_count, captures = get_word_address(region, 3).load(), get_word_address(region, _REGION_HEADER_WORDS)
    with f.if_then(thread_index > 0), f.loop(capture_count) as position:
        register = get_word_address(captures, position).load()
        get_word_address(registers, register).store(get_word_address(shared, register).load())
    get_word_address(registers, region.load() >> OPCODE_BITS).store(task_index)
    emit_return(f, call(f, "nnjit_interpret", context.base, registers, get_word_address(captures, capture_count)))


class _Interpreter:
    """Emits `nnjit_interpret(context, registers, position)`, which returns a Status.

    Each handler returns the distance to the next instruction, in words.
    """

    def __init__(self, module: RuntimeModule) -> None:
        self._module = module
        self._f = f = module.define("nnjit_interpret", "ppp")
        self._context = RecordPointer(f.parameters[0], Context)
        self._registers: Pointer = f.parameters[1]
        self._instruction: Pointer
        self._field: Vector

    def emit(self) -> None:
        f, position = self._f, Variable(self._f.parameters[2])
        handlers: dict[Opcode, Callable[[], Vector | int]] = {
            opcode: getattr(self, f"_emit_{opcode.name.lower()}") for opcode in Opcode
        }
        labels, dispatch = [f.create_label() for _ in handlers], f.create_label()
        f.begin_block(dispatch)
        self._instruction = position.value
        first_word = self._instruction.load()
        self._field, opcode = first_word >> OPCODE_BITS, first_word & (2**OPCODE_BITS - 1)
        f.branch(opcode.equal(int(Opcode.CALL)), labels[Opcode.CALL])
        f.switch(opcode, labels)
        for label, handler in zip(labels, handlers.values(), strict=True):
            f.begin_block(label)
            position.value = get_word_address(self._instruction, handler())
            f.jump(dispatch)

    def _read_word(self, index: Vector | int) -> Vector:
        return get_word_address(self._instruction, index).load()

    def _read_operand(self, index: Vector | int) -> Vector:
        return evaluate_operand(self._registers, self._read_word(index))

    @property
    def _destination(self) -> Pointer:
        return get_word_address(self._registers, self._field)

    def _emit_call(self) -> Vector:
        f = self._f
        arguments = f.allocate_stack(WORD_BYTES * MAX_CALL_ARGUMENTS)
        with f.loop(self._field, nonempty=True) as index:
            get_word_address(arguments, index).store(self._read_operand(index + 2))
        f.call_void(self._context.code.load_pointer() + self._read_word(1), arguments)
        return self._field + 2

    def _emit_multiply_add(self) -> int:
        product = self._compute_checked("smul", self._read_operand(1), self._read_operand(2))
        self._destination.store(self._compute_checked("sadd", product, self._read_operand(3)))
        return 4

    def _compute_checked(self, operation: str, a: Vector, b: Vector) -> Vector:
        f, name = self._f, f"llvm.{operation}.with.overflow.i64"
        f.declarations[name] = f"declare {{i64, i1}} @{name}(i64, i64)"
        outcome = f.emit_instruction(f"call {{i64, i1}} @{name}({a}, {b})")
        return_if(f.emit_value(f"extractvalue {{i64, i1}} {outcome}, 1", BOOL), Status.GUARD_FAILED)
        return f.emit_value(f"extractvalue {{i64, i1}} {outcome}, 0", INT64)

    def _emit_floor_divide(self) -> int:
        dividend, divisor = self._read_operand(1), self._read_operand(2)
        sign = dividend >> 63
        quotient = divide_unsigned(dividend ^ sign, maximum(divisor, 1)) ^ sign
        self._destination.store(select(divisor > 0, quotient, 0))
        return 3

    def _emit_min(self) -> int:
        self._destination.store(minimum(self._read_operand(1), self._read_operand(2)))
        return 3

    def _emit_max(self) -> int:
        self._destination.store(maximum(self._read_operand(1), self._read_operand(2)))
        return 3

    def _emit_load(self) -> int:
        address, nbytes = self._read_operand(1).to_pointer(), self._read_operand(2)
        for dtype in (INT8, INT16, INT32, INT64):
            with self._f.if_then(nbytes.equal(dtype.itemsize)):
                self._destination.store(address.load(dtype).cast(INT64))
        return 3

    def _emit_store(self) -> int:
        self._read_operand(1).to_pointer().store(self._read_operand(2))
        return 3

    def _emit_jump_if_negative(self) -> Vector:
        distance = Variable(self._f.constant(2))
        with self._f.if_then(self._read_operand(1) < 0):
            self._f.emit_barrier()  # a predicted branch is faster than a select, which would stall the next fetch
            distance.value = self._field
        result: Vector = distance.value
        return result

    def _emit_check(self) -> int:
        with self._f.if_then(self._read_operand(1) < 0):
            self._context.failure_index.store(self._field - 1)
            return_if(self._field > 0, Status.ASSERTION_FAILED)
            emit_return(self._f, Status.GUARD_FAILED)
        return 2

    def _emit_reserve(self) -> int:
        f, context, nbytes = self._f, self._context, maximum(self._read_operand(1), 1)
        address, capacity = self._destination, get_word_address(self._destination, 1)
        is_exact, old_capacity = context.allocates_exactly.load() > 0, capacity.load()
        with f.if_then((nbytes > old_capacity) | (is_exact & (nbytes < old_capacity))):
            call(f, context.release.load_pointer(), address.load())
            new_capacity = select(is_exact, nbytes, maximum(nbytes, old_capacity + (old_capacity >> 1)))
            memory = call(f, context.allocate.load_pointer(), new_capacity)
            store_fields((address, memory), (capacity, select(memory.equal(0), 0, new_capacity)))
            return_if(memory.equal(0), Status.OUT_OF_MEMORY)
        return 2

    def _emit_parallel(self) -> Vector:
        f, context, task_count = self._f, self._context, self._read_operand(1)
        uses_pool = (context.has_acquired_pool.load() > 0) & (task_count > 1)
        with f.if_then(uses_pool):
            call(f, "nnjit_run_region", context.pool.load_pointer(), context.base, self._instruction, task_count)
        with f.if_then(~uses_pool), f.loop(task_count) as task_index:
            call(f, "nnjit_run_task", context.base, self._instruction, task_index, 0)
        return self._read_word(2)

    def _emit_split(self) -> int:
        pool = select(self._context.has_acquired_pool.load() > 0, self._context.pool.load(), 0).to_pointer()
        self._destination.store(call(self._f, "nnjit_split", pool, *map(self._read_operand, (1, 2, 3))))
        return 4

    def _emit_start_loop(self) -> int:
        context, now = self._context, self._module.read_clock(self._f)
        store_fields(
            (context.finished_loop_duration, get_loop_duration(context)),
            (context.loop_index, self._field),
            (context.loop_start_time, now),
            (context.last_poll_time, now),
            (context.next_yield_time, now + _FIRST_YIELD_NANOSECONDS),
            (context.yield_interval, _FIRST_YIELD_NANOSECONDS),
            (context.poll_countdown, 1),
            (context.poll_interval, 1),
        )
        return 1

    def _emit_poll(self) -> int:
        f, context = self._f, self._context
        context.poll_countdown.store(countdown := context.poll_countdown.load() - 1)
        with f.if_then(countdown <= 0):
            now = self._module.read_clock(f)
            is_short = now - context.last_poll_time.load() < _SHORT_POLL_NANOSECONDS
            interval = select(is_short, minimum(2 * context.poll_interval.load(), _MAX_POLL_INTERVAL), 1)
            store_fields(
                (context.last_poll_time, now), (context.poll_interval, interval), (context.poll_countdown, interval)
            )
            with f.if_then(now >= context.next_yield_time.load()):
                duration = minimum(2 * context.yield_interval.load(), _MAX_YIELD_NANOSECONDS)
                store_fields((context.yield_interval, duration), (context.next_yield_time, now + duration))
                context.resume_position.store(get_word_address(self._instruction, 1))
                emit_return(f, Status.YIELDED)
        return 1

    def _emit_read_clock(self) -> int:
        self._destination.store(self._module.read_clock(self._f))
        return 1

    def _emit_return(self) -> int:
        emit_return(self._f, Status.OK)
        return 1
