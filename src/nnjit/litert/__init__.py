"""LiteRT compatibility: drop-in Interpreter and CompiledModel, `install` to redirect imports to them, and a delegate.

Each name is imported on first use, because a CompiledModel that starts from the cache needs no .tflite importer.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nnjit.litert.compiled_model import CompiledModel
    from nnjit.litert.delegation import Delegate, delegate
    from nnjit.litert.environment import Environment, EnvironmentOptions, LogSeverity
    from nnjit.litert.installation import install
    from nnjit.litert.interpreter import (
        Interpreter,
        InterpreterWithCustomOps,
        OpResolverType,
        load_delegate,
    )
    from nnjit.litert.options import CpuKernelMode, CpuOptions, GpuOptions, HardwareAccelerator, Options
    from nnjit.litert.signature_runner import SignatureRunner
    from nnjit.litert.tensor_buffer import TensorBuffer

__all__ = [
    "CompiledModel",
    "CpuKernelMode",
    "CpuOptions",
    "Delegate",
    "Environment",
    "EnvironmentOptions",
    "GpuOptions",
    "HardwareAccelerator",
    "Interpreter",
    "InterpreterWithCustomOps",
    "LogSeverity",
    "OpResolverType",
    "Options",
    "SignatureRunner",
    "TensorBuffer",
    "delegate",
    "install",
    "load_delegate",
]

_NAMES_BY_MODULE = {
    "compiled_model": ["CompiledModel"],
    "delegation": ["Delegate", "delegate"],
    "environment": ["Environment", "EnvironmentOptions", "LogSeverity"],
    "installation": ["install"],
    "interpreter": ["Interpreter", "InterpreterWithCustomOps", "OpResolverType", "load_delegate"],
    "options": ["CpuKernelMode", "CpuOptions", "GpuOptions", "HardwareAccelerator", "Options"],
    "signature_runner": ["SignatureRunner"],
    "tensor_buffer": ["TensorBuffer"],
}


def __getattr__(name: str) -> Any:
    for module_name, names in _NAMES_BY_MODULE.items():
        if name in names:
            return globals().setdefault(name, getattr(importlib.import_module(f"{__name__}.{module_name}"), name))
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
