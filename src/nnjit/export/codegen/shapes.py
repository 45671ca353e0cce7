"""Sets the inputs' shapes, selects the variant that accepts them, and reports the outputs' shapes."""

import ctypes

from nnjit.artifact.plan import BLOCK_REGISTER_COUNT, WORD_BYTES, Status
from nnjit.compiler.llvm.builder import Variable
from nnjit.compiler.llvm.records import RecordPointer
from nnjit.compiler.runtime_library.contexts import ContextPointer
from nnjit.compiler.runtime_library.interpreter import get_word_address
from nnjit.compiler.runtime_library.module import call, call_external, emit_return, return_if, store_fields
from nnjit.export.codegen.errors import OUT_OF_MEMORY_MESSAGE
from nnjit.export.codegen.module import LibraryContext, LibraryModule, ResultCode, index_table, read_int
from nnjit.export.layout import UNKNOWN, OutputDescription, VariantRecord
from nnjit.support.memory import ALIGNMENT


def define_functions(module: LibraryModule) -> None:
    _define_set_input_shape(module.define_method("set_input_shape", "iip"))
    _define_get_output(module.define_method("get_output", "ip"))
    _define_prepare(module)
    _define_swap_memory(module)


def emit_prepare(context: LibraryContext) -> None:
    code = call(context.f, "library.prepare", context.base)
    return_if(~code.equal(0), code)


def _define_set_input_shape(context: LibraryContext) -> None:
    f, signature = context.f, context.get_signature()
    index = context.check_index(f.parameters[1], signature.input_count.load(), "input")
    rank, sizes, tensor = read_int(f.parameters[2]), f.parameters[3], context.get_input(index)
    message = "input %ld must have rank %ld, not %ld"
    context.fail_if(~rank.equal(tensor.rank.load()), ResultCode.BAD_DATA, message, index, tensor.rank.load(), rank)
    context.fail_if(sizes.is_null() & (rank > 0), ResultCode.UNEXPECTED_NULL, "shape is NULL")
    with f.loop(rank) as axis:
        size = get_word_address(sizes, axis).load()
        expected = get_word_address(context.locate_data(tensor.pattern), axis).load()
        context.fail_if(
            size < 0, ResultCode.BAD_DATA, "axis %ld of input %ld has the negative size %ld", axis, index, size
        )
        message = "axis %ld of input %ld must have size %ld, not %ld"
        is_mismatch = ~expected.equal(UNKNOWN) & ~expected.equal(size)
        context.fail_if(is_mismatch, ResultCode.BAD_DATA, message, axis, index, expected, size)
    with f.loop(rank) as axis:
        size, stored = get_word_address(sizes, axis).load(), get_word_address(context.base + tensor.shape.load(), axis)
        with f.if_then(~size.equal(stored.load())):
            store_fields((stored, size), (signature.is_prepared, 0), (signature.has_results, 0))
    emit_return(f, ResultCode.NO_ERROR)


def _define_get_output(context: LibraryContext) -> None:
    f, signature = context.f, context.get_signature()
    index = context.check_index(f.parameters[1], signature.output_count.load(), "output")
    result = RecordPointer(f.parameters[2], OutputDescription)
    context.fail_if(result.base.is_null(), ResultCode.UNEXPECTED_NULL, "output is NULL")
    emit_prepare(context)
    run_context, is_data_dependent = context.get_run_context(), context.get_output(index).is_data_dependent.load() > 0
    message = "the shape of output %ld depends on data, so it is known only after a successful run"
    context.fail_if(is_data_dependent & signature.has_results.load().equal(0), ResultCode.BAD_STATE, message, index)
    tensor = run_context.get_output_record(index)
    nbytes = run_context.read_shape(tensor, result.base + ctypes.sizeof(OutputDescription))
    store_fields((result.data, 0), (result.byte_count, nbytes), (result.rank, tensor.rank.load()))
    with f.if_then(is_data_dependent):
        result.data.store(run_context.evaluate(tensor.address.load()))
    emit_return(f, ResultCode.NO_ERROR)


def _define_prepare(module: LibraryModule) -> None:
    """`library.prepare(context)` makes the selected signature ready to run on its current shapes."""
    f = module.define("library.prepare", "p")
    context = LibraryContext(module, f.parameters[0])
    signature, sizes = context.get_signature(), f.allocate_stack(module.library.max_rank * WORD_BYTES)
    return_if(signature.is_prepared.load() > 0, ResultCode.NO_ERROR)
    with (
        f.loop(signature.input_count.load()) as index,
        f.loop((tensor := context.get_input(index)).rank.load()) as axis,
    ):
        is_unknown = get_word_address(context.base + tensor.shape.load(), axis).load().equal(UNKNOWN)
        message = f"input %ld has no default shape; call {module.library.name}_set_input_shape first"
        context.fail_if(is_unknown, ResultCode.BAD_STATE, message, index)
    _emit_variant_selection(context)
    run_context = context.get_run_context()
    with f.loop(signature.input_count.load()) as index:
        context.get_input(index).nbytes.store(run_context.read_shape(run_context.get_input_record(index), sizes))
    with f.loop(signature.output_count.load()) as index:
        output = context.get_output(index)
        with f.if_then(output.is_data_dependent.load().equal(0)):
            output.nbytes.store(run_context.read_shape(run_context.get_output_record(index), sizes))
    _emit_staging_reservation(context)
    signature.is_prepared.store(f.constant(1))
    emit_return(f, ResultCode.NO_ERROR)


def _emit_variant_selection(context: LibraryContext) -> None:
    f, signature = context.f, context.get_signature()
    selected = f.create_label()
    with f.loop(signature.variant_count.load()) as position:
        variant = index_table(context.base + signature.variants.load(), VariantRecord, position)
        run_context, status = variant.context.load_pointer(), Variable(f.constant(Status.OK))
        with f.if_then(~run_context.is_null()):
            call(f, "library.swap_memory", context.get_variant().context.load_pointer(), run_context)
            signature.variant.store(variant.base.address() - context.base.address())
            with f.loop(signature.input_count.load()) as index:
                tensor = context.get_input(index)
                shape = context.base + tensor.shape.load()
                status.value |= call(f, "nnjit_set_input", run_context, index, 0, tensor.rank.load(), shape)
            with f.if_then(status.value.equal(int(Status.OK))):
                status.value = call(f, "nnjit_prepare", run_context)
            f.branch(status.value.equal(int(Status.OK)), selected)
            is_out_of_memory = status.value.equal(int(Status.OUT_OF_MEMORY))
            context.fail_if(is_out_of_memory, ResultCode.OUT_OF_MEMORY, OUT_OF_MEMORY_MESSAGE)
    conditions = context.locate_data(signature.shape_conditions)
    context.fail(ResultCode.BAD_DATA, "the inputs' shapes must meet %s", conditions)
    f.begin_block(selected)


def _emit_staging_reservation(context: LibraryContext) -> None:
    """Reserve a buffer for each output that has the size of an input, so that no run has to allocate one.

    Its pages stay untouched unless a caller passes one pointer for both, and the variant cannot work in place.
    """
    f, signature = context.f, context.get_signature()
    total = Variable(f.constant(0))
    with f.loop(signature.output_count.load()) as index:
        output, start = context.get_output(index), total.value
        nbytes = output.nbytes.load()
        output.staging_offset.store(start)
        with f.loop(signature.input_count.load()) as input_index:
            input_bytes = context.get_input(input_index).nbytes.load()
            with f.if_then(input_bytes.equal(nbytes)):
                total.value = start + (nbytes + (ALIGNMENT - 1) & -ALIGNMENT)
    with f.if_then(total.value > context.staging_bytes.load()):
        memory = call(f, "nnjit_allocate", total.value)
        context.fail_if(memory.equal(0), ResultCode.OUT_OF_MEMORY, OUT_OF_MEMORY_MESSAGE)
        call_external(f, "free", context.staging.load_pointer())
        store_fields((context.staging, memory), (context.staging_bytes, total.value))


def _define_swap_memory(module: LibraryModule) -> None:
    """`library.swap_memory(a, b)` exchanges the blocks of two variants, so that a smaller size allocates nothing."""
    f = module.define("library.swap_memory", "pp")
    return_if(f.parameters[0].is_null() | f.parameters[0].address().equal(f.parameters[1].address()), 0)
    contexts = [ContextPointer(parameter) for parameter in f.parameters]
    for context in contexts:
        context.is_prepared.store(f.constant(0))
    with (
        f.loop(contexts[0].header.block_count.load()) as index,
        f.if_then(index < contexts[1].header.block_count.load()),
    ):
        first, second = (context.get_register_address(context.read_block_register(index)) for context in contexts)
        for offset in range(0, BLOCK_REGISTER_COUNT * WORD_BYTES, WORD_BYTES):
            store_fields((first + offset, (second + offset).load()), (second + offset, (first + offset).load()))
    emit_return(f)
