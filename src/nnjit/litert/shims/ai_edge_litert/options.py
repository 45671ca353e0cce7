"""nnjit's replacement for `ai_edge_litert.options`."""

from functools import partial

from nnjit.litert import CpuKernelMode, CpuOptions, GpuOptions, HardwareAccelerator, Options
from nnjit.litert.shadowing import get_vendor_option

__all__ = ["CpuKernelMode", "CpuOptions", "GpuOptions", "HardwareAccelerator", "Options"]

__getattr__ = partial(get_vendor_option, __name__)
