"""Quantised elementwise operators take their fast forms, and those are exact on every input."""

import numpy as np
import pytest

from nnjit import prims
from nnjit.ir import FLOAT32, INT8, INT16, INT32, UINT8, Elementwise, constant, get_value_range
from nnjit.ir.program import Quantization
from nnjit.ops import activations, arithmetic, conversion, sigmoids
from nnjit.ops.quantization import Activation, QuantizedType, Tensor, requantize_accumulator
from nnjit.prims.lowered import Fused
from support.native import check_function, create_model

CHANNELS = 16
FLOOR_FMA_ISAS = ("avx2", "avxvnni", "avx512", "emulated-avxvnni", "emulated-avx512")


def create_type(generator, dtype, scale=None):
    low, high = get_value_range(dtype)
    scale = float(np.float32(scale or 2 ** generator.uniform(-6, -3)))
    return QuantizedType(dtype, Quantization((scale,), (int(generator.integers(low, high + 1)),)))


def create_all_pairs(dtype):
    values = np.arange(256).astype(dtype)
    return [x.reshape(1, 64, -1, CHANNELS).copy() for x in np.meshgrid(values, values)]


def list_expressions(function, *arrays):
    """Return the text of each elementwise expression and epilogue in the optimised graph."""
    (graph,) = create_model(function, *arrays).compile().explain(*arrays).graphs
    primitives = [value.primitive for value in graph.values if isinstance(value.primitive, Elementwise | Fused)]
    return [str(x.epilogue if isinstance(x, Fused) else x.expr) for x in primitives]


def convolve(x, output, seed):
    generator = np.random.default_rng(seed)
    weights = constant(generator.integers(-127, 128, (CHANNELS, 1, 1, CHANNELS), INT8))
    sums = prims.convolution(x, weights) + constant(generator.integers(-999, 999, CHANNELS, INT32))
    return Tensor(requantize_accumulator(sums, 2 ** generator.uniform(-10, -8, CHANNELS), output), output.quantization)


def apply_silu(x, output):
    gate_type = QuantizedType(INT8, Quantization((1 / 256,), (-128,)))
    gate = Tensor(sigmoids.logistic(x, gate_type), gate_type.quantization)
    return Tensor(arithmetic.multiply(x, gate, output, Activation.NONE), output.quantization)


@pytest.mark.parametrize("dtype", [INT8, UINT8])
@pytest.mark.parametrize("operator", [arithmetic.add, arithmetic.subtract, arithmetic.multiply])
def test_binary_operators_on_all_pairs(operator, dtype, isa):
    generator = np.random.default_rng(0)
    # Scales that are powers of two give exact ties.
    scales = [(None, None, None)] * 4 + [(1 / 8, 1 / 8, 1 / 4), (1 / 8, 1 / 32, 1 / 8), (1 / 8, 1 / 8, 2**-20)]
    types = [[create_type(generator, dtype, scale) for scale in triple] for triple in scales]

    def function(a, b):
        return [
            operator(Tensor(a, first.quantization), Tensor(b, second.quantization), output, activation)
            for (first, second, output), activation in zip(types, [*Activation] * 2, strict=False)
        ]

    check_function(function, *create_all_pairs(dtype))


@pytest.mark.parametrize("operator", [arithmetic.add, arithmetic.subtract, arithmetic.multiply])
def test_per_channel_constant_needs_no_fixed_point_multiplication(operator, isa):
    generator = np.random.default_rng(1)
    first, second, output = (create_type(generator, INT8) for _ in range(3))
    x = np.arange(256).astype(INT8).repeat(3).reshape(1, 16, 16, 3)
    per_channel = Tensor(constant([-90, 7, 120], INT8), second.quantization)

    def function(x):
        return [operator(Tensor(x, first.quantization), per_channel, output, Activation.NONE)]

    check_function(function, x)
    if operator is not arithmetic.multiply or isa in FLOOR_FMA_ISAS:
        assert "high_product" not in list_expressions(function, x)[0]


def test_broadcast_product_uses_the_bounds_of_its_stored_operand(isa):
    generator = np.random.default_rng(2)
    first, second, output = create_type(generator, INT8), create_type(generator, INT8), create_type(generator, INT8, 1)
    values = np.arange(256).astype(INT8)
    arrays = values.repeat(256).reshape(1, 16, 16, 256), values.reshape(1, 1, 1, 256)

    def function(x, gate):
        tensors = Tensor(x, first.quantization), Tensor(gate, second.quantization)
        return [arithmetic.multiply(*tensors, output, Activation.NONE)]

    check_function(function, *arrays)
    assert ("FloorFma" in list_expressions(function, *arrays)[-1]) == (isa in FLOOR_FMA_ISAS)


def test_residual_blocks_share_one_epilogue_and_need_no_other_steps(isa):
    generator = np.random.default_rng(3)
    types = [[create_type(generator, INT8) for _ in range(3)] for _ in range(4)]

    def function(x):
        block = convolve(x, types[0][0], 9)
        for index, (convolved, activated, output) in enumerate(types):
            branch = apply_silu(convolve(block.value, convolved, index), activated)
            operands = (block, branch) if index % 2 else (branch, block)
            block = Tensor(arithmetic.add(*operands, output, Activation.NONE), output.quantization)
        return [convolve(block.value, types[0][0], 8).value]

    x = create_all_pairs(INT8)[0]
    check_function(function, x)
    expressions = list_expressions(function, x)
    assert len(expressions) <= 7  # six convolutions, and the conversion of the input
    if isa in FLOOR_FMA_ISAS:
        assert len(set(expressions[-5:-1])) == 1
        assert not any("high_product" in expression for expression in expressions)


@pytest.mark.parametrize("output_dtype", [INT8, UINT8, INT16])
@pytest.mark.parametrize("dtype", [INT8, UINT8])
def test_requantization_of_every_byte(dtype, output_dtype, isa):
    generator = np.random.default_rng(4)
    source = create_type(generator, dtype, 1 / 16)
    outputs = [create_type(generator, output_dtype, scale) for scale in (None, None, 1 / 16, 1 / 4, 1 / 3, 2**-12)]

    def function(x):
        return [conversion.requantize(Tensor(x, source.quantization), output) for output in outputs]

    check_function(function, np.arange(259).astype(dtype))


def test_literals_that_differ_become_operands(isa):
    def function(x):
        return [(x * 3 + 7) >> 2, (x * 5 + 7) >> 4, x / 3, x / 5]

    x = np.arange(-50, 50, dtype=INT32)
    check_function(function, x)
    first, second, third, fourth = list_expressions(function, x)
    assert first == second and "7:int32" in first
    assert third != fourth  # a literal divisor avoids a division


@pytest.mark.parametrize("dtype", [INT8, UINT8])
def test_leaky_relu_of_every_byte_rarely_needs_a_table(dtype, isa):
    generator, x = np.random.default_rng(5), np.arange(256).astype(dtype).reshape(1, 4, 4, CHANNELS)
    layers = [
        (create_type(generator, dtype), alpha, create_type(generator, dtype)) for alpha in (0.1, 0.2, -0.3, 2) * 3
    ]

    def function(x):
        return [activations.leaky_relu(Tensor(x, own.quantization), output, alpha) for own, alpha, output in layers]

    check_function(function, x)
    if isa == "avx2":
        assert sum("LinearPieces" in text for text in list_expressions(function, x)) >= len(layers) // 2


@pytest.mark.parametrize("operator", [arithmetic.add, arithmetic.subtract])
def test_broadcast_sum_is_one_linear_form(operator, isa):
    generator = np.random.default_rng(6)
    first, second, output = (create_type(generator, INT8) for _ in range(3))
    values = np.arange(256).astype(INT8)
    arrays = values.repeat(256).reshape(1, 16, 16, 256), values

    def function(a, b):
        return [operator(Tensor(a, first.quantization), Tensor(b, second.quantization), output, Activation.NONE)]

    check_function(function, *arrays)
    (text,) = list_expressions(function, *arrays)
    assert "high_product" not in text


@pytest.mark.parametrize("dtype", [INT8, UINT8])
def test_quantization_on_both_sides_of_every_step(dtype, isa):
    generator = np.random.default_rng(7)
    outputs = [create_type(generator, dtype, scale) for scale in (None, None, None, 1 / 255, 3, 0.1, 1 / 64, 1e-30)]
    special = np.array([0, 1e-42, 1e-20, 3e9, 3e38, np.inf, np.nan], FLOAT32)
    steps = np.outer([output.scale for output in outputs], np.arange(258) + 0.5).astype(FLOAT32)
    x = np.append((steps.view(INT32)[..., None] + np.arange(-2, 3, dtype=INT32)).view(FLOAT32), special)
    x = np.append(x, -x)

    def function(x):
        return [conversion.quantize(x, output) for output in outputs]

    check_function(function, x)
    check_function(function, np.append(special, -special)[4:7])
    if isa != "generic":
        assert ["div(" in text for text in list_expressions(function, x)[:6]] == [False] * 5 + [True]


@pytest.mark.parametrize("row_length", [17, 40])
def test_long_chain_of_tables_is_computed_a_register_of_bytes_at_a_time(row_length, isa):
    generator = np.random.default_rng(8)
    first, second, difference, root, output = (create_type(generator, INT8) for _ in range(5))
    arrays = generator.integers(-128, 128, (2048, 1), INT8), generator.integers(-128, 128, row_length, INT8)

    def function(a, b):
        tensors = Tensor(a, first.quantization), Tensor(b, second.quantization)
        x = Tensor(arithmetic.subtract(*tensors, difference, Activation.NONE), difference.quantization)
        y = Tensor(conversion.quantize(prims.sqrt(abs(conversion.dequantize(x))), root), root.quantization)
        return [conversion.quantize(conversion.dequantize(tensors[1]) / conversion.dequantize(y), output)]

    check_function(function, *arrays)
    if isa == "avx2":
        steps = create_model(function, *arrays).compile(threads=1).explain(*arrays).steps
        assert max(kernel.tiles[0] for kernel in steps[-1].code[0]) == 32


def test_convolutions_with_different_padding_read_one_widened_tensor(isa):
    generator = np.random.default_rng(9)
    output = create_type(generator, INT8)
    filters = [constant(generator.integers(-127, 128, (8, size, size, CHANNELS), INT8)) for size in (3, 5)]

    def function(x):
        y = convolve(x, output, 0).value
        padded = [prims.pad(y, [(0, 0), (width, width), (width, width), (0, 0)]) for width in (1, 2)]
        return list(map(prims.convolution, padded, filters))

    x = generator.integers(-128, 128, (1, 9, 9, CHANNELS), INT8)
    check_function(function, x)
    kernels = [step.kernel for step in create_model(function, x).compile().explain(x).steps]
    assert not {"copy", "elementwise"} & set(kernels[1:])  # the first step may convert the input
