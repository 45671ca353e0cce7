"""Resource limits. Each is far above real models, and an environment variable raises it."""

import os
from dataclasses import dataclass

from nnjit.support.errors import InputError, LimitError


@dataclass(frozen=True)
class Limit:
    variable: str
    default: int
    unit: str

    @property
    def value(self) -> int:
        text = os.environ.get(self.variable)
        if text is None:
            return self.default
        if not text.isdecimal():
            raise InputError(f"{self.variable} must be a non-negative integer number of {self.unit}, not {text!r}")
        return int(text)

    def check(self, amount: int, subject: str) -> None:
        """Raise LimitError if `amount` exceeds the limit. A symbolic amount becomes a run-time guard."""
        if amount > self.value:
            raise LimitError(
                f"{subject} needs {amount:,} {self.unit}, over the limit of {self.value:,}; "
                f"set {self.variable} to raise it"
            )


RANK = Limit("NNJIT_MAX_RANK", 16, "dimensions")
TENSOR_BYTES = Limit("NNJIT_MAX_TENSOR_BYTES", 2**30, "bytes")
ARENA_BYTES = Limit("NNJIT_MAX_ARENA_BYTES", 2**31, "bytes")
WORK = Limit("NNJIT_MAX_WORK", 2**38, "operations")
FOLDING = Limit("NNJIT_MAX_FOLDING", 2**32, "operations")
MATRICES = Limit("NNJIT_MAX_MATRICES", 2**18, "matrices")
OPERATORS = Limit("NNJIT_MAX_OPERATORS", 100_000, "operators")
NESTING = Limit("NNJIT_MAX_NESTING", 32, "levels")
LOOP_SECONDS = Limit("NNJIT_MAX_LOOP_SECONDS", 15, "seconds")
BIN_SAMPLES = Limit("NNJIT_MAX_BIN_SAMPLES", 2**12, "samples")
DECOMPRESSED_BYTES = Limit("NNJIT_MAX_DECOMPRESSED_BYTES", 2**30, "bytes")
CACHE_BYTES = Limit("NNJIT_MAX_CACHE_BYTES", 2**32, "bytes")

COMPILE_TIME_LIMITS = (RANK, TENSOR_BYTES, ARENA_BYTES, WORK, BIN_SAMPLES)
"""Compiled code depends on these, so they are part of its cache key."""
