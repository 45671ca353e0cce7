"""The boundary between C and Python: handles, null checks, and the conversion of exceptions to result codes."""

import itertools
import threading
from collections.abc import Callable
from inspect import signature
from typing import Annotated, Any

import cffi

from nnjit.capi.errors import BadDataError, UnexpectedNullError
from nnjit.nnapi import ResultCode
from nnjit.support.errors import Error

ffi = cffi.FFI()

# A parameter's annotation selects the check of its argument. A class means a handle to an instance of that class.
Pointer = Annotated[Any, "not null"]
NullablePointer = Annotated[Any, "may be null"]
NewHandle = Annotated[Any, "not null; receives a handle, or null on failure"]
_UNCHECKED_TYPES = (int, float, bool, NullablePointer)


# By C function name: the implementation, and the result if a KeyboardInterrupt escapes from it.
_functions: dict[str, tuple[Callable[..., Any], int | None]] = {}

# Handles are never-reused integers, not addresses, so a stale handle is rejected instead of dereferenced.
_objects: dict[Any, object] = {}
_handle_values = itertools.count(start=0x1000, step=16)
_thread_local = threading.local()
_NO_MESSAGE = ffi.new("char[]", b"")


def create_handle(target: object) -> Any:
    handle = ffi.cast("void *", next(_handle_values))
    _objects[handle] = target
    return handle


def resolve_handle[Object](handle: Any, expected_type: type[Object], name: str) -> Object:
    """Return the object that `handle` refers to. `name` is the parameter's, for error messages."""
    target = _objects.get(handle)
    if isinstance(target, expected_type):
        return target
    raise (
        BadDataError(f"{name} is not a valid {expected_type.__name__} handle") if handle else UnexpectedNullError(name)
    )


def resolve_handles[Object](handles: Any, count: int, expected_type: type[Object], name: str) -> list[Object]:
    return [
        resolve_handle(handle, expected_type, f"{name}[{index}]")
        for index, handle in enumerate(read_array(handles, count, name))
    ]


def release_handle[Object](handle: Any, expected_type: type[Object]) -> Object | None:
    """Invalidate `handle` and return its object, which other objects may keep alive. Invalid handles are ignored."""
    target = _objects.get(handle)
    if not isinstance(target, expected_type):
        return None
    _objects.pop(handle, None)
    return target


def read_array(pointer: Any, count: int, name: str) -> list[Any]:
    """Return the elements of a C array. `pointer` may be null if `count` is 0."""
    if count and not pointer:
        raise UnexpectedNullError(name)
    return list(pointer[0:count]) if count else []


def view_caller_buffer(pointer: Any, length: int) -> memoryview | None:
    """Return a view of the caller's buffer, or None for a null buffer, which means an omitted operand."""
    if not pointer:
        if length:
            raise UnexpectedNullError("buffer")
        return None
    if not 0 < length < 2**32:
        raise BadDataError(f"length must be positive and less than 4 GiB, not {length}")
    return memoryview(ffi.buffer(pointer, length))


def create_c_string(text: str) -> Any:
    """Return a C string that stays valid while the returned object is referenced."""
    return ffi.new("char[]", text.encode(errors="backslashreplace"))


def get_last_error() -> Any:
    return getattr(_thread_local, "message", _NO_MESSAGE)


def export_value_function[Function: Callable[..., Any]](name: str) -> Callable[[Function], Function]:
    """Register the implementation of a C function that has no result code. Its arguments are not checked."""

    def register(body: Function) -> Function:
        _functions[name] = body, None
        return body

    return register


def export_status_function[Function: Callable[..., Any]](name: str) -> Callable[[Function], Function]:
    """Register the implementation of a C function that returns NO_ERROR, or the code of the exception raised."""

    def register(body: Function) -> Function:
        _functions[name] = _wrap_status_function(name, body), ResultCode.OP_FAILED
        return body

    return register


def install(library_ffi: Any) -> None:
    """Attach the registered implementations to a library. Built libraries call this function by name."""
    for name, (body, interrupt_result) in _functions.items():
        library_ffi.def_extern(f"py_{name}", error=interrupt_result)(body)


def _wrap_status_function(name: str, body: Callable[..., None]) -> Callable[..., int]:
    checks = [
        (index, parameter.name, parameter.annotation)
        for index, parameter in enumerate(signature(body).parameters.values())
        if parameter.annotation not in _UNCHECKED_TYPES
    ]
    checks.sort(key=lambda check: check[2] is not NewHandle)  # Clear new handles before anything can fail.

    def call(*c_arguments: Any) -> int:
        arguments = list(c_arguments)
        try:
            for index, parameter, expected_type in checks:
                arguments[index] = _convert_argument(arguments[index], expected_type, parameter)
            body(*arguments)
        except Exception as error:
            return _record_failure(name, error)
        return 0

    return call


def _convert_argument(argument: Any, expected_type: Any, name: str) -> Any:
    if isinstance(expected_type, type):
        return resolve_handle(argument, expected_type, name)
    if not argument:
        raise UnexpectedNullError(name)
    if expected_type is NewHandle:
        argument[0] = ffi.NULL
    return argument


def _record_failure(function: str, error: Exception) -> int:
    if isinstance(error, Error):
        code, reason = error.code, str(error)
    else:
        code = ResultCode.OUT_OF_MEMORY if isinstance(error, MemoryError) else ResultCode.OP_FAILED
        reason = repr(error)
    _thread_local.message = create_c_string(f"{function}: {reason}")
    return code
