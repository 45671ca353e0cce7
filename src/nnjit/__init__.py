"""A compiling runtime for .tflite models and NNAPI graphs: exact on quantised models, and fast."""

from nnjit.api.compiled import CompiledModel
from nnjit.api.loading import load
from nnjit.api.model import Model
from nnjit.ir.program import Quantization, TensorInfo
from nnjit.support.errors import DeadlineError, Error, InputError, InvalidModelError, LimitError, UnsupportedError

__all__ = [
    "CompiledModel",
    "DeadlineError",
    "Error",
    "InputError",
    "InvalidModelError",
    "LimitError",
    "Model",
    "Quantization",
    "TensorInfo",
    "UnsupportedError",
    "load",
]
