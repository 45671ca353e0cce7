"""Compiles kernels in the background, and caches each on its own: in this process, and on disk."""

import contextlib
import queue
import threading
from collections.abc import Iterable
from typing import Any, Protocol, Self

from nnjit.artifact.target import Target
from nnjit.compiler.llvm.builder import FunctionBuilder
from nnjit.compiler.llvm.emission import LLVM_VERSION, emit_object, format_module
from nnjit.compiler.llvm.isa import select_isa
from nnjit.compiler.llvm.linker import Linker
from nnjit.jit.cache import Cache, make_key
from nnjit.jit.loader import CodeImage
from nnjit.support.cores import count_usable_cores, start_thread
from nnjit.support.lru import LruCache

_SYMBOL = "kernel"
_MAX_WORKERS = 7

_objects: LruCache[Any, bytes] = LruCache(4096)


class KernelSpecification(Protocol):
    def emit(self, f: FunctionBuilder) -> None: ...


def format_kernels(kernels: Iterable[KernelSpecification], target: Target) -> str:
    functions = {}
    for index, kernel in enumerate(kernels):
        kernel.emit(f := FunctionBuilder(select_isa(target)))
        functions[f"{_SYMBOL}{index}"] = f
    return format_module(functions)


class KernelCompiler[Kernel: KernelSpecification]:
    """A context manager for one artifact. LLVM releases the GIL, so it runs concurrently with Python.

    A ThreadPoolExecutor would deadlock: a fork takes its global lock, and then waits for COMPILE_LOCK.
    """

    def __init__(self, target: Target, cache: Cache) -> None:
        self._target, self._cache = target, cache
        self._results: dict[Kernel, bytes | Exception | None] = {}  # None until the kernel is compiled
        self._pending: queue.Queue[tuple[Kernel, str]] = queue.Queue()
        self._workers: list[threading.Thread] = []
        self._max_workers = min(count_usable_cores() - 1, _MAX_WORKERS)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pending.shutdown(immediate=True)
        self._join_workers()

    def request(self, kernel: Kernel) -> None:
        if kernel not in self._results:
            code = self._results[kernel] = _objects.get((self._target, kernel))
            if code is None:
                self._pending.put((kernel, format_kernels([kernel], self._target)))
                if len(self._workers) < min(self._max_workers, self._pending.qsize()):
                    self._workers += filter(None, [start_thread(self._compile_pending, "nnjit-llvm")])

    def link(self) -> tuple[CodeImage, dict[Kernel, int]]:
        """Return the code of all requested kernels, and the offset of each."""
        self._pending.shutdown()
        self._compile_pending()
        self._join_workers()
        linker, offsets = Linker(), {}
        for kernel, code in self._results.items():
            if isinstance(code, Exception):
                raise code
            assert code is not None
            _objects.put((self._target, kernel), code)
            offsets[kernel] = linker.add_object(code)[f"{_SYMBOL}0"]
        return linker.finish({}), offsets

    def _join_workers(self) -> None:
        for worker in self._workers:
            worker.join()

    def _compile_pending(self) -> None:
        with contextlib.suppress(queue.ShutDown):
            while True:
                kernel, source = self._pending.get()
                try:
                    self._results[kernel] = self._load_or_compile(source)
                except Exception as error:
                    self._results[kernel] = error

    def _load_or_compile(self, source: str) -> bytes:
        key = make_key("kernel", self._target, LLVM_VERSION, source)
        if (stored := self._cache.read(key)) is not None:
            return stored.tobytes()
        code = emit_object(source, self._target)
        self._cache.write(key, [code])
        return code
