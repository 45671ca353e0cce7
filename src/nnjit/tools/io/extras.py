"""Imports optional dependencies."""

import importlib
from types import ModuleType

from nnjit import UnsupportedError


class MissingPackageError(UnsupportedError):
    """An optional dependency is not installed."""


def import_extra(module_name: str, extra: str, purpose: str) -> ModuleType:
    """Import `module_name`, or raise an error with the command that installs `extra`."""
    try:
        return importlib.import_module(module_name)
    except ImportError as error:
        raise MissingPackageError(
            f"{purpose} needs {error.name or module_name}: run pip install '.[{extra}]' in the nnjit source directory"
        ) from error
