"""nnjit's replacement for `ai_edge_litert.cpu_options`."""

from nnjit.litert import CpuKernelMode, CpuOptions

__all__ = ["CpuKernelMode", "CpuOptions"]
