"""Build a quantised NNAPI convolution that blurs images of any size, compile it once, and run it twice."""

import numpy as np

from nnjit import nnapi

model = nnapi.Model()


def add_constant(type, value, dims=(), scale=0.0):
    index = model.add_operand(type, dims, scale)
    model.set_operand_value(index, value)
    return index


image = model.add_operand("TENSOR_QUANT8_ASYMM", [1, 0, 0, 1], scale=1.0)  # 0 is an unknown size
blurred = model.add_operand("TENSOR_QUANT8_ASYMM", [1, 0, 0, 1], scale=1.0)
weights = add_constant("TENSOR_QUANT8_ASYMM", np.ones((3, 3), np.uint8), [1, 3, 3, 1], scale=1 / 9)
bias = add_constant("TENSOR_INT32", [0], [1], scale=1 / 9)
padding = add_constant("INT32", nnapi.PaddingCode.SAME)
stride = add_constant("INT32", 1)
activation = add_constant("INT32", nnapi.FuseCode.NONE)

model.add_operation("CONV_2D", [image, weights, bias, padding, stride, stride, activation], [blurred])
model.identify_inputs_and_outputs([image], [blurred])
model.finish()
compiled = model.compile()

for height, width in [(4, 4), (30, 50)]:
    (result,) = compiled.run(np.full((1, height, width, 1), 90, np.uint8))
    corner, edge, center = result[0, 0, 0, 0], result[0, 0, 1, 0], result[0, 1, 1, 0]
    print(result.shape, corner, edge, center)
