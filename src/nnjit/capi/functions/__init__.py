"""The implementations of the C functions. Each converts its arguments, calls a Python object, and stores the result."""

from nnjit.capi.boundary import install
from nnjit.capi.functions import compilations, executions, memories, models, runtime  # noqa: F401  (self-registering)

__all__ = ["install"]
