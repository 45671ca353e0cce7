"""nnjit's replacement for `ai_edge_litert.hardware_accelerator`."""

from nnjit.litert import HardwareAccelerator

__all__ = ["HardwareAccelerator"]
