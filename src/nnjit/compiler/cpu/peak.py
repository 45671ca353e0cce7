"""Measures the peak rate of multiply-adds of one core."""

import ctypes
import timeit
from dataclasses import dataclass
from functools import cache

import numpy as np

from nnjit.artifact.target import Target
from nnjit.compiler.cpu.kernels.gemm.microkernel import multiply_add
from nnjit.compiler.cpu.kernels.gemm.neon import count_peak_products, multiply_at_peak_rate
from nnjit.compiler.cpu.plan_ir import Kernel
from nnjit.compiler.llvm.builder import FunctionBuilder, Variable
from nnjit.compiler.llvm.isa import Isa, select_isa
from nnjit.compiler.llvm.isa.arm import Neon
from nnjit.compiler.llvm.kernel_cache import KernelCompiler
from nnjit.ir import FLOAT32, INT16, INT32, DType
from nnjit.jit.cache import Cache
from nnjit.jit.loader import LoadedCode
from nnjit.support.memory import allocate_aligned, get_address

_CHAINS = 12
_STEPS = 200_000


@dataclass(frozen=True)
class _ProductsKernel(Kernel):
    dtype: DType

    def emit(self, f: FunctionBuilder) -> None:
        memory, kind, lanes = f.read_pointer(), FLOAT32 if self.dtype == FLOAT32 else INT32, f.isa.lanes(INT32)
        slots = [memory + n * f.isa.vector_bytes for n in range(_CHAINS)]
        sums, weights = [Variable(slot.load(kind, lanes)) for slot in slots], memory.load(kind, lanes)
        multiply = multiply_at_peak_rate if _is_neon_integer(f.isa, self.dtype) else multiply_add
        with f.loop(_STEPS):
            for total in sums:
                f.emit_barrier()  # or the product would be computed once, before the loop
                total.value = multiply(total.value, memory.load(kind, lanes).view(self.dtype), weights)
        for slot, total in zip(slots, sums, strict=True):
            slot.store(total.value)


def _is_neon_integer(isa: Isa, dtype: DType) -> bool:
    return isinstance(isa, Neon) and dtype != FLOAT32


@cache
def measure_peak_rate(target: Target, operand_type: str) -> float:
    """Return multiply-adds per second. `operand_type` is "float32", "int16", or else stands for 8-bit operands."""
    isa = select_isa(target)
    kernel = _ProductsKernel({"float32": FLOAT32, "int16": INT16}.get(operand_type, isa.dot_input))
    with KernelCompiler[Kernel](target, Cache(None)) as compiler:
        compiler.request(kernel)
        image, offsets = compiler.link()
    code, memory = LoadedCode(image), allocate_aligned(_CHAINS * isa.vector_bytes, zeroed=True)
    function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(code.address + offsets[kernel])
    arguments = np.array([get_address(memory)])
    seconds = min(timeit.repeat(lambda: function(get_address(arguments)), number=1, repeat=30))
    is_neon_integer = _is_neon_integer(isa, kernel.dtype)
    product_count = count_peak_products(isa, kernel.dtype) if is_neon_integer else isa.lanes(kernel.dtype)
    return _STEPS * _CHAINS * product_count / seconds
