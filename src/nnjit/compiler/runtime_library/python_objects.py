"""Access to CPython's tuples and NumPy's arrays in generated code."""

from collections.abc import Callable
from typing import NamedTuple

from nnjit.artifact.plan import WORD_BYTES
from nnjit.compiler.llvm.builder import Pointer, Variable, Vector
from nnjit.compiler.llvm.records import RecordPointer
from nnjit.compiler.runtime_library.interpreter import get_word_address
from nnjit.compiler.runtime_library.module import call_external
from nnjit.ir import INT32, INT64, UINT8
from nnjit.support.memory import ARRAY_DATA_OFFSET

_TYPE_OFFSET = object.__basicsize__ - WORD_BYTES
TUPLE_ITEMS_OFFSET = tuple.__basicsize__
# The other fields of PyArrayObject, and its flags, as NumPy's C API fixes them.
_RANK_OFFSET, _SHAPE_OFFSET, _DTYPE_OFFSET, _FLAGS_OFFSET = (ARRAY_DATA_OFFSET + offset for offset in (8, 16, 40, 48))
CONTIGUOUS_AND_ALIGNED, WRITEABLE = 0x101, 0x400
_KIND_OFFSET, _ITEM_SIZE_OFFSET = (object.__basicsize__ + offset for offset in (8, 24))  # in PyArray_Descr


class DTypePointer(NamedTuple):
    base: Pointer

    @property
    def item_size(self) -> Vector:
        return (self.base + _ITEM_SIZE_OFFSET).load()

    @property
    def is_numeric(self) -> Vector:
        """The kinds of strings, objects and records are upper-case letters."""
        return (self.base + _KIND_OFFSET).load(UINT8) >= ord("a")


def has_type(python_object: Pointer, type_symbol: str) -> Vector:
    return (python_object + _TYPE_OFFSET).load().equal(python_object.f.import_symbol(type_symbol).address())


def get_tuple_item(python_tuple: Pointer, index: Vector | int) -> Pointer:
    return get_word_address(python_tuple + TUPLE_ITEMS_OFFSET, index).load_pointer()


def get_array_data(array: Pointer) -> Pointer:
    return (array + ARRAY_DATA_OFFSET).load_pointer()


def get_array_shape(array: Pointer) -> tuple[Vector, Pointer]:
    """Return the rank, and the address of the int64 sizes."""
    return (array + _RANK_OFFSET).load(INT32).cast(INT64), (array + _SHAPE_OFFSET).load_pointer()


def get_array_dtype(array: Pointer) -> DTypePointer:
    return DTypePointer((array + _DTYPE_OFFSET).load_pointer())


def create_array(dtype: Pointer, rank: Vector, sizes: Pointer) -> Pointer:
    """Return a new reference to an uninitialised array, or null with a Python exception set."""
    f = dtype.f
    call_external(f, "Py_IncRef", dtype)
    array_type = f.import_symbol("PyArray_Type")
    return call_external(f, "PyArray_NewFromDescr", array_type, dtype, rank, sizes, 0, 0, 0, 0).to_pointer()


def is_contiguous_numeric_array(array: Pointer) -> Vector:
    return _check_array(array, CONTIGUOUS_AND_ALIGNED, lambda dtype: dtype.is_numeric)


def is_suitable(array: Pointer, record: RecordPointer, flags: Vector | int) -> Vector:
    """Return whether a Python object is an ndarray with these flags and the dtype of an ArrayRecord."""
    return _check_array(array, flags, lambda dtype: dtype.base.address().equal(record.dtype.load()))


def _check_array(array: Pointer, flags: Vector | int, check_dtype: Callable[[DTypePointer], Vector]) -> Vector:
    result = Variable(has_type(array, "PyArray_Type"))
    with array.f.if_then(result.value):
        has_flags = ((array + _FLAGS_OFFSET).load(INT32).cast(INT64) & flags).equal(flags)
        result.value = has_flags & check_dtype(get_array_dtype(array))
    outcome: Vector = result.value
    return outcome
