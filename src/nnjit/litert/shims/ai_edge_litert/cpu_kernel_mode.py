"""nnjit's replacement for `ai_edge_litert.cpu_kernel_mode`."""

from nnjit.litert import CpuKernelMode

__all__ = ["CpuKernelMode"]
