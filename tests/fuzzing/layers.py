"""Random layers of primitives, on which the native back end must give exactly the reference's results.

Each takes a ProgramBuilder and an NHWC tensor, and returns another of the same dtype. Any size may be symbolic.
"""

import math
import operator

import numpy as np

from nnjit import prims
from nnjit.compiler.tracing import is_data_symbol
from nnjit.ir import FLOAT32, INT8, INT16, INT32, INT64, UINT8, constant, get_value_range
from nnjit.ir.symbolic import are_static, find_symbols, get_hint, is_static, max_dim
from nnjit.ops.quantization import quantize_multipliers, saturate
from nnjit.prims.views import are_same_shape

_MAX_DEPTH = 2000  # of a product


def _draw_zero_point(builder, dtype):
    return 0 if dtype == FLOAT32 or not builder.sampler.draw_flag(0.8) else int(builder.generate_data((), dtype))


def _pad_for_window(x, fill, extents, strides, totals):
    """A total of None is the SAME padding of TensorFlow, which depends on the size."""
    totals = [
        max_dim((size - 1) // stride * stride + extent - size, 0) if total is None else total
        for size, extent, stride, total in zip(x.shape[1:3], extents, strides, totals, strict=True)
    ]
    return prims.pad(x, [(0, 0), *((total // 2, total - total // 2) for total in totals), (0, 0)], fill)


def _draw_window(builder, x, fill, sizes):
    """Return the padded tensor, and the window's size, strides and dilations."""
    sampler = builder.sampler
    size, strides = (tuple(sampler.draw_choice(choices) for _ in "hw") for choices in (sizes, [1, 1, 1, 2, 3]))
    dilations = (sampler.draw_integer(1, 3), sampler.draw_integer(1, 3)) if sampler.draw_flag(0.2) else (1, 1)
    extents = [(taps - 1) * dilation + 1 for taps, dilation in zip(size, dilations, strict=True)]
    totals = [
        sampler.draw_choice([extent - 1, None, extent + 1, max(0, extent - get_hint(length))])
        for length, extent in zip(x.shape[1:3], extents, strict=True)
    ]
    return builder.apply(_pad_for_window, x, fill, extents, strides, totals), size, strides, dilations


def draw_weights(builder, dtype, shape):
    sampler = builder.sampler
    if dtype == UINT8:  # less a zero point, so that few or many exceed int8
        is_random = sampler.generate_reals(0, 1, shape) < sampler.draw_choice([1, 0.01])
        stored = np.where(is_random, sampler.generate_integers(shape, UINT8), 120).astype(UINT8)
        weights = builder.add_operand(stored + sampler.generate_integers(shape, UINT8, 0, 9))
        zero_point = sampler.draw_choice([128, 0, 100, 150, 255])
        return builder.apply(lambda weights: weights.cast(INT16) - zero_point, weights)
    is_wide = dtype == FLOAT32 or (dtype == INT16 and sampler.draw_flag(0.3))
    return builder.add_operand(builder.generate_data(shape, dtype if is_wide else INT8))


def wrap_floats(x):
    return x - prims.round_even(x * 0.0625) * 16


def draw_narrowing(builder, channel_count, sum_type, dtype, magnitude):
    """Return a function that narrows sums of about `magnitude` to `dtype`, followed by its further operands."""
    sampler = builder.sampler
    channel_count = channel_count if is_static(channel_count) and sampler.draw_flag() else 1
    if dtype == FLOAT32:
        limit = (lambda x: prims.clamp(x, -8, 8)) if sampler.draw_flag(0.3) else wrap_floats
        return lambda sums, bias: limit(sums + bias), builder.add_operand(builder.generate_data(channel_count, dtype))
    if sum_type == INT64:
        return (lambda sums: (sums ^ (sums >> 16) ^ (sums >> 32)).cast(dtype),)
    low, high = get_value_range(dtype)
    if sampler.draw_flag(0.25):
        bias = sampler.generate_edge_cases(channel_count, INT32)
        exponents = sampler.generate_reals(-34, 3, channel_count)
    else:
        bias = sampler.generate_integers(channel_count, INT32, -magnitude, magnitude)
        exponents = sampler.generate_reals(-2, 0, channel_count) + math.log2(high / magnitude)
    factors = list(
        map(constant, quantize_multipliers(2.0 ** (np.rint(exponents) if sampler.draw_flag(0.2) else exponents)))
    )
    low, high = sorted(sampler.generate_integers(2, dtype).tolist()) if sampler.draw_flag(0.2) else (low, high)
    step = prims.Requantize(dtype, _draw_zero_point(builder, dtype), low, high, sampler.draw_choice(prims.Rounding))
    return lambda sums, bias: prims.requantize(sums + bias, *factors, step), builder.add_operand(bias)


def _narrow(builder, sums, dtype, magnitude):
    function, *operands = draw_narrowing(builder, sums.shape[-1], sums.dtype, dtype, magnitude)
    return builder.apply(function, sums, *operands)


def estimate_sum(depth):
    """Return the typical magnitude of a sum of `depth` products of bytes."""
    return int(8000 * math.sqrt(max(1, get_hint(depth))))


def has_usable_channels(x):
    return is_static(x.shape[3]) and 0 < x.shape[3] <= 200


def _convolve(builder, x, group_count, channel_count, window_sizes):
    zero_point = _draw_zero_point(builder, x.dtype)
    x, size, strides, dilations = _draw_window(builder, x, zero_point, window_sizes)
    weights = draw_weights(builder, x.dtype, (channel_count, *size, x.shape[3] // group_count))
    sums = builder.apply(prims.convolution, x, weights, strides, dilations, group_count, zero_point)
    return _narrow(builder, sums, x.dtype, estimate_sum(weights.size // channel_count))


def add_convolution(builder, x):
    if not has_usable_channels(x):
        return add_pool(builder, x)
    sampler = builder.sampler
    return _convolve(builder, x, 1, sampler.draw_channel_count(), sampler.draw_choice([[1], [3], [1, 2, 3, 3, 5]]))


def add_grouped_convolution(builder, x):
    if not has_usable_channels(x):
        return add_pool(builder, x)
    group_count = builder.sampler.draw_choice([n for n in range(1, 9) if x.shape[3] % n == 0])
    return _convolve(builder, x, group_count, group_count * builder.sampler.draw_integer(1, 19), [1, 1, 2, 3, 3, 5, 7])


def add_depthwise_convolution(builder, x):
    if not has_usable_channels(x):
        return add_pool(builder, x)
    window_sizes = builder.sampler.draw_choice([[3], [3], [5], [1, 2, 3, 4, 7, 12, 13]])
    return _convolve(builder, x, x.shape[3], x.shape[3], window_sizes)


def add_matrix_product(builder, x):
    sampler, depth = builder.sampler, x.shape[3]
    if get_hint(depth) > _MAX_DEPTH:
        return add_reduction(builder, x)
    if not has_usable_channels(x) or sampler.draw_flag(0.35):  # as in attention
        other = _draw_other_operand(builder, x, may_broadcast=False)
        weights = builder.apply(lambda y: y.cast(INT16) - 128 if y.dtype == UINT8 else y, other)
    else:
        batch = [size if is_static(size) and 0 < size < 20 and sampler.draw_flag() else 1 for size in x.shape[:2]]
        if sampler.draw_flag():
            transposed = draw_weights(builder, x.dtype, (*batch, depth, sampler.draw_channel_count()))
            weights = builder.apply(prims.transpose, transposed, (0, 1, 3, 2))
        else:
            weights = draw_weights(builder, x.dtype, (*batch, sampler.draw_channel_count(), depth))
    sums = builder.apply(prims.matmul, x, weights, _draw_zero_point(builder, x.dtype))
    return _narrow(builder, sums, x.dtype, estimate_sum(depth))


def add_pool(builder, x):
    if any(map(is_data_symbol, find_symbols(x.shape[3]))):  # kernels are specialised on it
        return add_activation(builder, x)
    combine = builder.sampler.draw_choice(["max", "add", "min"])
    padded, *window = _draw_window(builder, x, _draw_zero_point(builder, x.dtype), (1, 2, 2, 3, 3, 6, 13))
    result = builder.apply(prims.window_reduce, padded, combine, *window)
    return _narrow(builder, result, x.dtype, 512) if combine == "add" else result


def _draw_other_operand(builder, x, may_broadcast=True):
    """Return an earlier tensor or a new one, which broadcasts to `x`."""
    sampler = builder.sampler
    if not may_broadcast or not sampler.draw_flag(0.4):
        return sampler.draw_choice(
            [x, *(other for other in builder.earlier_values if are_same_shape(other.shape, x.shape))]
        )
    is_input = not builder.depth and sampler.draw_flag(0.4)
    is_usable = builder.is_input_size if is_input else is_static
    shape = [size if is_usable(size) and sampler.draw_flag(0.7) else 1 for size in x.shape]
    shape = shape[sampler.draw_integer(0, 4) if sampler.draw_flag(0.3) else 0 :]
    return builder.add_input(x.dtype, shape) if is_input else constant(builder.generate_data(shape, x.dtype))


def add_binary_operation(builder, x):
    """As a quantised ADD, SUB or MUL is lowered."""
    sampler, other, dtype = builder.sampler, _draw_other_operand(builder, x), x.dtype
    combine = sampler.draw_choice([operator.sub, operator.add, operator.mul])
    if dtype == FLOAT32:
        return _narrow(builder, builder.apply(combine, x, other), dtype, 0)
    a, b = (builder.apply(lambda y, n: y.cast(INT32) - n, y, _draw_zero_point(builder, dtype)) for y in (x, other))
    if combine is operator.mul:
        return _narrow(builder, builder.apply(combine, a, b), dtype, estimate_sum(1))
    multipliers = sampler.generate_integers(3, INT32, 2**30).tolist()
    a, b = (
        builder.apply(prims.rescale, builder.apply(operator.lshift, y, 20), multiplier, sampler.draw_integer(-3, -1))
        for y, multiplier in zip((a, b), multipliers, strict=False)
    )
    step = prims.Requantize(dtype, _draw_zero_point(builder, dtype), *get_value_range(dtype), prims.Rounding.DOUBLE)
    return builder.apply(
        prims.requantize, builder.apply(combine, a, b), multipliers[2], sampler.draw_integer(-20, -17), step
    )


def add_activation(builder, x):
    sampler, dtype = builder.sampler, x.dtype
    if dtype == FLOAT32:
        return builder.apply(lambda x: prims.select(x < 1, -x, x - 1), x)
    zero_point, factor = _draw_zero_point(builder, dtype), sampler.generate_reals(0.1, 3)
    slope, offset = int(sampler.generate_reals(-4, 4)), int(sampler.generate_reals(-99, 99))
    table = builder.generate_data(sampler.draw_choice([7, 256, 300]), dtype)
    functions = [
        lambda x: ((x.cast(INT32) - zero_point) * slope + 3 * offset).cast(dtype),
        lambda x: prims.maximum(x, zero_point),
        lambda x: prims.lookup(table, x.cast(INT32) - zero_point),
        lambda x: saturate(((x.cast(INT32) - zero_point).cast(FLOAT32) * factor).cast(INT32) + offset, dtype),
    ]
    return builder.apply(sampler.draw_choice(functions), x)


def _merge_axes(x, axis, unit_axis):
    shape = [*x.shape[:axis], x.shape[axis] * x.shape[axis + 1], *x.shape[axis + 2 :]]
    return prims.reshape(x, [*shape[:unit_axis], 1, *shape[unit_axis:]])


def add_view(builder, x):
    sampler = builder.sampler
    match sampler.draw_integer(0, 5):
        case 0:
            return builder.apply(prims.transpose, x, sampler.draw_permutation(4))
        case 1:
            order = sampler.draw_permutation(4)
            return builder.apply(lambda x: prims.reshape(x, [x.shape[axis] for axis in order]), x)
        case 2:
            return builder.apply(_merge_axes, x, sampler.draw_integer(0, 2), sampler.draw_integer(0, 3))
        case 3:
            counts = [sampler.draw_integer(1, 3) if is_static(size) and size == 1 else 1 for size in x.shape]
            return builder.apply(lambda x: prims.broadcast_to(x, list(map(operator.mul, x.shape, counts))), x)
    axis = sampler.draw_integer(0, 3)
    length = max(1, get_hint(x.shape[axis]))
    start = sampler.draw_integer(0, (length - 1) // 2)
    stop = sampler.draw_choice([None, max(start + 1, length - 2), *[-1] * (length > start + 1)])
    part = builder.apply(prims.slice_axis, x, axis, start, stop)
    return builder.apply(prims.slice_axis, part, axis, None, None, sampler.draw_choice([1, 1, -1, 2, -2]))


def add_reversal(builder, x):
    return builder.apply(prims.slice_axis, x, builder.sampler.draw_integer(0, 3), None, None, -1)


def add_padding(builder, x):
    sampler = builder.sampler
    widths = [[sampler.draw_integer(0, 2) for _ in "ab"] if sampler.draw_flag(0.4) else (0, 0) for _ in range(4)]
    return builder.apply(prims.pad, x, widths, builder.add_operand(builder.generate_data((), x.dtype)))


def add_concatenation(builder, x):
    sampler = builder.sampler
    axis = sampler.draw_choice([3, 3, 3, 2, 1, 1, 0])

    def get_other_sizes(value):
        return value.shape[:axis] + value.shape[axis + 1 :]

    def draw_part():
        kind = sampler.draw_integer(0, 3)
        if kind == 3 and are_static(x.shape):
            return builder.add_operand(builder.generate_data(x.shape, x.dtype))
        fitting = [
            other for other in builder.earlier_values if are_same_shape(get_other_sizes(other), get_other_sizes(x))
        ]
        return add_activation(builder, x) if kind == 2 else sampler.draw_choice([x, *fitting])

    parts = [draw_part() for _ in range(sampler.draw_integer(1, 3))]
    parts.insert(sampler.draw_integer(0, len(parts)), x)
    return builder.apply(lambda *parts: prims.concatenate(parts, axis), *parts)


def add_gather(builder, x):
    """By sorted indices, as a resize does, by any indices, or by indices that depend on the size."""
    sampler = builder.sampler
    axis = sampler.draw_choice([1, 1, 2, 2, 0, 3])
    if sampler.draw_flag(0.25):
        return builder.apply(lambda x: prims.gather(x, prims.iota(2 * x.shape[axis]) >> 1, axis), x)
    length = max(1, get_hint(x.shape[axis]))
    indices = sampler.generate_integers(sampler.draw_integer(1, 2 * length), INT32, -1, length)
    indices = indices if sampler.draw_flag(0.3) else np.sort(indices)
    return builder.apply(prims.gather, x, builder.add_operand(indices), axis)


def add_reduction(builder, x):
    sampler = builder.sampler
    axes, combine = (
        sampler.draw_permutation(4)[: sampler.draw_integer(1, 2)],
        sampler.draw_choice(["max", "min", "add"]),
    )
    reduced = builder.apply(prims.reduce, x, combine, axes)
    if combine == "add":
        reduced = _narrow(builder, reduced, x.dtype, 512)
    elif x.dtype == FLOAT32:  # the result for an empty axis is infinite
        reduced = builder.apply(prims.clamp, reduced, -8, 8)
    if sampler.draw_flag():
        return reduced
    return builder.apply(lambda x, y: wrap_floats(x - y) if x.dtype == FLOAT32 else x - y, x, reduced)


def add_cumulative_sum(builder, x):
    sums = builder.apply(prims.cumulative_sum, x, builder.sampler.draw_integer(0, 3))
    return builder.apply(wrap_floats, sums) if x.dtype == FLOAT32 else sums


def add_update(builder, x):
    """Overwrites a part of `x`, which may happen in place."""
    sampler, source = builder.sampler, _draw_other_operand(builder, x, may_broadcast=False)
    ranges = [sampler.draw_choice([slice(None), slice(1), slice(-2, None), slice(1, None)]) for _ in range(4)]
    update = builder.apply(prims.slice_axes, source, *ranges)
    if sampler.draw_flag(0.7):
        update = add_activation(builder, update)
    starts = builder.control if sampler.draw_flag() else constant(sampler.generate_integers(4, INT32, -1, 4))
    return builder.apply(prims.update_slice, x, update, starts)


def add_scatter(builder, x):
    combine = builder.sampler.draw_choice(["set", "max", "min"])
    updates = add_activation(builder, builder.apply(prims.gather, x, constant([1, 0, 2, 0], INT32)))
    return builder.apply(prims.scatter, x, builder.control, updates, combine)


def add_recurrence(builder, x):
    """A scan over the rows, whose two carried values are swapped in each iteration."""
    if not has_usable_channels(x):
        return add_cumulative_sum(builder, x)
    sampler, channel_count = builder.sampler, x.shape[3]
    weights = draw_weights(builder, x.dtype, (channel_count, channel_count))
    sum_type = {FLOAT32: FLOAT32, INT16: INT64}.get(x.dtype, INT32)
    narrow, *operands = draw_narrowing(builder, channel_count, sum_type, x.dtype, estimate_sum(channel_count))
    initial = builder.add_operand(builder.generate_data(channel_count, x.dtype))
    uses_outer_value, yields_carried, is_reversed = (sampler.draw_flag() for _ in range(3))

    def scan_rows(x, weights, initial, *operands):
        rows, shape = prims.move_axis(x, 1, 0), (x.shape[0], 1, *x.shape[2:])
        first_row = prims.gather(x, constant([0], INT32), 1)

        def step(carried, elements):
            previous = prims.maximum(carried[0], first_row) if uses_outer_value else carried[0]
            following = narrow(prims.matmul(previous - prims.reshape(elements[0], shape), weights), *operands)
            return [carried[1], following], [carried[1] if yields_carried else following]

        last, (results,) = prims.loop(step, [prims.broadcast_to(initial, shape), first_row], [rows], is_reversed)
        return prims.concatenate([prims.move_axis(prims.reshape(results, rows.shape), 0, 1), *last], 1)

    return builder.apply(scan_rows, x, weights, initial, *operands)


TILED_LAYERS = [add_activation, add_binary_operation, add_convolution, add_depthwise_convolution, add_pool]
MOVEMENT_LAYERS = [add_padding, add_concatenation, add_gather]
SHAPE_PRESERVING_LAYERS = [
    add_activation,
    add_update,
    add_reversal,
    add_binary_operation,
    add_cumulative_sum,
    add_scatter,
]
OTHER_LAYERS = [add_view, add_view, add_grouped_convolution, add_matrix_product, add_reduction, add_recurrence]
ALL_LAYERS = [*TILED_LAYERS, *TILED_LAYERS[2:], *MOVEMENT_LAYERS, *OTHER_LAYERS, *SHAPE_PRESERVING_LAYERS]
