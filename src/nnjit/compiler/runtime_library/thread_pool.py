"""The pool of native worker threads. Workers never touch Python, and sleep when idle.

Task n of a parallel region is offered to thread n, so each thread keeps working on the data in its own cache. The
caller is thread 0. When its task is done, it takes every task that is still on offer, so a region never waits for a
thread that sleeps or has no core.

A core may be slower than the others: an efficiency core, or one whose sibling is busy. Long regions measure each
thread's speed, and the next regions size the tasks in proportion.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

from nnjit.artifact.plan import MAX_SHARE_RATIO
from nnjit.compiler.llvm.builder import FunctionBuilder, Pointer, Variable, Vector, divide_unsigned
from nnjit.compiler.llvm.records import RecordPointer, add_atomically, compare_exchange, load_acquire, store_release
from nnjit.compiler.runtime_library.module import (
    RuntimeModule,
    call,
    call_external,
    emit_return,
    has_failed,
    return_if,
    store_fields,
)
from nnjit.compiler.runtime_library.processor import emit_spin_hint, write_float_control
from nnjit.ir import BOOL
from nnjit.prims import clamp, maximum, minimum, select

_DONE, _TAKEN, _OFFERED, _STOPPING = range(4)
_WORKER_SPINS_PER_YIELD = 1 << 9
_CALLER_SPINS_PER_YIELD = 1 << 13  # many more, since the whole run stops while the caller has no core
_SPINS_BEFORE_SLEEP = 1 << 12
_MIN_STALL_NANOSECONDS, _MAX_BACKOFF_NANOSECONDS = 500_000, 200_000_000
_MIN_MEASURED_NANOSECONDS, _AVERAGING_NANOSECONDS = 30_000, 4_000_000
_MAX_WEIGHT, _WEIGHT_STEP = 1 << 16, 1 << 11
_MIN_EQUAL_SPEED = _MAX_WEIGHT * 9 // 10  # a smaller difference may be noise, and moving a boundary costs cache misses

_Word = ctypes.c_int64
_Isolated = ctypes.c_byte * 128  # a field that threads write has cache lines of its own; it also fits a pthread object


class _Pool(ctypes.Structure):
    """A `_Worker` for each thread follows it."""

    _fields_ = (
        ("thread_count", _Isolated),
        ("mutex", _Isolated),
        ("condition", _Isolated),
        ("is_busy", _Isolated),
        ("sleeper_count", _Isolated),
        ("backoff_deadline", _Word),
        ("backoff_duration", _Word * 15),
    )


class _Worker(ctypes.Structure):
    _fields_ = (
        ("state", _Word),
        ("context", _Word),
        ("region", _Word),
        ("duration", _Word),  # of its last task
        ("speed", _Word * 4),  # a moving average, in the units of `weight`
        ("index", _Word),
        ("pool", _Word),
        ("thread", _Word),
        ("is_started", _Word * 5),
        ("weight", _Word),  # a share is proportional to it. All threads read these lines, which rarely change.
        ("weight_sum", _Word * 15),  # of this thread and the previous ones
    )


def define_functions(module: RuntimeModule) -> None:
    for define in (
        _define_create,
        _define_start,
        _define_destroy,
        _define_acquire,
        _define_split,
        _define_run_region,
        _define_worker,
    ):
        define(module)


def release_pool(pool: Pointer) -> None:
    store_release(RecordPointer(pool, _Pool).is_busy, 0)


def _define_create(module: RuntimeModule) -> None:
    """`nnjit_create_pool(thread_count)` returns the pool, or null."""
    f = module.define("nnjit_create_pool", "i")
    (thread_count,) = f.parameters
    memory = call(f, "nnjit_allocate", thread_count * ctypes.sizeof(_Worker) + ctypes.sizeof(_Pool)).to_pointer()
    return_if(memory.is_null(), 0)
    call(f, "nnjit_start_pool", memory, thread_count)
    emit_return(f, memory)


def _define_start(module: RuntimeModule) -> None:
    """`nnjit_start_pool(pool, thread_count)` also restarts a pool after a fork. A thread may fail to start."""
    f = module.define("nnjit_start_pool", "pi")
    pool, thread_count = RecordPointer(f.parameters[0], _Pool), f.parameters[1]
    call_external(f, "memset", pool.base, 0, thread_count * ctypes.sizeof(_Worker) + ctypes.sizeof(_Pool))
    pool.thread_count.store(thread_count)
    call_external(f, "pthread_mutex_init", pool.mutex, 0)
    call_external(f, "pthread_cond_init", pool.condition, 0)
    with f.loop(thread_count) as index:
        worker, weight = pool.get_trailing_record(_Worker, index), f.constant(_MAX_WEIGHT)
        store_fields((worker.speed, weight), (worker.weight, weight), (worker.weight_sum, weight * (index + 1)))
    with f.loop(thread_count, 1) as index:
        worker = pool.get_trailing_record(_Worker, index)
        store_fields((worker.index, index), (worker.pool, pool.base))
        error_code = call_external(f, "pthread_create", worker.thread, 0, Pointer(f, "@nnjit_run_worker"), worker.base)
        worker.is_started.store(select(has_failed(error_code), f.constant(0), 1))
    emit_return(f)


def _define_destroy(module: RuntimeModule) -> None:
    f = module.define("nnjit_destroy_pool", "p")
    pool = RecordPointer(f.parameters[0], _Pool)
    with f.loop(pool.thread_count.load(), 1) as index:
        worker = pool.get_trailing_record(_Worker, index)
        store_release(worker.state, _STOPPING)
        _wake_workers(pool)
        with f.if_then(worker.is_started.load() > 0):
            call_external(f, "pthread_join", worker.thread.load(), 0)
    call_external(f, "free", pool.base)
    emit_return(f)


def _define_acquire(module: RuntimeModule) -> None:
    """`nnjit_acquire_pool(pool)` returns 0 if there is no pool, if another run has it, or during a backoff."""
    f = module.define("nnjit_acquire_pool", "p")
    pool = RecordPointer(f.parameters[0], _Pool)
    return_if(pool.base.is_null(), 0)
    return_if(module.read_clock(f) <= pool.backoff_deadline.load(), 0)
    emit_return(f, select(compare_exchange(pool.is_busy, 0, 1), f.constant(1), 0))


def _define_split(module: RuntimeModule) -> None:
    """`nnjit_split(pool, size, task_index, task_count)` returns where a share starts. The pool may be null."""
    f = module.define("nnjit_split", "piii")
    pool, (size, task_index, task_count) = RecordPointer(f.parameters[0], _Pool), f.parameters[1:]
    return_if(task_index.equal(0), 0)
    part, total = Variable(task_index), Variable(task_count)
    with f.if_then(~pool.base.is_null()), f.if_then(task_count <= pool.thread_count.load()):
        part.value, total.value = (
            pool.get_trailing_record(_Worker, n - 1).weight_sum.load() for n in (task_index, task_count)
        )
    emit_return(f, divide_unsigned(size * part.value + (total.value >> 1), total.value))


def _update_weights(pool: RecordPointer, duration: Vector, is_measured: Vector) -> None:
    """The caller's task took `duration`. Without a measurement, the weights decay towards equal ones.

    All tasks of a region must split by the same weights, so this runs only between regions.
    """
    f, thread_count, fastest = duration.f, pool.thread_count.load(), Variable(duration.f.constant(1))
    caller, period = pool.get_trailing_record(_Worker, 0), maximum(4 * duration, _AVERAGING_NANOSECONDS)
    caller.duration.store(duration)
    with f.loop(thread_count) as index:
        worker = pool.get_trailing_record(_Worker, index)
        own_duration = maximum(clamp(worker.duration.load(), duration >> 1, 2 * duration), 1)
        measured = select(is_measured, divide_unsigned(worker.weight.load() * duration, own_duration), _MAX_WEIGHT)
        speed = divide_unsigned(worker.speed.load() * (period - duration) + measured * duration, period)
        worker.speed.store(speed)
        fastest.value = maximum(fastest.value, speed)
    total = Variable(f.constant(0))
    with f.loop(thread_count) as index:
        worker = pool.get_trailing_record(_Worker, index)
        speed = divide_unsigned(worker.speed.load() * _MAX_WEIGHT, fastest.value)
        rounded = maximum(speed & -_WEIGHT_STEP, _MAX_WEIGHT // MAX_SHARE_RATIO)
        weight = select(speed < _MIN_EQUAL_SPEED, rounded, _MAX_WEIGHT)
        total.value += weight
        with f.if_then(~total.value.equal(worker.weight_sum.load()) | ~weight.equal(worker.weight.load())):
            store_fields((worker.weight, weight), (worker.weight_sum, total.value))


def _define_run_region(module: RuntimeModule) -> None:
    """`nnjit_run_region(pool, context, region, task_count)` returns when every task is done."""
    f = module.define("nnjit_run_region", "pppi")
    pool, (context, region, task_count) = RecordPointer(f.parameters[0], _Pool), f.parameters[1:]
    offered_count, start_time = minimum(task_count, pool.thread_count.load()), module.read_clock(f)
    with f.loop(offered_count, 1) as index:
        worker = pool.get_trailing_record(_Worker, index)
        store_fields((worker.context, context), (worker.region, region))
        store_release(worker.state, _OFFERED)
    _wake_workers(pool)
    call(f, "nnjit_run_task", context, region, 0, 0)
    duration = module.read_clock(f) - start_time
    is_measured = Variable(task_count.equal(pool.thread_count.load()) & (duration > _MIN_MEASURED_NANOSECONDS))
    with f.loop(task_count, offered_count) as index:
        call(f, "nnjit_run_task", context, region, index, 0)
    with f.loop(offered_count, 1) as index, _take_offer(pool.get_trailing_record(_Worker, index)):
        call(f, "nnjit_run_task", context, region, index, 0)
        is_measured.value = f.constant(False, BOOL)
    spin_count, finish_time = Variable(f.constant(0)), module.read_clock(f)
    with f.loop(offered_count, 1) as index, f.infinite_loop() as exit_label:
        f.branch(load_acquire(pool.get_trailing_record(_Worker, index).state).equal(_DONE), exit_label)
        _spin(module, spin_count, _CALLER_SPINS_PER_YIELD)
    with f.if_then(spin_count.value > _WORKER_SPINS_PER_YIELD):
        now = module.read_clock(f)
        with f.if_then(now - finish_time > maximum(3 * (finish_time - start_time), _MIN_STALL_NANOSECONDS)):
            _start_serial_backoff(pool, now, now - finish_time)
    thread_count = pool.thread_count.load()
    weight_sum = pool.get_trailing_record(_Worker, thread_count - 1).weight_sum.load()
    with f.if_then(is_measured.value | (weight_sum < thread_count * _MAX_WEIGHT)):
        _update_weights(pool, duration, is_measured.value)
    emit_return(f)


def _start_serial_backoff(pool: RecordPointer, now: Vector, stall: Vector) -> None:
    """A worker was preempted during a task. Run serially for an interval, which grows if that recurs."""
    previous = pool.backoff_duration.load()
    is_repeated = now - pool.backoff_deadline.load() < previous + 4 * stall
    duration = minimum(select(is_repeated, 2 * previous, 0) + stall, _MAX_BACKOFF_NANOSECONDS)
    store_fields((pool.backoff_duration, duration), (pool.backoff_deadline, now + duration))


def _define_worker(module: RuntimeModule) -> None:
    f = module.define("nnjit_run_worker", "p")
    worker = RecordPointer(f.parameters[0], _Worker)
    pool, spin_count = RecordPointer(worker.pool.load_pointer(), _Pool), Variable(f.constant(0))
    write_float_control(f, module.target)  # a thread inherits the register from its creator
    with f.infinite_loop() as exit_label:
        with _take_offer(worker):
            index, start_time = worker.index.load(), module.read_clock(f)
            call(f, "nnjit_run_task", worker.context.load_pointer(), worker.region.load_pointer(), index, index)
            worker.duration.store(module.read_clock(f) - start_time)
            spin_count.value = f.constant(0)
        _spin(module, spin_count, _WORKER_SPINS_PER_YIELD)
        with f.if_then((spin_count.value > _SPINS_BEFORE_SLEEP) & load_acquire(pool.is_busy).equal(0)):
            f.branch(load_acquire(worker.state).equal(_STOPPING), exit_label)
            call_external(f, "pthread_mutex_lock", pool.mutex)
            add_atomically(pool.sleeper_count, 1)
            f.emit("fence seq_cst")
            with f.if_then(load_acquire(worker.state) < _OFFERED):
                call_external(f, "pthread_cond_wait", pool.condition, pool.mutex)
            add_atomically(pool.sleeper_count, -1)
            call_external(f, "pthread_mutex_unlock", pool.mutex)
            spin_count.value = f.constant(0)
    emit_return(f)


def _wake_workers(pool: RecordPointer) -> None:
    f = pool.base.f
    f.emit("fence seq_cst")
    with f.if_then(load_acquire(pool.sleeper_count) > 0):
        call_external(f, "pthread_mutex_lock", pool.mutex)
        call_external(f, "pthread_cond_broadcast", pool.condition)
        call_external(f, "pthread_mutex_unlock", pool.mutex)


@contextmanager
def _take_offer(worker: RecordPointer) -> Iterator[None]:
    """Emit the block so that it runs only if a task is on offer to `worker`, and this thread wins it."""
    f = worker.base.f
    with (
        f.if_then(load_acquire(worker.state).equal(_OFFERED)),
        f.if_then(compare_exchange(worker.state, _OFFERED, _TAKEN)),
    ):
        yield
        store_release(worker.state, _DONE)


def _spin(module: RuntimeModule, spin_count: Variable, spins_per_yield: int) -> None:
    spin_count.value = count = spin_count.value + 1
    f: FunctionBuilder = count.f
    emit_spin_hint(f, module.target)
    with f.if_then((count & (spins_per_yield - 1)).equal(0)):
        call_external(f, "sched_yield")
