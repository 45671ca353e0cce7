"""The state of the interpreter while a model is parsed or compiled."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from nnjit.support.float_environment import use_default_float_environment
from nnjit.support.locks import COMPILE_LOCK

_COMPILE_SWITCH_INTERVAL = 0.0002  # seconds


@contextmanager
def enter_compiler() -> Iterator[None]:
    """Take COMPILE_LOCK, and set up the interpreter for a long computation on many short-lived objects."""
    with COMPILE_LOCK, use_default_float_environment():
        was_collecting, switch_interval = gc.isenabled(), sys.getswitchinterval()
        gc.disable()
        # A thread whose run has ended waits this long for the GIL.
        sys.setswitchinterval(min(switch_interval, _COMPILE_SWITCH_INTERVAL))
        try:
            yield
        finally:
            sys.setswitchinterval(switch_interval)
            if was_collecting:
                gc.enable()
