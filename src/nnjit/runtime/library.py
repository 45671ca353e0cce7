"""The runtime library, loaded into this process. `compiler.runtime_library` generates and documents it."""

import ctypes
import os
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from nnjit.artifact.runtime_abi import MethodDefinition
from nnjit.artifact.target import CPU_WORD_COUNT
from nnjit.jit.loader import CodeImage, LoadedCode
from nnjit.support.libc import get_symbol_address
from nnjit.support.locks import create_fork_safe_lock
from nnjit.support.memory import get_address

_NUMPY_API_INDICES = {"PyArray_Type": 2, "PyArray_NewCopy": 85, "PyArray_NewFromDescr": 94}
_METH_FASTCALL_AND_KEYWORDS = 0x82
_RUN_DOCSTRING = b"Take the inputs by position or by name. Return new arrays, in the order of the model's outputs."
_create_c_function = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)


def resolve_import(name: str) -> int:
    if name not in _NUMPY_API_INDICES:
        return get_symbol_address(name)
    open_capsule = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_size_t), ctypes.py_object, ctypes.c_char_p)
    table = open_capsule(("PyCapsule_GetPointer", ctypes.pythonapi))(np._core._multiarray_umath._ARRAY_API, None)  # type: ignore[attr-defined]
    return int(table[_NUMPY_API_INDICES[name]])


def create_builtin(method: MethodDefinition, instance: object) -> Callable[..., Any]:
    """`method` must outlive the function, whose `self` is `instance`."""
    function: Callable[..., Any] = _create_c_function(ctypes.addressof(method), instance, None)
    return function


def keep_alive_until_exit(item: object) -> None:
    """Native threads and built-in functions may use `item` while the interpreter shuts down."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(item))


class RuntimeLibrary:
    """There is one in a process, and it is never unloaded. It owns the thread pools."""

    def __init__(self, image: CodeImage) -> None:
        self._code = LoadedCode(image, resolve_import)
        self.exports: Mapping[str, int] = {name: self._code.get_export_address(name) for name in image.exports}
        self.create_context = self._bind("nnjit_create_context", 4)
        self.destroy_context = self._bind("nnjit_destroy_context", 1)
        self.set_input = self._bind("nnjit_set_input", 5)
        self.prepare = self._bind("nnjit_prepare", 1)
        self.try_lock = self._bind("nnjit_try_lock", 1)
        self.unlock = self._bind("nnjit_unlock", 1)
        run_binding_type = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_int64] * 4)
        self.run_binding = run_binding_type(self.exports["nnjit_run_binding"])
        self.run_method = MethodDefinition(
            b"run", self.exports["nnjit_enter"], _METH_FASTCALL_AND_KEYWORDS, _RUN_DOCSTRING
        )
        self.try_run_into_method = self._define_method("try_run_into")
        self.try_prepare_method = self._define_method("try_prepare")
        self._copy_methods = self._define_method("try_copy_into"), self._define_method("copy_array")
        self.try_copy_into, self.copy_array = (create_builtin(method, None) for method in self._copy_methods)
        self._pools: dict[int, int] = {}
        self._pools_lock = create_fork_safe_lock()
        keep_alive_until_exit(self)
        os.register_at_fork(after_in_child=self._restart_pools)

    def read_cpu_words(self) -> list[int]:
        words = np.zeros(CPU_WORD_COUNT, np.int64)
        self._bind("nnjit_read_cpu_words", 1)(get_address(words))
        return list(words.tolist())

    def get_pool(self, thread_count: int) -> int:
        """Return the address of the process-wide pool of this size, which counts the calling thread."""
        with self._pools_lock:
            if not self._pools.get(thread_count):
                self._pools[thread_count] = self._bind("nnjit_create_pool", 1)(thread_count)
            return self._pools[thread_count]

    def _restart_pools(self) -> None:
        """A fork copies no threads, and may copy a mutex that one of them holds."""
        for thread_count, address in self._pools.items():
            if address:
                self._bind("nnjit_start_pool", 2)(address, thread_count)

    def _define_method(self, name: str) -> MethodDefinition:
        return MethodDefinition(name.encode(), self.exports[f"nnjit_{name}"], _METH_FASTCALL_AND_KEYWORDS, None)

    def _bind(self, name: str, parameter_count: int) -> Any:
        """These functions are short, so they keep the GIL."""
        return ctypes.PYFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * parameter_count)(self.exports[name])
