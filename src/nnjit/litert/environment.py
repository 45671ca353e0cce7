"""A drop-in replacement for LiteRT's Environment. Only `compiler_cache_dir` has an effect."""

import enum
from dataclasses import dataclass
from typing import Self

from nnjit.litert.errors import make_value_error


class LogSeverity(enum.IntEnum):
    DEBUG = -1
    VERBOSE = 0
    INFO = 1
    WARNING = 2
    ERROR = 3
    SILENT = 4


@dataclass(frozen=True)
class EnvironmentOptions:
    runtime_path: str | None = None
    compiler_plugin_path: str = ""
    dispatch_library_path: str = ""
    compiler_cache_dir: str = ""  # where compiled code is kept; if empty, in the user's cache directory
    min_logger_severity: LogSeverity | None = None


class Environment:
    def __init__(self, capsule: object, options: EnvironmentOptions) -> None:
        """Use `create`."""
        self._capsule, self._options = capsule, options

    @classmethod
    def create(
        cls,
        options: EnvironmentOptions | str | None = None,
        *,
        runtime_path: str | None = None,
        compiler_plugin_path: str = "",
        dispatch_library_path: str = "",
        compiler_cache_dir: str = "",
        min_logger_severity: LogSeverity | None = None,
    ) -> Self:
        """Take either `options` or its fields. A string as `options` is `runtime_path`."""
        if isinstance(options, str):
            if runtime_path is not None:
                raise make_value_error(f"runtime_path was given twice: {options!r} and {runtime_path!r}")
            options, runtime_path = None, options
        fields = EnvironmentOptions(
            runtime_path, compiler_plugin_path, dispatch_library_path, compiler_cache_dir, min_logger_severity
        )
        if options is not None and fields != EnvironmentOptions():
            raise make_value_error("pass either options or its fields as keywords, not both")
        return cls(object(), options or fields)

    @property
    def options(self) -> EnvironmentOptions:
        return self._options

    @property
    def capsule(self) -> object:
        """An opaque object. LiteRT returns a pointer for C++ code instead."""
        if self._capsule is None:
            raise make_value_error("the Environment is closed")
        return self._capsule

    def close(self) -> None:
        self._capsule = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()
