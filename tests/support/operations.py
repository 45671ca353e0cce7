"""NNAPI models of one operation, built from the .tflite writer's tensors and from Python scalars."""

from typing import NamedTuple

import numpy as np

from nnjit import nnapi
from support.writer import Constant, Input, Tensor, Variable

TENSOR_TYPES = {
    "float16": "TENSOR_FLOAT16",
    "float32": "TENSOR_FLOAT32",
    "int8": "TENSOR_QUANT8_ASYMM_SIGNED",
    "uint8": "TENSOR_QUANT8_ASYMM",
    "int16": "TENSOR_QUANT16_SYMM",
    "uint16": "TENSOR_QUANT16_ASYMM",
    "int32": "TENSOR_INT32",
    "bool": "TENSOR_BOOL8",
}
SCALAR_TYPES = {bool: ("BOOL", np.bool_), int: ("INT32", np.int32), float: ("FLOAT32", np.float32)}


class TypedOperand(NamedTuple):
    """A constant with an explicit operand type, or an omitted operand of that type if `constant` is None."""

    type: str
    constant: Constant | None


def run_operation(name, inputs, outputs, backend):
    """Run the operation on the values of its Inputs. A bare array is also an Input."""
    inputs = [Input(item) if isinstance(item, np.ndarray) else item for item in inputs]
    return compile_operation(name, inputs, outputs, backend).run(*get_initial_values(inputs))


def compile_operation(name, inputs, outputs, backend):
    """Compile a model whose inputs are the Inputs and Variables. None is an omitted float32 tensor."""
    model = nnapi.Model()
    input_indices, output_indices = ([add_operand(model, item) for item in items] for items in (inputs, outputs))
    model_inputs = [
        index for index, item in zip(input_indices, inputs, strict=True) if isinstance(item, Input | Variable)
    ]
    model.add_operation(name, input_indices, output_indices)
    model.identify_inputs_and_outputs(model_inputs, output_indices)
    model.finish()
    return model.compile(threads=1, backend=backend)


def get_initial_values(inputs):
    """Return the values of the Inputs, and real zeros for the Variables."""
    model_inputs = [item for item in inputs if isinstance(item, Input | Variable)]
    return [
        item.value if isinstance(item, Input) else np.full(item.shape, item.zero_point, item.type)
        for item in model_inputs
    ]


def add_operand(model, item):
    if isinstance(item, TypedOperand):
        return _add_tensor(model, *item)
    if item is None or isinstance(item, Tensor):
        return _add_tensor(model, TENSOR_TYPES[item.type if item else "float32"], item)
    name, dtype = SCALAR_TYPES[type(item)]
    index = model.add_operand(name, [])
    model.set_operand_value(index, np.array(item, dtype))
    return index


def _add_tensor(model, operand_type, tensor):
    if tensor is None:
        index = model.add_operand(operand_type, [], scale=1.0 if "QUANT" in operand_type else 0.0)
        model.set_operand_value(index, None)
        return index
    if isinstance(tensor.scale, list):
        index = model.add_operand("TENSOR_QUANT8_SYMM_PER_CHANNEL", tensor.shape)
        model.set_operand_channel_scales(index, tensor.axis, tensor.scale)
    else:
        index = model.add_operand(operand_type, tensor.shape, scale=tensor.scale or 0.0, zero_point=tensor.zero_point)
    if isinstance(tensor, Constant):
        model.set_operand_value(index, tensor.value)
    return index
