"""nnjit's replacement for `ai_edge_litert.gpu_options`."""

from nnjit.litert import GpuOptions

__all__ = ["GpuOptions"]
