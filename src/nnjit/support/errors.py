"""The errors that nnjit raises. Each carries NNAPI's result code for its cause."""

from typing import Self


class Error(Exception):
    """The base of every error that nnjit raises."""

    code: int = 5  # OP_FAILED

    def __init__(self, message: str, code: int | None = None) -> None:
        super().__init__(message)
        if code is not None:
            self.code = code

    def add_context(self, location: str) -> Self:
        """Prefix the message with `location`, and return this error."""
        self.args = (f"{location}: {self.args[0]}",)
        return self


class InvalidModelError(Error):
    """The model violates its format's specification."""

    code = 4  # BAD_DATA


class UnsupportedError(Error):
    """The model is valid, but uses something that nnjit does not implement."""


class InputError(Error):
    """An argument or an input array does not fit the model."""

    code = 4  # BAD_DATA


class InvalidSizeError(InputError, InvalidModelError):
    """A size or a parameter that is known only at run time is invalid. The model or the input may be the cause."""


class LimitError(Error):
    """The model or its input exceeds one of the limits that the manual lists."""

    code = 13  # RESOURCE_EXHAUSTED_PERSISTENT


class DeadlineError(Error):
    """A loop or a run exceeded its timeout."""

    code = 10  # MISSED_DEADLINE_TRANSIENT
