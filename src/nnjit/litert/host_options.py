"""Reads a built-in operator's options from the C struct into which LiteRT has parsed them."""

from ctypes import POINTER, c_bool, c_char_p, c_float, c_int
from functools import cache
from types import SimpleNamespace
from typing import Any

from nnjit.litert import host
from nnjit.support.flatbuffer import Field, Table, get_enum_name
from nnjit.tflite import schema

_INLINE_ARRAY_FIELDS = {"values": c_int * 8, "count": c_int}

# The structs whose field order differs from the schema's.
_FIELD_ORDERS = {
    "Conv3DOptions": "padding stride_w stride_h stride_d dilation_w_factor dilation_h_factor dilation_d_factor"
    " fused_activation_function",
    "FullyConnectedOptions": "fused_activation_function weights_format keep_num_dims asymmetric_quantize_inputs"
    " quantized_bias_type",
}
_ARRAY_FIELDS = {
    "new_shape": host.define_struct("TfLiteReshapeParams", **_INLINE_ARRAY_FIELDS),
    "squeeze_dims": host.define_struct("TfLiteSqueezeParams", **_INLINE_ARRAY_FIELDS),
    "boundaries": host.define_struct("TfLiteBucketizeParams", count=c_int, values=POINTER(c_float)),
}
_STRING_FIELDS = {"container", "shared_name"}
_ONE_BASED_ENUMS = {"padding", "mode"}


def read_options(operator: str, address: int | None) -> SimpleNamespace:
    """Return the options of `operator` from the struct at `address`. STABLEHLO_* options are not supported."""
    if operator not in schema.OPTIONS:
        return SimpleNamespace()
    layout = schema.OPTIONS[operator][1]
    options = dict(layout.defaults)
    if address:
        stored = _define_options_struct(layout).from_address(address)
        options.update(
            {key: _convert_field(key, layout.fields[key], getattr(stored, key)) for key, _ in stored._fields_}
        )
    return SimpleNamespace(**options)


@cache
def _define_options_struct(layout: Table) -> Any:
    keys = _FIELD_ORDERS[layout.name].split() if layout.name in _FIELD_ORDERS else layout.fields
    scalar_types = {"?": c_bool, "f": c_float}
    special_types = _ARRAY_FIELDS | dict.fromkeys(_STRING_FIELDS, c_char_p)
    types = {key: special_types.get(key) or scalar_types.get(layout.fields[key].code, c_int) for key in keys}
    return host.define_struct(layout.name, **types)


def _convert_field(key: str, field: Field, stored: Any) -> Any:
    if key in _ARRAY_FIELDS:
        return tuple(stored.values[: stored.count])
    if key in _STRING_FIELDS:
        return (stored or b"").decode(errors="surrogateescape")
    if field.names == schema.TYPE.names:
        return host.get_type_name(stored) if stored else field.default
    if field.names:
        return get_enum_name(field, stored - (key in _ONE_BASED_ENUMS), key)
    return stored
