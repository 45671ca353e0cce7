"""Sparse weights."""

from nnjit.ops.quantization import Tensor
from nnjit.tflite.node import Node
from nnjit.tflite.registry import register_operator


@register_operator(
    "DENSIFY",
    inputs=1,
    types="float16 float32 int8",
    note="Sparse weights are converted to dense when the model is loaded.",
)
def densify(node: Node) -> Tensor:
    return node.get_input(0)
