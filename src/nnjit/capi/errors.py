"""One exception class for each result code with which the C API rejects a call."""

from enum import IntEnum

from nnjit.nnapi import ResultCode
from nnjit.support.errors import Error


class BadDataError(Error):
    code = ResultCode.BAD_DATA


class BadStateError(Error):
    code = ResultCode.BAD_STATE


class OpFailedError(Error):
    code = ResultCode.OP_FAILED


class UnexpectedNullError(Error):
    code = ResultCode.UNEXPECTED_NULL

    def __init__(self, parameter: str) -> None:
        super().__init__(f"{parameter} is a null pointer")


def convert_enum[Member: IntEnum](enum: type[Member], code: int) -> Member:
    try:
        return enum(code)
    except ValueError:
        raise BadDataError(f"{code} is not a valid {enum.__name__}") from None
