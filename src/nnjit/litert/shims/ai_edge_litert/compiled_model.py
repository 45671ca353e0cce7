"""nnjit's replacement for `ai_edge_litert.compiled_model`."""

from functools import partial

from nnjit.litert import (
    CompiledModel,
    CpuKernelMode,
    CpuOptions,
    Environment,
    EnvironmentOptions,
    GpuOptions,
    HardwareAccelerator,
    Options,
    TensorBuffer,
)
from nnjit.litert.compiled_model import AcceleratorDelegationMetrics, DelegationMetrics
from nnjit.litert.shadowing import get_vendor_option

__all__ = [
    "AcceleratorDelegationMetrics",
    "CompiledModel",
    "CpuKernelMode",
    "CpuOptions",
    "DelegationMetrics",
    "Environment",
    "EnvironmentOptions",
    "GpuOptions",
    "HardwareAccelerator",
    "Options",
    "TensorBuffer",
]

__getattr__ = partial(get_vendor_option, __name__)
