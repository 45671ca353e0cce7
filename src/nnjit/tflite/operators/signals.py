"""Signal processing operators, and operators on complex numbers."""

from nnjit import prims
from nnjit.ir import Value
from nnjit.ops import audio, complex_numbers, matmul
from nnjit.support.errors import InvalidModelError
from nnjit.tflite.node import Node
from nnjit.tflite.registry import register_operator

_COMPLEX_TYPES = "complex64 complex128"
_PRECISION_NOTE = "Computed in float32; LiteRT uses float64."


@register_operator("REAL", inputs=1, types=_COMPLEX_TYPES)
def real(node: Node) -> Value:
    return complex_numbers.split_complex(node.get_input(0).value)[0]


@register_operator("IMAG", inputs=1, types=_COMPLEX_TYPES)
def imaginary(node: Node) -> Value:
    return complex_numbers.split_complex(node.get_input(0).value)[1]


@register_operator("COMPLEX_ABS", inputs=1, types=_COMPLEX_TYPES)
def complex_abs(node: Node) -> Value:
    return complex_numbers.absolute(node.get_input(0).value)


@register_operator("RFFT2D", inputs=2, types={0: "float32", 1: "int32"}, note=_PRECISION_NOTE)
def rfft2d(node: Node) -> Value:
    lengths = node.read_integers(1)
    if len(lengths) != 2:
        raise InvalidModelError(f"fft_length must have 2 elements, not {lengths[:8]}")
    return complex_numbers.rfft2d(node.get_input(0).value, *lengths)


@register_operator("AudioSpectrogram", inputs=1, types="float32", note=_PRECISION_NOTE)
def audio_spectrogram(node: Node) -> Value:
    power = audio.power_spectrogram(
        node.get_input(0).value, _get_integer_option(node, "window_size"), _get_integer_option(node, "stride")
    )
    return power if node.get_custom_number("magnitude_squared", False) else prims.sqrt(power)


@register_operator(
    "Mfcc",
    inputs=2,
    types={0: "float32", 1: "int32"},
    note=f"{_PRECISION_NOTE} Channels above the Nyquist frequency are empty; LiteRT then returns only zeros.",
)
def mfcc(node: Node) -> Value:
    keys = "filterbank_channel_count", "lower_frequency_limit", "upper_frequency_limit"
    filter_bank = audio.MelFilterBank(*(_get_integer_option(node, key) for key in keys))
    return audio.mfcc(
        node.get_input(0).value, node.read_integer(1), filter_bank, _get_integer_option(node, "dct_coefficient_count")
    )


@register_operator(
    "aeq.hadamard_rotation", inputs=1, types="float32", note="As in LiteRT, `random_binary_vector` is ignored."
)
def hadamard_rotation(node: Node) -> Value:
    return matmul.hadamard_transform(node.get_input(0).value, _get_integer_option(node, "hadamard_size"))


def _get_integer_option(node: Node, key: str) -> int:
    """Read an option as LiteRT does: truncated to an integer, and 0 if it is missing."""
    return int(node.get_custom_number(key, 0))
