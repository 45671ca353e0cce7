"""Errors in a tool's configuration. A batch stops on them, instead of recording an error for every file."""

from nnjit import InputError


class PreprocessingError(InputError):
    """A preprocessing parameter, such as the normalisation or the sample rate, is unknown or invalid."""


class OutputMismatchError(InputError):
    """The labels or the task do not match the model's outputs."""
