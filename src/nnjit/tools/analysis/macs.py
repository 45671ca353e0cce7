"""Counts a .tflite operator's multiply-accumulates from its shapes alone, so that the model need not compile."""

from collections.abc import Callable, Sequence
from math import prod

from nnjit.ir import Shape
from nnjit.tflite.records import OperatorRecord

_Counter = Callable[[Sequence[Shape], Shape], int]


def _count_dense_macs(inputs: Sequence[Shape], output: Shape) -> int:
    return prod(output) * prod(inputs[1][1:])


def _count_recurrent_macs(inputs: Sequence[Shape], output: Shape) -> int:
    """Every matrix among the inputs, other than the states, is applied once to each vector of the sequence."""
    return prod(inputs[0][:-1]) * sum(prod(shape) for shape in inputs[1:] if len(shape) == 2)


_COUNTERS: dict[str, _Counter] = {
    "CONV_2D": _count_dense_macs,
    "FULLY_CONNECTED": _count_dense_macs,
    "DEPTHWISE_CONV_2D": lambda inputs, output: prod(output) * prod(inputs[1][1:3]),
    "CONV_3D": lambda inputs, output: prod(output) * prod(inputs[1][:-1]),
    "TRANSPOSE_CONV": lambda inputs, output: prod(inputs[2][:-1]) * prod(inputs[1]),
    "CONV_3D_TRANSPOSE": lambda inputs, output: prod(inputs[2][:-1]) * prod(inputs[1]),
    "Convolution2DTransposeBias": lambda inputs, output: prod(inputs[0][:-1]) * prod(inputs[1]),
}
_RECURRENT_SUFFIXES = ("LSTM", "RNN", "SVDF")


def count_macs(operator: OperatorRecord, inputs: Sequence[Shape], outputs: Sequence[Shape]) -> int:
    """Return the operator's MAC count. In `inputs`, an omitted input or a variable has the shape ()."""
    try:
        if operator.name == "BATCH_MATMUL" and not operator.is_custom:
            return prod(outputs[0]) * inputs[0][-2 if operator.options.adj_x else -1]
        counter = _count_recurrent_macs if operator.name.endswith(_RECURRENT_SUFFIXES) else _COUNTERS.get(operator.name)
        return counter(inputs, outputs[0]) if counter else 0
    except IndexError:  # the operator is invalid, which the compiler reports
        return 0
