"""The intermediate representation: tensor types, scalar expressions, values and graphs."""

from nnjit.ir.arithmetic import Arithmetic
from nnjit.ir.expr import Expr, Macro, Table, argument, literal
from nnjit.ir.graph import Graph
from nnjit.ir.primitive import Constant, Elementwise, Input, Primitive, Sizes, broadcast_shapes
from nnjit.ir.symbolic import Dim
from nnjit.ir.types import (
    BOOL,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INT8,
    INT16,
    INT32,
    INT64,
    UINT8,
    UINT16,
    UINT32,
    UINT64,
    Array,
    DType,
    Number,
    Shape,
    TensorType,
    get_contiguous_strides,
    get_value_range,
)
from nnjit.ir.value import Value, apply, constant, placeholder

__all__ = [
    "BOOL",
    "FLOAT16",
    "FLOAT32",
    "FLOAT64",
    "INT8",
    "INT16",
    "INT32",
    "INT64",
    "UINT8",
    "UINT16",
    "UINT32",
    "UINT64",
    "Arithmetic",
    "Array",
    "Constant",
    "DType",
    "Dim",
    "Elementwise",
    "Expr",
    "Graph",
    "Input",
    "Macro",
    "Number",
    "Primitive",
    "Shape",
    "Sizes",
    "Table",
    "TensorType",
    "Value",
    "apply",
    "argument",
    "broadcast_shapes",
    "constant",
    "get_contiguous_strides",
    "get_value_range",
    "literal",
    "placeholder",
]
