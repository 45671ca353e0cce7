"""The options of a compilation, besides its target."""

from dataclasses import dataclass


@dataclass(frozen=True)
class CompileOptions:
    thread_count: int = 1
    is_relaxed: bool = False  # float32 arithmetic may be as coarse as float16
    isolates_buffers: bool = False  # each buffer is a separate allocation, for guard mode
    is_profiled: bool = False  # the plan times each step


DEFAULT_OPTIONS = CompileOptions()
