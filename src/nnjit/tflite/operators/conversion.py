"""Type conversion operators."""

from nnjit import prims
from nnjit.ir import FLOAT32, Value, get_value_range
from nnjit.ops import blockwise, complex_numbers, conversion
from nnjit.prims.views import is_empty
from nnjit.support.errors import InvalidModelError
from nnjit.tflite.node import Node
from nnjit.tflite.registry import NUMBERS, register_operator

_SUB_BYTE_RANGES = {"int2": (-2, 1), "int4": (-8, 7), "uint4": (0, 15)}
_CAST_TYPES = f"{NUMBERS} bool complex64 int2 int4 uint4"
_NARROW_FLOAT_TYPES = "bfloat16 float8_e4m3fn float8_e5m2"


@register_operator(
    "QUANTIZE",
    max_version=6,
    inputs=1,
    types={0: "float16 float32 int8 int16 int32 uint8", "output": "int4 int8 int16 int32 uint4 uint8"},
    note="Infinities and values beyond 2**31 quantisation steps saturate, and NaN becomes the zero point; in LiteRT "
    "these are undefined.",
)
def quantize(node: Node) -> Value:
    x, source, target = node.get_input(0), node.get_input_type(0), node.get_output_type()
    invalid_targets = {"int32"} if x.dtype.kind == "f" else _SUB_BYTE_RANGES.keys()
    if target in invalid_targets:
        raise InvalidModelError(f"cannot quantise {source} to {target}")
    if x.dtype.kind == "f":
        return conversion.quantize(conversion.cast_to_compute_type(x.value), node.output, _SUB_BYTE_RANGES.get(target))
    return conversion.requantize(x, node.output)


@register_operator(
    "DEQUANTIZE", max_version=10, inputs=1, types=f"float16 int2 int4 int8 int16 uint4 uint8 {_NARROW_FLOAT_TYPES}"
)
def dequantize(node: Node) -> Value:
    x, blocks = node.get_input(0), node.get_blocks(0)
    return conversion.dequantize(x) if blocks is None else blockwise.dequantize(x.value, blocks)


@register_operator(
    "NumericVerify", inputs=2, types={0: "float16 int8 int16 uint8", 1: "float32"}, note="Statistics are not logged."
)
def numeric_verify(node: Node) -> Value:
    """Return the error of a quantised tensor. The quantisation debugger inserts this after each layer."""
    x, expected = node.inputs
    error = conversion.dequantize(x) - prims.reshape(expected.value, x.shape)
    tolerance = node.get_custom_number("tolerance", 0)
    if node.get_custom_number("log_if_failed", False) and tolerance >= 0.1 and not is_empty(error):
        max_error = tolerance * (x.scale if x.quantization else 0)
        node.require(
            ~(abs(error) > max_error), f"absolute error {{}} exceeds the tolerance of {max_error:g}", abs(error)
        )
    return error


@register_operator("FAKE_QUANT", max_version=2, inputs=1, types="float32")
def fake_quantize(node: Node) -> Value:
    if node.options.narrow_range:
        raise InvalidModelError("narrow_range must be false: it applies only to weights, where the converter folds it")
    return conversion.fake_quantize(node.get_input(0).value, node.options.min, node.options.max, node.options.num_bits)


@register_operator(
    "CAST",
    max_version=10,
    inputs=1,
    types={0: f"{_CAST_TYPES} {_NARROW_FLOAT_TYPES}", "output": _CAST_TYPES},
    note="Results of fewer than 8 bits saturate.",
)
def cast(node: Node) -> Value:
    x, dtype = node.get_input(0).value, node.output.dtype
    bounds = _SUB_BYTE_RANGES.get(node.get_output_type())
    if x.dtype == dtype and not bounds:
        return x
    if x.dtype.kind == "c":
        x, _ = complex_numbers.split_complex(x)
    if bounds:
        x = x.cast(FLOAT32)
        return prims.select(x.equal(x), prims.clamp(x, *bounds), bounds[1]).cast(dtype)
    if dtype.kind == "c":
        return complex_numbers.make_complex(x.cast(FLOAT32), prims.full(x.shape, 0, FLOAT32))
    if x.dtype.kind == "f" and dtype.kind in "iu":
        x = conversion.cast_to_compute_type(x)
        return prims.select(x.equal(x), x.cast(dtype), get_value_range(dtype)[1])
    return (x.cast(FLOAT32) if dtype.kind == "f" and dtype.itemsize == 2 else x).cast(dtype)
