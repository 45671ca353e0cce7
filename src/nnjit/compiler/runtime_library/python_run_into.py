"""The fast path of `CompiledModel.run_into`: it checks the caller's arrays for overlaps, and repeats the last run."""

from nnjit.artifact.plan import WORD_BYTES
from nnjit.artifact.runtime_abi import ArrayRecord, Binding, EntrySlot
from nnjit.compiler.llvm.builder import FunctionBuilder, Pointer, Variable, Vector
from nnjit.compiler.llvm.records import RecordPointer, compare_exchange, store_release
from nnjit.compiler.runtime_library.contexts import ContextPointer
from nnjit.compiler.runtime_library.interpreter import get_word_address
from nnjit.compiler.runtime_library.module import (
    RuntimeModule,
    call,
    call_external,
    emit_return,
    has_failed,
    return_if,
    store_fields,
)
from nnjit.compiler.runtime_library.python_objects import (
    CONTIGUOUS_AND_ALIGNED,
    TUPLE_ITEMS_OFFSET,
    WRITEABLE,
    get_array_data,
    get_array_shape,
    get_tuple_item,
    has_type,
    is_suitable,
)
from nnjit.prims import select


def define_functions(module: RuntimeModule) -> None:
    _define_measure_array(module.define("nnjit_measure_array", "ppii"))
    _define_have_same_shape(module.define("nnjit_have_same_shape", "pp"))
    _define_check_arrays(module.define("nnjit_check_arrays", "pipp"))
    _define_run_into(module.define("nnjit_run_into", "pipp"))
    _define_try_run_into(module.define("nnjit_try_run_into", "ppip"))


def _define_measure_array(f: FunctionBuilder) -> None:
    """Takes a binding, an array, its record's index and required flags. Stores its range, or returns 0."""
    binding, (array, index, flags) = RecordPointer(f.parameters[0], Binding), f.parameters[1:]
    record = binding.get_trailing_record(ArrayRecord, index)
    return_if(~is_suitable(array, record, flags), 0)
    nbytes = Variable(ContextPointer(binding.context.load_pointer()).get_input_record(index).item_size.load())
    rank, sizes = get_array_shape(array)
    with f.loop(rank) as axis:
        nbytes.value *= get_word_address(sizes, axis).load()
    start = get_array_data(array).address()
    store_fields((record.start, start), (record.stop, start + nbytes.value), (record.is_staged, 0))
    emit_return(f, 1)


def _define_have_same_shape(f: FunctionBuilder) -> None:
    (rank, sizes), (other_rank, other_sizes) = map(get_array_shape, f.parameters)
    return_if(~rank.equal(other_rank), 0)
    return_if(has_failed(call_external(f, "memcmp", sizes, other_sizes, rank * WORD_BYTES)), 0)
    emit_return(f, 1)


def _have_same_shape(first: Pointer, second: Pointer) -> Vector:
    return call(first.f, "nnjit_have_same_shape", first, second) > 0


def _define_check_arrays(f: FunctionBuilder) -> None:
    """Takes a binding, the input count, and two tuples. Returns whether the only overlaps are the allowed aliases.

    Comparing all pairs takes a few microseconds for the 60 outputs of a language model.
    """
    binding, (input_count, inputs, outputs) = RecordPointer(f.parameters[0], Binding), f.parameters[1:]
    context = ContextPointer(binding.context.load_pointer())
    with f.loop(input_count) as index:
        array = get_tuple_item(inputs, index)
        return_if(call(f, "nnjit_measure_array", binding.base, array, index, CONTIGUOUS_AND_ALIGNED).equal(0), 0)
    with f.loop(context.header.output_count.load()) as index:
        array, record_index = get_tuple_item(outputs, index), context.header.input_count.load() + index
        return_if(context.get_output_record(index).is_owned_by_plan.load() > 0, 0)
        flags = CONTIGUOUS_AND_ALIGNED | WRITEABLE
        return_if(call(f, "nnjit_measure_array", binding.base, array, record_index, flags).equal(0), 0)
        record = binding.get_trailing_record(ArrayRecord, record_index)
        start, stop = record.start.load(), record.stop.load()
        with f.loop(record_index) as other_index:
            other = binding.get_trailing_record(ArrayRecord, other_index)
            with f.if_then((other.start.load() < stop) & (start < other.stop.load())):
                return_if(~record.aliased_input.load().equal(other_index + 1) | ~other.start.load().equal(start), 0)
                return_if(~_have_same_shape(array, get_tuple_item(inputs, other_index)), 0)
                staging_array = record.staging_array.load_pointer()
                with f.if_then(~staging_array.is_null()):
                    return_if(~_have_same_shape(array, staging_array), 0)
                    store_fields((record.is_staged, 1))
    emit_return(f, 1)


def _define_run_into(f: FunctionBuilder) -> None:
    """Takes what `nnjit_check_arrays` has accepted. Returns 1, 0 if the run failed, or -1 on a Python exception."""
    binding, (input_count, inputs, outputs) = RecordPointer(f.parameters[0], Binding), f.parameters[1:]
    header = ContextPointer(binding.context.load_pointer()).header
    output_count = header.output_count.load()
    destinations = call_external(f, "PyTuple_New", output_count).to_pointer()
    return_if(destinations.is_null(), -1)
    with f.loop(output_count) as index:
        record = binding.get_trailing_record(ArrayRecord, header.input_count.load() + index)
        array = select(
            record.is_staged.load() > 0, record.staging_array.load(), get_tuple_item(outputs, index).address()
        )
        call_external(f, "Py_IncRef", array)
        get_word_address(destinations + TUPLE_ITEMS_OFFSET, index).store(array)
    result = call(f, "nnjit_run_binding", binding.base, inputs + TUPLE_ITEMS_OFFSET, input_count, destinations)
    call_external(f, "Py_DecRef", destinations)
    return_if(result.equal(0), -1)
    has_succeeded = has_type(result.to_pointer(), "PyTuple_Type")
    call_external(f, "Py_DecRef", result)
    return_if(~has_succeeded, 0)
    with f.loop(output_count) as index:
        record = binding.get_trailing_record(ArrayRecord, header.input_count.load() + index)
        with f.if_then(record.is_staged.load() > 0):
            start, source = record.start.load(), get_array_data(record.staging_array.load_pointer())
            call_external(f, "memcpy", start, source, record.stop.load() - start)
    emit_return(f, 1)


def _define_try_run_into(f: FunctionBuilder) -> None:
    """A built-in method of an EntrySlot's array. It takes two tuples, with one item for each input and each output.

    It returns False if Python must take the run. No input and no state has changed then.
    """
    slot_array, arguments = f.parameters[:2]
    slot, outcome = RecordPointer(get_array_data(slot_array), EntrySlot), Variable(f.constant(0))
    with f.if_then(compare_exchange(slot.lock, 0, 1)):
        binding = slot.binding.load_pointer()
        inputs, outputs = (get_word_address(arguments, index).load_pointer() for index in (0, 1))
        arrays = binding, slot.argument_count.load(), inputs, outputs
        with f.if_then(~binding.is_null()), f.if_then(call(f, "nnjit_check_arrays", *arrays) > 0):
            outcome.value = call(f, "nnjit_run_into", *arrays)
        store_release(slot.lock, 0)
    return_if(outcome.value < 0, 0)
    emit_return(f, call_external(f, "PyBool_FromLong", outcome.value))
