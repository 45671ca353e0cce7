"""The runtime library's architecture-specific parts: feature detection and the floating-point control register."""

from nnjit.artifact.plan import WORD_BYTES
from nnjit.artifact.target import CPU_WORD_COUNT, Target
from nnjit.compiler.llvm.builder import FunctionBuilder, Vector
from nnjit.compiler.llvm.isa.x86 import DEFAULT_MXCSR, write_mxcsr
from nnjit.compiler.runtime_library.module import RuntimeModule, call_external, emit_return
from nnjit.ir import INT32, INT64, UINT32

_AT_HWCAP, _AT_HWCAP2 = 16, 26
_OSXSAVE = 1 << 27


def define_functions(module: RuntimeModule) -> None:
    """Define `nnjit_read_cpu_words(words)`. `target.CPU_WORD_COUNT` describes the words."""
    f = module.define("nnjit_read_cpu_words", "p")
    words = [f.parameters[0] + index * WORD_BYTES for index in range(CPU_WORD_COUNT)]
    for word in words:
        word.store(f.constant(0))
    if module.target.architecture == "x86_64":
        words[0].store(basic := _read_cpuid(f, 1, 0)[2])
        with f.if_then(_read_cpuid(f, 0, 0)[0] >= 7):
            last_subleaf, ebx, ecx, _ = _read_cpuid(f, 7, 0)
            words[1].store(ebx)
            words[2].store(ecx)
            with f.if_then(last_subleaf > 0):
                words[3].store(_read_cpuid(f, 7, 1)[0])
        with f.if_then(~(basic & _OSXSAVE).equal(0)):
            words[4].store(f.emit_value('call i32 asm "xgetbv", "={ax},{cx},~{dx}"(i32 0)', UINT32).cast(INT64))
    elif module.target.system == "darwin":  # every Apple processor has these
        words[0].store(f.constant(Target("aarch64", "dotprod").get_required_cpu_words()[0]))
    else:  # LLVM's own detection reports neither dotprod nor i8mm
        words[0].store(call_external(f, "getauxval", _AT_HWCAP))
        words[1].store(call_external(f, "getauxval", _AT_HWCAP2))
    emit_return(f)


def _read_cpuid(f: FunctionBuilder, leaf: int, subleaf: int) -> list[Vector]:
    """Return EAX, EBX, ECX and EDX."""
    result_type, constraints = "{i32, i32, i32, i32}", "={ax},={bx},={cx},={dx},{ax},{cx}"
    result = f.emit_instruction(
        f'call {result_type} asm sideeffect "cpuid", "{constraints}"(i32 {leaf}, i32 {subleaf})'
    )
    return [f.emit_value(f"extractvalue {result_type} {result}, {index}", UINT32).cast(INT64) for index in range(4)]


def read_float_control(f: FunctionBuilder, target: Target) -> Vector:
    if target.architecture == "aarch64":
        return f.call("llvm.aarch64.get.fpcr", INT64, 1)
    slot = f.allocate_stack(4)
    f.call_void("llvm.x86.sse.stmxcsr", slot)
    return slot.load(INT32)


def write_float_control(f: FunctionBuilder, target: Target, value: Vector | None = None) -> None:
    """The default rounds to nearest, keeps denormals and masks every exception."""
    if target.architecture == "aarch64":
        f.call_void("llvm.aarch64.set.fpcr", f.constant(0) if value is None else value)
    else:
        write_mxcsr(f.constant(DEFAULT_MXCSR, INT32) if value is None else value)


def emit_spin_hint(f: FunctionBuilder, target: Target) -> None:
    if target.architecture == "aarch64":
        f.call_void("llvm.aarch64.hint", "i32 1")
    else:
        f.call_void("llvm.x86.sse2.pause")
