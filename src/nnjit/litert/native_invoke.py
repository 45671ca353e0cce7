"""The delegate's invoke callback, in native code: a run on LiteRT's tensors that involves no Python.

It repeats the kind of run that the compiled model's native entry has installed. Any call that it cannot complete goes
to the Python callback.
"""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np

from nnjit.artifact.runtime_abi import DelegateTable
from nnjit.artifact.target import Target
from nnjit.dispatch.host import get_runtime_library, load_or_compile_image
from nnjit.ir import INT64, Array
from nnjit.jit.cache import Cache
from nnjit.jit.loader import CodeImage, LoadedCode
from nnjit.litert import host
from nnjit.runtime.library import keep_alive_until_exit
from nnjit.support import limits
from nnjit.support.libc import get_symbol_address
from nnjit.support.memory import allocate_aligned, get_address


class Table:
    """A node's user data. A variable is both an input and an output, so its next value goes to a staging buffer."""

    def __init__(self, inputs: Sequence[int], outputs: Sequence[int], variables: Sequence[int]) -> None:
        header_words = ctypes.sizeof(DelegateTable) // INT64.itemsize
        self._words = np.zeros(header_words + 2 * (len(inputs) + len(outputs) + len(variables)), INT64)
        self._words[header_words::2] = [*inputs, *outputs, *variables]
        self._variables = variables
        self._staging_buffers: list[Array] = []
        self.address = get_address(self._words)
        self.fields = DelegateTable.from_address(self.address)

    def connect(self, context: int, slot_address: int) -> None:
        """Call it whenever the size of a variable may have changed."""
        if self._variables:  # LiteRT aligns its tensors, and a copy between unequal alignments can be slow
            self._staging_buffers = [allocate_aligned(host.get_tensor(context, t).bytes) for t in self._variables]
            self._words[::-2][: len(self._variables)] = list(map(get_address, reversed(self._staging_buffers)))
        self.fields.slot, self.fields.loop_timeout = slot_address, min(limits.LOOP_SECONDS.value * 10**9, 2**62)


def create_callback(python_callback: Any, cache: Cache) -> Any:
    """`python_callback` is the `host.KernelCallback` to fall back on. It must last as long as the process."""
    api = host.load_api()
    functions = {
        "get_tensor": api.OpaqueContextGetOpaqueTensor,
        "create_int_array": api.IntArrayCreate,
        "resize_tensor": api.OpaqueContextResizeTensor,
        "invoke_in_python": python_callback,
    }
    imports = {name: ctypes.cast(function, ctypes.c_void_p).value or 0 for name, function in functions.items()}
    imports |= get_runtime_library(cache).exports
    image = load_or_compile_image("delegate", cache, _compile_callback)
    keep_alive_until_exit(code := LoadedCode(image, lambda name: imports.get(name) or get_symbol_address(name)))
    return host.KernelCallback(code.get_export_address("invoke"))


def _compile_callback(target: Target) -> CodeImage:
    from nnjit.litert.invoke_codegen import compile_invoke_callback  # it imports the compiler

    return compile_invoke_callback(target)
