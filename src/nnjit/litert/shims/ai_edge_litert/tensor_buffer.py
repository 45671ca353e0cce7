"""nnjit's replacement for `ai_edge_litert.tensor_buffer`."""

from nnjit.litert import TensorBuffer

__all__ = ["TensorBuffer"]
