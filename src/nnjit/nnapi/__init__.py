"""Build, validate, compile and run NNAPI models."""

from nnjit.nnapi.builder import Model
from nnjit.nnapi.devices import DEVICES, Device
from nnjit.nnapi.enums import FuseCode, OperandType, OperationType, PaddingCode, ResultCode
from nnjit.nnapi.futures import start
from nnjit.support.deadlines import time_limits

__all__ = [
    "DEVICES",
    "Device",
    "FuseCode",
    "Model",
    "OperandType",
    "OperationType",
    "PaddingCode",
    "ResultCode",
    "start",
    "time_limits",
]
