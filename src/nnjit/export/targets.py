"""Maps target triples and LLVM's processor names to the instruction sets that have kernels."""

import difflib
import sys
from collections.abc import Sequence
from dataclasses import replace

from nnjit.artifact.target import ISA_LEVELS, Target
from nnjit.dispatch import host
from nnjit.support.errors import InputError

TRIPLES = ("x86_64-linux-gnu", "aarch64-linux-gnu", "aarch64-linux-android")

_DEFAULT_CPUS = {"x86_64": "x86-64-v3", "aarch64": "generic"}

# By architecture: an instruction set, with its optional features, and the processors for which that is the best.
_CPU_GROUPS = {
    "x86_64": {
        "avx512 avx512vbmi": """diamondrapids emeraldrapids graniterapids graniterapids-d icelake-client icelake-server
            novalake rocketlake sapphirerapids tigerlake znver4 znver5""",
        "avx512": "cascadelake cooperlake",
        "avxvnni": """alderlake arrowlake arrowlake-s clearwaterforest gracemont grandridge lunarlake meteorlake
            pantherlake raptorlake sierraforest wildcatlake""",
        "avx2": """bdver4 broadwell cannonlake core-avx2 haswell knl knm skx skylake skylake-avx512 x86-64-v3 x86-64-v4
            znver1 znver2 znver3""",
        "generic": """amdfam10 athlon64 atom barcelona bdver1 bdver2 bdver3 bonnell btver1 btver2 core-avx-i core2
            corei7 corei7-avx generic goldmont goldmont-plus ivybridge k8 nehalem nocona opteron penryn sandybridge
            silvermont slm tremont westmere x86-64 x86-64-v2""",
    },
    "aarch64": {
        "i8mm": """ampere1 ampere1a ampere1b ampere1c apple-a15 apple-a16 apple-a17 apple-a18 apple-a19 apple-m2
            apple-m3 apple-m4 apple-m5 c1-nano c1-premium c1-pro c1-ultra cobalt-100 cortex-a320 cortex-a510
            cortex-a520 cortex-a520ae cortex-a710 cortex-a715 cortex-a720 cortex-a720ae cortex-a725 cortex-x2 cortex-x3
            cortex-x4 cortex-x925 fujitsu-monaka gb10 grace neoverse-512tvb neoverse-n2 neoverse-n3 neoverse-v1
            neoverse-v2 neoverse-v3 neoverse-v3ae olympus oryon-1""",
        "dotprod": """apple-a13 apple-a14 apple-m1 cortex-a55 cortex-a65 cortex-a65ae cortex-a75 cortex-a76
            cortex-a76ae cortex-a77 cortex-a78 cortex-a78ae cortex-a78c cortex-r82 cortex-r82ae cortex-x1 cortex-x1c
            exynos-m4 exynos-m5 neoverse-e1 neoverse-n1 tsv110""",
        "neon": """a64fx apple-a7 apple-a8 apple-a9 apple-a10 apple-a11 apple-a12 carmel cortex-a34 cortex-a35
            cortex-a53 cortex-a57 cortex-a72 cortex-a73 cyclone exynos-m3 falkor generic kryo saphira thunderx
            thunderx2t99 thunderx3t110 thunderxt81 thunderxt83 thunderxt88""",
    },
}


def list_cpus(architecture: str) -> dict[str, Target]:
    """Return the best target for each processor name."""
    return {
        cpu: Target(architecture, level.split()[0], tuple(level.split()[1:]))
        for level, cpus in _CPU_GROUPS[architecture].items()
        for cpu in cpus.split()
    }


def format_triple(target: Target) -> str:
    return f"{target.architecture}-{target.system}"


def select_targets(triple: str | None, cpus: Sequence[str]) -> list[Target]:
    """Return the distinct targets of `cpus`, best first. Without `triple`, the default is this machine's processor."""
    if triple is None:
        if sys.platform != "linux":
            raise InputError(f"there is no default target on {sys.platform}; choose one of {', '.join(TRIPLES)}")
        triple, cpus = format_triple(host.get_baseline_target()), cpus or ["native"]
    if not isinstance(triple, str) or (short_triple := triple.replace("-unknown-", "-")) not in TRIPLES:
        raise InputError(f"target must be one of {', '.join(TRIPLES)}, not {triple!r}")
    architecture, _, system = short_triple.partition("-")
    targets = {replace(_find_cpu(architecture, cpu), system=system) for cpu in cpus or [_DEFAULT_CPUS[architecture]]}
    levels = list(ISA_LEVELS[architecture])
    return sorted(targets, key=lambda target: (levels.index(target.isa), -len(target.optional_features)))


def _find_cpu(architecture: str, cpu: str) -> Target:
    if cpu == "native":
        if (target := host.select_host_target()).architecture != architecture:
            raise InputError(f"cpu 'native' is an {target.architecture} processor, but the target is {architecture}")
        return target
    if cpu in (targets := list_cpus(architecture)):
        return targets[cpu]
    for other in _CPU_GROUPS:
        if cpu in list_cpus(other):
            raise InputError(f"cpu {cpu!r} is an {other} processor, but the target is {architecture}; set the target")
    suggestions = difflib.get_close_matches(cpu.lower(), targets) or [_DEFAULT_CPUS[architecture]]
    raise InputError(
        f"cpu {cpu!r} is not one of LLVM's names for {architecture} processors, such as {', '.join(suggestions)}"
    )
