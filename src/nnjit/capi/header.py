"""Generates `NeuralNetworks.h`. Its enumerations come from the Python ones, so the two cannot diverge."""

from enum import IntEnum
from importlib import resources

from nnjit.capi.enums import DeviceTypeCode, DurationCode, FeatureLevelCode, PreferenceCode, PriorityCode, SizeLimit
from nnjit.nnapi import FuseCode, OperandType, OperationType, PaddingCode, ResultCode

# The name of each C type, the prefix of its members after ANEURALNETWORKS_, and the members.
_ENUMS: list[tuple[str, str, type[IntEnum]]] = [
    ("ResultCode", "", ResultCode),
    ("OperandCode", "", OperandType),
    ("OperationCode", "", OperationType),
    ("FuseCode", "FUSED_", FuseCode),
    ("PaddingCode", "PADDING_", PaddingCode),
    ("PreferenceCode", "", PreferenceCode),
    ("PriorityCode", "", PriorityCode),
    ("DeviceTypeCode", "", DeviceTypeCode),
    ("FeatureLevelCode", "", FeatureLevelCode),
    ("DurationCode", "", DurationCode),
    ("ANeuralNetworksSizeLimit", "", SizeLimit),
]

_HEADER_TEMPLATE = """\
/* NNAPI's C interface, as nnjit's libneuralnetworks.so provides it. Written by `nnjit capi`. */

#ifndef NNJIT_NEURAL_NETWORKS_H
#define NNJIT_NEURAL_NETWORKS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {{
#endif

{declarations}
#ifdef __cplusplus
}}
#endif

#endif
"""


def read_c_source(name: str) -> str:
    """Return the text of a C file that ships with this package."""
    return (resources.files("nnjit.capi") / "c" / name).read_text(encoding="utf-8")


def render_declarations() -> str:
    """Return the header without preprocessor directives, which cffi cannot parse."""
    return "\n".join([*(_render_enum(*entry) for entry in _ENUMS), read_c_source("neuralnetworks.h")])


def render_header() -> str:
    return _HEADER_TEMPLATE.format(declarations=render_declarations())


def _render_enum(name: str, prefix: str, enum: type[IntEnum]) -> str:
    members = "".join(
        f"    ANEURALNETWORKS_{prefix}{key} = {value.value},\n" for key, value in enum.__members__.items()
    )
    return f"typedef enum {{\n{members}}} {name};\n"
