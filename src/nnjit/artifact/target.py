"""The processor and operating system that code is compiled for."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from nnjit.support.errors import InputError

_AVX2 = frozenset(["avx2", "fma", "f16c", "bmi", "bmi2"])
_AVX512 = _AVX2 | {"avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512cd", "avx512vnni"}
_DOTPROD = frozenset(["neon", "dotprod", "fullfp16", "rdm"])

ISA_LEVELS: dict[str, dict[str, frozenset[str]]] = {
    "x86_64": {"avx512": _AVX512, "avxvnni": _AVX2 | {"avxvnni"}, "avx2": _AVX2, "generic": frozenset()},
    "aarch64": {"i8mm": _DOTPROD | {"i8mm"}, "dotprod": _DOTPROD, "neon": frozenset(["neon"]), "generic": frozenset()},
}
"""For each architecture, the instruction sets that have kernels, best first, with the LLVM features that they need."""

_OPTIONAL_FEATURES = {"avx512": {"avx512vbmi"}}

CPU_WORD_COUNT = 5
"""The runtime library reports a processor as this many words.

On x86-64: CPUID 1 ECX, CPUID 7.0 EBX, CPUID 7.0 ECX, CPUID 7.1 EAX and XCR0. On AArch64: AT_HWCAP and AT_HWCAP2.
"""

_FEATURE_MASKS: dict[str, dict[int, int]] = {
    "avx2": {0: 1 << 28, 1: 1 << 5, 4: 0x06},
    "fma": {0: 1 << 12},
    "f16c": {0: 1 << 29},
    "bmi": {1: 1 << 3},
    "bmi2": {1: 1 << 8},
    "avxvnni": {3: 1 << 4},
    "avx512f": {1: 1 << 16, 4: 0xE0},
    "avx512dq": {1: 1 << 17},
    "avx512cd": {1: 1 << 28},
    "avx512bw": {1: 1 << 30},
    "avx512vl": {1: 1 << 31},
    "avx512vbmi": {2: 1 << 1},
    "avx512vnni": {2: 1 << 11},
    "neon": {0: 1 << 1},
    "fullfp16": {0: 3 << 9},
    "rdm": {0: 1 << 12},
    "dotprod": {0: 1 << 20},
    "i8mm": {1: 1 << 13},
}


@dataclass(frozen=True)
class Target:
    """A value: any target can be compiled for on any host."""

    architecture: str  # a key of ISA_LEVELS
    isa: str = "generic"  # a key of that architecture's levels
    optional_features: tuple[str, ...] = ()
    system: str = "linux-gnu"  # or "linux-android", or "darwin"

    def __post_init__(self) -> None:
        if self.isa not in ISA_LEVELS.get(self.architecture, ()):
            raise InputError(f"there is no instruction set {self.isa!r} for the architecture {self.architecture!r}")

    @property
    def features(self) -> list[str]:
        return sorted([*ISA_LEVELS[self.architecture][self.isa], *self.optional_features])

    def get_required_cpu_words(self) -> list[int]:
        """Return the bits that a processor must report to run this target's code."""
        words = [0] * CPU_WORD_COUNT
        for feature in self.features:
            for index, mask in _FEATURE_MASKS[feature].items():
                words[index] |= mask
        return words

    def is_supported(self, cpu_words: Sequence[int]) -> bool:
        return all(word & mask == mask for word, mask in zip(cpu_words, self.get_required_cpu_words(), strict=True))

    def list_supported_targets(self, cpu_words: Sequence[int]) -> dict[str, Target]:
        """Return this target at each instruction set that a processor supports, by name, best first."""
        targets = {}
        for isa in ISA_LEVELS[self.architecture]:
            extended = replace(self, isa=isa, optional_features=tuple(_OPTIONAL_FEATURES.get(isa, ())))
            for candidate in (replace(extended, optional_features=()), extended):
                if candidate.is_supported(cpu_words):
                    targets[isa] = candidate
        return targets
