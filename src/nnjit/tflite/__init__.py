"""The .tflite importer: parses a file into records, and lowers their operators through the registry."""

from nnjit.ir.program import Program
from nnjit.support.snapshot import FileContents
from nnjit.tflite import operators as operators  # The import fills the registry.
from nnjit.tflite.builder import build_program
from nnjit.tflite.custom import CustomOperator, custom_operator
from nnjit.tflite.reader import read_model

__all__ = ["CustomOperator", "build_program", "custom_operator", "read_model", "read_program"]


def read_program(data: FileContents) -> Program:
    return build_program(read_model(data))
