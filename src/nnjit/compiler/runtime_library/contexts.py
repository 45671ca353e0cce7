"""The functions through which every caller runs a plan: Python, LiteRT's delegate and exported libraries.

A run is `nnjit_set_input` for each input, `nnjit_prepare`, `nnjit_set_output` for each output, and `nnjit_run`.
"""

import ctypes

from nnjit.artifact.plan import FIRST_SEGMENT_REGISTER, WORD_BYTES, PlanHeader, Status, TensorRecord
from nnjit.artifact.runtime_abi import Context
from nnjit.compiler.llvm.builder import FunctionBuilder, Pointer, Variable, Vector
from nnjit.compiler.llvm.records import RecordPointer
from nnjit.compiler.runtime_library.interpreter import (
    evaluate_operand,
    get_loop_duration,
    get_register_index,
    get_word_address,
)
from nnjit.compiler.runtime_library.module import (
    RuntimeModule,
    call,
    call_external,
    emit_return,
    has_failed,
    return_if,
    store_fields,
)
from nnjit.compiler.runtime_library.processor import read_float_control, write_float_control
from nnjit.compiler.runtime_library.thread_pool import release_pool
from nnjit.prims import select
from nnjit.support.memory import ALIGNMENT

MAX_RANK = 64  # NumPy's
_HUGE_PAGE_BYTES = 2 << 20
_MADV_HUGEPAGE = 14


class ContextPointer(RecordPointer):
    def __init__(self, base: Pointer) -> None:
        super().__init__(base, Context)
        self.header = RecordPointer(self.plan.load_pointer(), PlanHeader)

    def get_input_record(self, index: Vector) -> RecordPointer:
        return self.header.get_trailing_record(TensorRecord, index)

    def get_output_record(self, index: Vector) -> RecordPointer:
        return self.get_input_record(self.header.input_count.load() + index)

    def read_size_operand(self, tensor: RecordPointer, axis: Vector) -> Vector:
        return get_word_address(self.header.base, tensor.shape.load() + axis).load()

    def evaluate(self, operand: Vector) -> Vector:
        return evaluate_operand(self.registers.load_pointer(), operand)

    def get_register_address(self, operand: Vector) -> Pointer:
        return get_word_address(self.registers.load_pointer(), get_register_index(operand))

    def read_block_register(self, index: Vector) -> Vector:
        return get_word_address(self.header.base, self.header.blocks.load() + index).load()

    def read_shape(self, tensor: RecordPointer, sizes: Pointer) -> Vector:
        """Store the tensor's current sizes at `sizes`, and return its byte count."""
        nbytes = Variable(tensor.item_size.load())
        with sizes.f.loop(tensor.rank.load()) as axis:
            size = self.evaluate(self.read_size_operand(tensor, axis))
            get_word_address(sizes, axis).store(size)
            nbytes.value *= size
        result: Vector = nbytes.value
        return result


def define_functions(module: RuntimeModule) -> None:
    _define_allocate(module)
    _define_create(module.define("nnjit_create_context", "pppp"))
    _define_destroy(module.define("nnjit_destroy_context", "p"))
    _define_set_input(module.define("nnjit_set_input", "pipip"))
    _define_prepare(module.define("nnjit_prepare", "p"))
    _define_get_output_shape(module.define("nnjit_get_output_shape", "pip"))
    _define_set_output(module.define("nnjit_set_output", "pip"))
    _define_run(module)
    _define_run_with_timeout(module.define("nnjit_run_with_timeout", "pi"))


def _define_allocate(module: RuntimeModule) -> None:
    """`nnjit_allocate(nbytes)` returns memory for `free`, or null."""
    f = module.define("nnjit_allocate", "i")
    (nbytes,), result = f.parameters, f.allocate_stack(WORD_BYTES)
    is_large = nbytes >= 2 * _HUGE_PAGE_BYTES
    alignment = select(is_large, f.constant(_HUGE_PAGE_BYTES), 2 * ALIGNMENT)
    return_if(has_failed(call_external(f, "posix_memalign", result, alignment, nbytes)), 0)
    if module.target.system != "darwin":
        with f.if_then(is_large):
            call_external(f, "madvise", result.load(), nbytes & -_HUGE_PAGE_BYTES, _MADV_HUGEPAGE)
    emit_return(f, result.load())


def _define_create(f: FunctionBuilder) -> None:
    """Takes the plan, the code, the list of the segments' addresses, and a pool or null. Returns a context, or null."""
    plan, code, segments, pool = f.parameters
    header = RecordPointer(plan, PlanHeader)
    nbytes = header.register_count.load() * header.thread_count.load() * WORD_BYTES + ctypes.sizeof(Context)
    context = RecordPointer(call_external(f, "calloc", nbytes, 1).to_pointer(), Context)
    return_if(context.base.is_null(), 0)
    registers = context.base + ctypes.sizeof(Context)
    store_fields((context.plan, plan), (context.code, code), (context.pool, pool), (context.registers, registers))
    store_fields((context.allocate, Pointer(f, "@nnjit_allocate")), (context.release, f.import_symbol("free")))
    with f.loop(header.segment_count.load()) as index:
        get_word_address(registers, index + FIRST_SEGMENT_REGISTER).store(get_word_address(segments, index).load())
    emit_return(f, context.base)


def _define_destroy(f: FunctionBuilder) -> None:
    context = ContextPointer(f.parameters[0])
    with f.loop(context.header.block_count.load()) as index:
        call(f, context.release.load_pointer(), context.evaluate(context.read_block_register(index)))
    call_external(f, "free", context.base)
    emit_return(f)


def _define_set_input(f: FunctionBuilder) -> None:
    """Takes a context, an index, the data, the rank and the int64 sizes. Null sizes keep the previous shape."""
    context, (index, data, rank, sizes) = ContextPointer(f.parameters[0]), f.parameters[1:]
    tensor = context.get_input_record(index)
    context.get_register_address(tensor.address.load()).store(data)
    return_if(~rank.equal(tensor.rank.load()), Status.MISMATCH)
    with f.if_then(~sizes.is_null()), f.loop(rank) as axis:
        operand, size = context.read_size_operand(tensor, axis), get_word_address(sizes, axis).load()
        with f.if_then(~context.evaluate(operand).equal(size)):
            return_if(get_register_index(operand).equal(0) | (size < 0), Status.MISMATCH)
            store_fields((context.get_register_address(operand), size), (context.is_prepared, 0))
    emit_return(f, Status.OK)


def _define_prepare(f: FunctionBuilder) -> None:
    """Runs the prologue, unless it has run for the current shapes."""
    context = ContextPointer(f.parameters[0])
    return_if(context.is_prepared.load() > 0, Status.OK)
    prologue = get_word_address(context.header.base, context.header.prologue.load())
    status = call(f, "nnjit_interpret", context.base, context.registers.load_pointer(), prologue)
    context.is_prepared.store(select(status.equal(int(Status.OK)), f.constant(1), 0))
    emit_return(f, select(status.equal(int(Status.GUARD_FAILED)), int(Status.MISMATCH), status))


def _define_get_output_shape(f: FunctionBuilder) -> None:
    """Takes a context, an index and room for the sizes. Returns the byte count.

    The shape is known after `nnjit_prepare`, or after `nnjit_run` if the plan owns the output.
    """
    context, (index, sizes) = ContextPointer(f.parameters[0]), f.parameters[1:]
    emit_return(f, context.read_shape(context.get_output_record(index), sizes))


def _define_set_output(f: FunctionBuilder) -> None:
    """Takes a context, an index and the memory. Call it after the run if the plan owns the output: it then copies."""
    context, (index, data) = ContextPointer(f.parameters[0]), f.parameters[1:]
    tensor = context.get_output_record(index)
    with f.if_then(tensor.is_owned_by_plan.load() > 0):
        nbytes = call(f, "nnjit_get_output_shape", context.base, index, f.allocate_stack(MAX_RANK * WORD_BYTES))
        call_external(f, "memcpy", data, context.evaluate(tensor.address.load()), nbytes)
        emit_return(f)
    context.get_register_address(tensor.address.load()).store(data)
    emit_return(f)


def _define_run(module: RuntimeModule) -> None:
    """`nnjit_run(context, is_resumed)` returns a Status. Resume only after YIELDED."""
    f = module.define("nnjit_run", "pi")
    context, is_resumed = ContextPointer(f.parameters[0]), f.parameters[1]
    body = get_word_address(context.header.base, context.header.body.load())
    position = select(is_resumed > 0, context.resume_position.load(), body.address()).to_pointer()
    with f.if_then(is_resumed.equal(0)):
        store_fields((context.finished_loop_duration, 0), (context.loop_start_time, 0), (context.last_poll_time, 0))
    saved_control = read_float_control(f, module.target)
    write_float_control(f, module.target)
    context.has_acquired_pool.store(call(f, "nnjit_acquire_pool", context.pool.load_pointer()))
    status = call(f, "nnjit_interpret", context.base, context.registers.load_pointer(), position)
    with f.if_then(context.has_acquired_pool.load() > 0):
        release_pool(context.pool.load_pointer())
    write_float_control(f, module.target, saved_control)
    emit_return(f, status)


def _define_run_with_timeout(f: FunctionBuilder) -> None:
    """Takes a context, and the nanoseconds that its while loops may take in total. Returns a Status."""
    context, timeout = ContextPointer(f.parameters[0]), f.parameters[1]
    is_resumed = Variable(f.constant(0))
    with f.infinite_loop():
        status = call(f, "nnjit_run", context.base, is_resumed.value)
        return_if(~status.equal(int(Status.YIELDED)), status)
        return_if(get_loop_duration(context) > timeout, Status.TIMED_OUT)
        is_resumed.value = f.constant(1)
