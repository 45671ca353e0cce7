"""Drop-in replacements for the options of LiteRT's CompiledModel. Those for other hardware have no effect."""

import enum
from dataclasses import KW_ONLY, dataclass, field
from types import SimpleNamespace
from typing import Any, Self

from nnjit.litert.arguments import convert_index
from nnjit.litert.errors import add_exception_base
from nnjit.support.errors import UnsupportedError

_XNNPACK_FORCE_FP16 = 0x4


class HardwareAccelerator(enum.IntFlag):
    CPU = 1
    GPU = 2
    NPU = 4


class CpuKernelMode(enum.IntEnum):
    """Accepted for compatibility. With every value, results are those of LiteRT's reference kernels."""

    DELEGATE = 0
    XNNPACK = 0
    REFERENCE = 1
    BUILTIN = 2


@dataclass
class CpuOptions:
    """LiteRT's fields, then nnjit's. XNNPACK's FORCE_FP16 flag (4) also selects `precision="relaxed"`."""

    num_threads: int = 0  # any value below 1 means one thread
    kernel_mode: CpuKernelMode | None = None
    enable_ynnpack: bool = False
    xnnpack_flags: int | None = None
    xnnpack_weight_cache_path: str = ""
    _: KW_ONLY
    precision: str = "full"
    backend: str = "native"


@dataclass
class GpuOptions:
    enforce_f32: bool = False
    constant_tensor_sharing: bool = False
    infinite_float_capping: bool = False
    benchmark_mode: bool = False
    allow_src_quantized_fc_conv_ops: bool = False
    hint_waiting_for_completion: bool = False


@dataclass
class Options:
    """A group of options that is given as None gets its defaults."""

    hardware_accelerators: HardwareAccelerator = HardwareAccelerator.CPU
    cpu_options: CpuOptions = field(default_factory=CpuOptions)
    gpu_options: GpuOptions = field(default_factory=GpuOptions)
    qualcomm_options: Any = None
    intel_openvino_options: Any = None
    apple_coreai_options: Any = None

    def __post_init__(self) -> None:
        self.cpu_options, self.gpu_options = self.cpu_options or CpuOptions(), self.gpu_options or GpuOptions()
        for name in ("qualcomm_options", "intel_openvino_options", "apple_coreai_options"):
            setattr(self, name, getattr(self, name) or SimpleNamespace())

    @classmethod
    def create(cls) -> Self:
        return cls()


def convert_options(options: Options) -> dict[str, Any]:
    """Return arguments of `nnjit.CompiledModel`. `options` may also be an instance of LiteRT's class."""
    accelerators, cpu_options = HardwareAccelerator(options.hardware_accelerators), options.cpu_options
    if HardwareAccelerator.CPU not in accelerators:
        error = UnsupportedError(f"nnjit runs on the CPU only, but hardware_accelerators is {accelerators!r}")
        raise add_exception_base(error, RuntimeError)
    forces_float16 = max(cpu_options.xnnpack_flags or 0, 0) & _XNNPACK_FORCE_FP16
    return {
        "threads": max(convert_index(cpu_options.num_threads, "num_threads"), 1),
        "precision": "relaxed" if forces_float16 else getattr(cpu_options, "precision", "full"),
        "backend": getattr(cpu_options, "backend", "native"),
    }
