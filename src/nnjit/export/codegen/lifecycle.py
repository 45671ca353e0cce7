"""Creates, resets and destroys the contexts of an exported library."""

import ctypes
import functools
import operator

from nnjit.artifact.plan import WORD_BYTES, PlanHeader
from nnjit.artifact.target import CPU_WORD_COUNT
from nnjit.compiler.llvm.builder import Pointer, Variable, Vector
from nnjit.compiler.llvm.records import RecordPointer
from nnjit.compiler.runtime_library.interpreter import get_word_address
from nnjit.compiler.runtime_library.module import call, call_external, emit_return, has_failed, return_if, store_fields
from nnjit.export.codegen.module import LibraryContext, LibraryModule, ResultCode, read_int
from nnjit.export.layout import UNKNOWN, SignatureRecord
from nnjit.ir import INT64, UINT8
from nnjit.prims import minimum, select

_AFFINITY_WORDS = 16  # cpu_set_t
_SEED_BYTES = 16


def define_functions(module: LibraryModule) -> None:
    _define_find_supported_targets(module)
    f = module.define_public("is_supported", "")
    emit_return(f, (call(f, "library.find_supported_targets") > 0).cast(INT64))
    _define_create(module)
    _define_reset(module)
    _define_destroy(module)
    for suffix in ("reset", "destroy"):
        f = module.define_public(suffix, "p")
        with f.if_then(~f.parameters[0].is_null()):
            call(f, f"library.{suffix}", f.parameters[0])
        emit_return(f)
    _define_select_signature(module.define_method("select_signature", "i"), len(module.library.signatures))
    context = module.define_method("set_loop_timeout", "i")
    nanoseconds = context.f.parameters[1]  # unsigned
    context.loop_timeout.store(select(nanoseconds < 0, 2**63 - 1, nanoseconds))
    emit_return(context.f, ResultCode.NO_ERROR)


def emit_fork_check(context: LibraryContext, pool_size: Vector) -> None:
    """A child of `fork` has none of the workers, and one of them may have held the pool's mutex. Start it again."""
    f = context.f
    with f.if_then(~context.pool.load().equal(0)):
        process_id = read_int(call_external(f, "getpid"))
        with f.if_then(~process_id.equal(context.process_id.load())):
            context.process_id.store(process_id)
            call(f, "nnjit_start_pool", context.pool.load_pointer(), pool_size)


def _define_find_supported_targets(module: LibraryModule) -> None:
    """`library.find_supported_targets()` returns a bit for each of the library's targets."""
    f = module.define("library.find_supported_targets", "")
    call(f, "nnjit_read_cpu_words", words := f.allocate_stack(CPU_WORD_COUNT * WORD_BYTES))
    bits = f.constant(0)
    for position, target in enumerate(module.library.targets):
        masks = enumerate(target.get_required_cpu_words())
        checks = [(get_word_address(words, index).load() & mask).equal(mask) for index, mask in masks]
        bits |= functools.reduce(operator.and_, checks).cast(INT64) << position
    emit_return(f, bits)


def _define_create(module: LibraryModule) -> None:
    f, layout, library = module.define_public("create", ""), module.layout, module.library
    supported_targets = call(f, "library.find_supported_targets")
    return_if(supported_targets.equal(0), 0)
    memory = call_external(f, "malloc", layout.context_bytes).to_pointer()
    return_if(memory.is_null(), 0)
    data, code = module.get_section(f, module.data_symbol), module.get_section(f, module.code_symbol)
    call_external(f, "memcpy", memory, data + layout.context_offset, layout.context_bytes)
    context, failed = LibraryContext(module, memory), f.create_label()

    def store_allocation(field: Pointer, address: Vector) -> None:
        field.store(address)
        f.branch(address.equal(0), failed)

    if library.variables:
        store_allocation(context.state, call(f, "nnjit_allocate", max(1, layout.state_bytes)))
        call(f, "library.reset", memory)
    if library.thread_count > 1:
        pool_size = _count_usable_cores(context, library.thread_count)
        with f.if_then(pool_size > 1):
            store_fields((context.pool_size, pool_size), (context.process_id, read_int(call_external(f, "getpid"))))
            store_allocation(context.pool, call(f, "nnjit_create_pool", pool_size))
    segments = f.allocate_stack(WORD_BYTES * max(len(variant.artifact.segments) for variant in library.variants))
    with (
        context.loop_over_variants() as variant,
        f.if_then((supported_targets >> variant.target_index.load() & 1) > 0),
    ):
        plan, offsets = context.locate_data(variant.plan), context.locate_data(variant.segments)
        with f.loop(RecordPointer(plan, PlanHeader).segment_count.load()) as index:
            get_word_address(segments, index).store(context.locate_data(get_word_address(offsets, index)))
        arguments = plan, code + variant.code.load(), segments, context.pool.load_pointer()
        store_allocation(variant.context, call(f, "nnjit_create_context", *arguments))
    # A signature without default shapes fails with another code. The loop ends with the first one selected.
    with f.loop(len(library.signatures)) as index:
        _select_signature(context, len(library.signatures) - 1 - index)
        f.branch(call(f, "library.prepare", memory).equal(int(ResultCode.OUT_OF_MEMORY)), failed)
    context.error_message.store(f.constant(0, UINT8))
    emit_return(f, memory)

    f.begin_block(failed)
    call(f, "library.destroy", memory)
    emit_return(f, 0)


def _count_usable_cores(context: LibraryContext, limit: int) -> Vector:
    """More threads than cores would only wait for each other."""
    f = context.f
    mask, count = f.allocate_stack(_AFFINITY_WORDS * WORD_BYTES), Variable(f.constant(limit))
    with f.if_then(~has_failed(call_external(f, "sched_getaffinity", 0, _AFFINITY_WORDS * WORD_BYTES, mask))):
        count.value = f.constant(0)
        with f.loop(_AFFINITY_WORDS) as index:
            count.value += f.call("llvm.ctpop.*", INT64, 1, get_word_address(mask, index).load())
    result: Vector = minimum(count.value, limit)
    return result


def _define_reset(module: LibraryModule) -> None:
    f, variables = module.define("library.reset", "p"), module.library.variables
    context = LibraryContext(module, f.parameters[0])
    with f.loop(len(variables)) as index:
        variable = context.get_variable(index)
        memory, nbytes = context.state.load_pointer() + variable.offset.load(), variable.nbytes.load()
        with f.if_then(is_zero := variable.initial.load().equal(UNKNOWN)):
            call_external(f, "memset", memory, 0, nbytes)
        with f.if_then(~is_zero):
            call_external(f, "memcpy", memory, context.locate_data(variable.initial), nbytes)
        if any(x.is_random for x in variables.values()):
            with f.if_then(variable.is_random.load() > 0):
                function = "arc4random_buf" if module.target.system == "linux-android" else "getentropy"
                call_external(f, function, memory, _SEED_BYTES)
        variable.is_assigned.store(variable.is_initially_assigned.load())
    emit_return(f)


def _define_destroy(module: LibraryModule) -> None:
    """Define `NAME_destroy`, which also frees a context whose creation failed."""
    f = module.define("library.destroy", "p")
    context = LibraryContext(module, f.parameters[0])
    if module.library.thread_count > 1:
        emit_fork_check(context, f.constant(1))
        with f.if_then(~context.pool.load().equal(0)):
            call(f, "nnjit_destroy_pool", context.pool.load_pointer())
    with context.loop_over_variants() as variant, f.if_then(~variant.context.load().equal(0)):
        call(f, "nnjit_destroy_context", variant.context.load_pointer())
    for memory in (context.state.load_pointer(), context.staging.load_pointer(), context.base):
        call_external(f, "free", memory)
    emit_return(f)


def _define_select_signature(context: LibraryContext, signature_count: int) -> None:
    _select_signature(context, context.check_index(context.f.parameters[1], signature_count, "signature"))
    emit_return(context.f, ResultCode.NO_ERROR)


def _select_signature(context: LibraryContext, index: Vector) -> None:
    context.signature.store(context.signatures.load() + index * ctypes.sizeof(SignatureRecord))
