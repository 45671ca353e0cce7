"""Vector operations for each instruction set."""

from functools import cache

from nnjit.artifact.target import Target
from nnjit.compiler.llvm.isa.arm import Neon, NeonDotProduct, NeonInt8Matrix
from nnjit.compiler.llvm.isa.portable import Isa
from nnjit.compiler.llvm.isa.x86 import Avx2, Avx512, AvxVnni

__all__ = ["Isa", "select_isa"]

_CLASSES = {isa.name: isa for isa in (Isa, Avx2, AvxVnni, Neon, NeonDotProduct, NeonInt8Matrix)}


@cache
def select_isa(target: Target) -> Isa:
    return Avx512("avx512vbmi" in target.features) if target.isa == Avx512.name else _CLASSES[target.isa]()
