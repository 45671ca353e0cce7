"""The runtime library's CPython functions. `CompiledModel.run` is one, so a call costs under a microsecond."""

from nnjit.artifact.plan import WORD_BYTES, Status
from nnjit.artifact.runtime_abi import ENTRY_FALLBACK_INDEX, ENTRY_SLOT_INDEX, ArrayRecord, Binding, EntrySlot
from nnjit.compiler.llvm.builder import FunctionBuilder, Pointer, Variable, Vector
from nnjit.compiler.llvm.records import RecordPointer, compare_exchange, store_release
from nnjit.compiler.runtime_library.contexts import MAX_RANK, ContextPointer
from nnjit.compiler.runtime_library.interpreter import get_word_address
from nnjit.compiler.runtime_library.module import RuntimeModule, call, call_external, emit_return, has_failed, return_if
from nnjit.compiler.runtime_library.python_objects import (
    CONTIGUOUS_AND_ALIGNED,
    TUPLE_ITEMS_OFFSET,
    WRITEABLE,
    create_array,
    get_array_data,
    get_array_shape,
    get_tuple_item,
    has_type,
    is_suitable,
)
from nnjit.ir import INT64
from nnjit.prims import select


def define_functions(module: RuntimeModule) -> None:
    _define_try_lock(module.define("nnjit_try_lock", "p"))
    _define_unlock(module.define("nnjit_unlock", "p"))
    _define_bind_inputs(module.define("nnjit_bind_inputs", "ppi"))
    _define_bind_output(module.define("nnjit_bind_output", "pipi"))
    _define_run_binding(module.define("nnjit_run_binding", "ppip"))
    _define_enter(module.define("nnjit_enter", "ppip"))
    _define_try_prepare(module.define("nnjit_try_prepare", "ppip"))


def check_contents(record: RecordPointer, data: Pointer) -> Vector:
    """Return whether an input has the contents that its ArrayRecord requires, if any."""
    f, nbytes = data.f, record.content_bytes.load()
    is_equal = Variable(nbytes.equal(0))
    with f.if_then(nbytes > 0):
        is_equal.value = ~has_failed(call_external(f, "memcmp", data, record.contents.load(), nbytes))
    result: Vector = is_equal.value
    return result


def _define_try_lock(f: FunctionBuilder) -> None:
    emit_return(f, select(compare_exchange(RecordPointer(f.parameters[0], EntrySlot).lock, 0, 1), f.constant(1), 0))


def _define_unlock(f: FunctionBuilder) -> None:
    store_release(RecordPointer(f.parameters[0], EntrySlot).lock, 0)
    emit_return(f)


def _define_bind_inputs(f: FunctionBuilder) -> None:
    """Takes a binding, a C array of inputs and their count. Prepares the context for them, and returns a Status."""
    binding, (arguments, argument_count) = RecordPointer(f.parameters[0], Binding), f.parameters[1:]
    context = ContextPointer(binding.context.load_pointer())
    with f.loop(argument_count) as index:
        array = get_word_address(arguments, index).load_pointer()
        record = binding.get_trailing_record(ArrayRecord, index)
        return_if(~is_suitable(array, record, CONTIGUOUS_AND_ALIGNED), Status.MISMATCH)
        status = call(f, "nnjit_set_input", context.base, index, get_array_data(array), *get_array_shape(array))
        return_if(~status.equal(int(Status.OK)), status)
        return_if(~check_contents(record, get_array_data(array)), Status.MISMATCH)
    emit_return(f, call(f, "nnjit_prepare", context.base))


def _define_bind_output(f: FunctionBuilder) -> None:
    """Takes a binding, an output's index, a tuple of arrays, and whether to create that array or to check it.

    Returns a Status, or -1 with a Python exception set.
    """
    binding, (index, arrays, should_create) = RecordPointer(f.parameters[0], Binding), f.parameters[1:]
    context, sizes = ContextPointer(binding.context.load_pointer()), f.allocate_stack(MAX_RANK * WORD_BYTES)
    record = binding.get_trailing_record(ArrayRecord, context.header.input_count.load() + index)
    rank = context.get_output_record(index).rank.load()
    call(f, "nnjit_get_output_shape", context.base, index, sizes)
    with f.if_then(should_create > 0):
        created = create_array(record.dtype.load_pointer(), rank, sizes)
        return_if(created.is_null(), -1)
        get_word_address(arrays + TUPLE_ITEMS_OFFSET, index).store(created)
    array = get_tuple_item(arrays, index)
    with f.if_then(should_create.equal(0)):
        return_if(~is_suitable(array, record, CONTIGUOUS_AND_ALIGNED | WRITEABLE), Status.MISMATCH)
        array_rank, array_sizes = get_array_shape(array)
        return_if(~array_rank.equal(rank), Status.MISMATCH)
        difference = call_external(f, "memcmp", sizes, array_sizes, rank * WORD_BYTES)
        return_if(has_failed(difference), Status.MISMATCH)
    emit_return(f, call(f, "nnjit_set_output", context.base, index, get_array_data(array)))


def _define_run_binding(f: FunctionBuilder) -> None:
    """Takes a binding, a C array of inputs, their count, and the tuple of outputs to fill, or null.

    Returns a new reference: to the tuple of outputs, or to a Status as an int. Returns null on a Python exception.
    """
    binding, (arguments, argument_count, given_outputs) = RecordPointer(f.parameters[0], Binding), f.parameters[1:]
    context = ContextPointer(binding.context.load_pointer())
    status, outputs, failed = Variable(f.constant(Status.MISMATCH)), Variable(Pointer(f, "null")), f.create_label()

    def check_status(result: Vector) -> None:
        status.value = result
        f.branch(~result.equal(0), failed)

    check_status(call(f, "nnjit_bind_inputs", binding.base, arguments, argument_count))
    output_count, should_create = context.header.output_count.load(), given_outputs.is_null()
    with f.if_then(should_create):
        outputs.value = call_external(f, "PyTuple_New", output_count).to_pointer()
        return_if(outputs.value.is_null(), 0)
    with f.if_then(~should_create):
        call_external(f, "Py_IncRef", given_outputs)
        outputs.value = given_outputs

    def bind_outputs(is_owned_by_plan: int) -> None:
        with (
            f.loop(output_count) as index,
            f.if_then(context.get_output_record(index).is_owned_by_plan.load().equal(is_owned_by_plan)),
        ):
            check_status(call(f, "nnjit_bind_output", binding.base, index, outputs.value, should_create.cast(INT64)))

    bind_outputs(is_owned_by_plan=0)
    is_resumed = Variable(f.constant(0))
    with f.infinite_loop() as finished:
        thread_state = call_external(f, "PyEval_SaveThread")
        status.value = call(f, "nnjit_run", context.base, is_resumed.value)
        call_external(f, "PyEval_RestoreThread", thread_state)
        f.branch(~status.value.equal(int(Status.YIELDED)), finished)
        poll_result = call_external(f, "PyObject_CallNoArgs", binding.poll.load())
        call_external(f, "Py_DecRef", poll_result)
        check_status(select(poll_result.equal(0), f.constant(-1), 0))
        is_resumed.value = f.constant(1)
    check_status(status.value)
    bind_outputs(is_owned_by_plan=1)
    emit_return(f, outputs.value)

    f.begin_block(failed)
    call_external(f, "Py_DecRef", outputs.value)
    return_if(status.value < 0, 0)
    emit_return(f, call_external(f, "PyLong_FromLong", status.value))


def _define_try_prepare(f: FunctionBuilder) -> None:
    """A METH_FASTCALL function of an EntrySlot's memory. Returns whether the installed plan accepts the inputs."""
    memory, arguments, argument_count, _ = f.parameters
    slot, is_prepared = RecordPointer(get_array_data(memory), EntrySlot), Variable(f.constant(0))
    with f.if_then(compare_exchange(slot.lock, 0, 1)):
        binding = slot.binding.load_pointer()
        with f.if_then(~binding.is_null() & argument_count.equal(slot.argument_count.load())):
            status = call(f, "nnjit_bind_inputs", binding, arguments, argument_count)
            is_prepared.value = status.equal(int(Status.OK)).cast(INT64)
        store_release(slot.lock, 0)
    emit_return(f, call_external(f, "PyBool_FromLong", is_prepared.value))


def _define_enter(f: FunctionBuilder) -> None:
    """A METH_FASTCALL | METH_KEYWORDS function. It passes any call that it cannot complete to a Python function."""
    entry_self, arguments, argument_count, keywords = f.parameters
    slot = RecordPointer(get_array_data(get_tuple_item(entry_self, ENTRY_SLOT_INDEX)), EntrySlot)
    with f.if_then(keywords.is_null()), f.if_then(compare_exchange(slot.lock, 0, 1)):
        binding = slot.binding.load_pointer()
        with f.if_then(~binding.is_null() & argument_count.equal(slot.argument_count.load())):
            result = call(f, "nnjit_run_binding", binding, arguments, argument_count, 0).to_pointer()
            failed = f.create_label()
            with f.if_then(~result.is_null()):
                f.branch(~has_type(result, "PyTuple_Type"), failed)
            store_release(slot.lock, 0)
            emit_return(f, result)
            f.begin_block(failed)
            call_external(f, "Py_DecRef", result)  # the failed run changed nothing, so Python can repeat it
        store_release(slot.lock, 0)
    fallback = get_tuple_item(entry_self, ENTRY_FALLBACK_INDEX)
    emit_return(f, call_external(f, "PyObject_Vectorcall", fallback, arguments, argument_count, keywords))
