"""CPython functions that copy arrays in and out of an Interpreter, at a fraction of NumPy's cost per call."""

from nnjit.artifact.plan import WORD_BYTES
from nnjit.compiler.llvm.builder import FunctionBuilder, Pointer, Variable
from nnjit.compiler.runtime_library.interpreter import get_word_address
from nnjit.compiler.runtime_library.module import RuntimeModule, call, call_external, emit_return, has_failed, return_if
from nnjit.compiler.runtime_library.python_objects import (
    create_array,
    get_array_data,
    get_array_dtype,
    get_array_shape,
    is_contiguous_numeric_array,
)
from nnjit.prims import minimum, select
from nnjit.support.memory import ALIGNMENT

_PAGE_BYTES = 4096
_CHUNK_BYTES = 2048  # glibc copies this many with vector instructions, and more with `rep movsb`


def define_functions(module: RuntimeModule) -> None:
    _define_copy_elements(module.define("nnjit_copy_elements", "pp"))
    _define_try_copy_into(module.define("nnjit_try_copy_into", "ppip"))
    _define_copy_array(module.define("nnjit_copy_array", "ppip"))


def _define_copy_elements(f: FunctionBuilder) -> None:
    """Takes a destination array and a source array, which are contiguous and have the same type and shape.

    On Zen 3, `rep movsb` is 14 times slower if the destination's offset in its page is just above the source's. glibc
    copies such a chunk backwards, so the chunks descend too, and the hardware prefetches one stream.
    """
    destination, source = map(get_array_data, f.parameters)
    rank, sizes = get_array_shape(f.parameters[0])
    nbytes = Variable(get_array_dtype(f.parameters[0]).item_size)
    with f.loop(rank) as axis:
        nbytes.value *= get_word_address(sizes, axis).load()
    total, distance = nbytes.value, destination.address() - source.address()
    is_chunked = (((distance - 1) & (_PAGE_BYTES - 1)) < ALIGNMENT - 1) & (abs(distance) >= total)
    chunk_bytes = select(is_chunked, _CHUNK_BYTES, total)
    with f.loop(total, step=chunk_bytes) as copied_bytes:
        size = minimum(chunk_bytes, total - copied_bytes)
        offset = total - copied_bytes - size
        call_external(f, "memmove", destination + offset, source + offset, size)
    emit_return(f)


def _read_argument(f: FunctionBuilder, index: int) -> Pointer:
    return get_word_address(f.parameters[1], index).load_pointer()


def _define_try_copy_into(f: FunctionBuilder) -> None:
    """A METH_FASTCALL function of a writable array and any object. Returns whether it has copied the object."""
    destination, source = _read_argument(f, 0), _read_argument(f, 1)
    is_copied, finished = Variable(f.constant(0)), f.create_label()
    for array in (destination, source):
        f.branch(~is_contiguous_numeric_array(array), finished)
    (rank, sizes), (source_rank, source_sizes) = get_array_shape(destination), get_array_shape(source)
    dtype, source_dtype = (get_array_dtype(array).base.address() for array in (destination, source))
    f.branch(~(dtype.equal(source_dtype) & rank.equal(source_rank)), finished)
    f.branch(has_failed(call_external(f, "memcmp", sizes, source_sizes, rank * WORD_BYTES)), finished)
    call(f, "nnjit_copy_elements", destination, source)
    is_copied.value = f.constant(1)
    f.begin_block(finished)
    emit_return(f, call_external(f, "PyBool_FromLong", is_copied.value))


def _define_copy_array(f: FunctionBuilder) -> None:
    """A METH_FASTCALL function of an array. Returns a copy in C order, or null with a Python exception set."""
    source = _read_argument(f, 0)
    with f.if_then(~is_contiguous_numeric_array(source)):
        emit_return(f, call_external(f, "PyArray_NewCopy", source, 0))
    copy = create_array(get_array_dtype(source).base, *get_array_shape(source))
    return_if(copy.is_null(), 0)
    call(f, "nnjit_copy_elements", copy, source)
    emit_return(f, copy)
