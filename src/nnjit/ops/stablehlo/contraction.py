"""DOT_GENERAL and CONVOLUTION. Sums have the result's type, so integers wrap."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from nnjit import prims
from nnjit.ir import BOOL, FLOAT16, FLOAT32, INT8, INT16, INT32, UINT8, DType, Value, constant
from nnjit.ir.symbolic import is_provably_equal
from nnjit.ops.layers import Layer
from nnjit.ops.quantization import QuantizedType, Tensor
from nnjit.ops.reshaping import expand_dims, reverse
from nnjit.ops.stablehlo.dimensions import check_permutation, get_remaining_axes, move_axes_to
from nnjit.ops.stablehlo.windows import WindowDimension, pad_base, view_windows
from nnjit.ops.transposed_convolution import transposed_convolution
from nnjit.ops.windows import WindowParameters
from nnjit.support.errors import InvalidModelError

_KERNEL_INTEGERS = (INT8, UINT8, INT16)  # the integer operands that `prims.matmul` and `prims.convolution` take
_MAX_PHASES = 64  # of the base dilation, for `transposed_convolution`


class DotAxes(NamedTuple):
    """The batching and contracting axes of one operand."""

    batching: Sequence[int]
    contracting: Sequence[int]


class ConvolutionLayouts(NamedTuple):
    """Each lists a tensor's axes in channels-last order."""

    input: Sequence[int]  # batch, spatial axes, feature
    kernel: Sequence[int]  # output feature, spatial axes, input feature
    output: Sequence[int]  # batch, spatial axes, feature


def dot_general(lhs: Value, rhs: Value, lhs_axes: DotAxes, rhs_axes: DotAxes, dtype: DType) -> Value:
    """Return sums that have yet to be cast to `dtype`."""
    matrices, shapes = [], []
    for name, x, axes in zip(("lhs", "rhs"), _convert_operands(lhs, rhs, dtype), (lhs_axes, rhs_axes), strict=True):
        free = get_remaining_axes(x.rank, [*axes.batching, *axes.contracting], f"{name} dimensions")
        shapes.append([[x.shape[axis] for axis in group] for group in (axes.batching, free, axes.contracting)])
        ordered = prims.transpose(x, [*axes.batching, *free, *axes.contracting])
        matrices.append(prims.reshape(ordered, list(map(math.prod, shapes[-1]))))
    (batch, rows, depth), (rhs_batch, columns, rhs_depth) = shapes
    if (batch, depth) != (rhs_batch, rhs_depth):
        raise InvalidModelError(
            f"lhs has batching sizes {batch} and contracting sizes {depth}, but rhs has {rhs_batch} and {rhs_depth}"
        )
    return prims.reshape(_multiply_matrices(*matrices), batch + rows + columns)


def check_layouts(lhs: Value, rhs: Value, layouts: ConvolutionLayouts) -> None:
    if lhs.rank != rhs.rank:
        raise InvalidModelError(f"lhs {lhs.type} and rhs {rhs.type} must have the same rank")
    for name, axes in layouts._asdict().items():
        check_permutation(lhs.rank, axes, f"the {name} dimensions")


def convolution(
    lhs: Value,
    rhs: Value,
    layouts: ConvolutionLayouts,
    window: Sequence[WindowDimension],
    window_reversal: Sequence[bool],
    feature_group_count: int,
    batch_group_count: int,
    dtype: DType,
) -> Value:
    """Return sums that have yet to be cast to `dtype`. `layouts` must have passed `check_layouts`."""
    lhs, rhs = _convert_operands(lhs, rhs, dtype)
    x, kernel = prims.transpose(lhs, layouts.input), prims.transpose(rhs, layouts.kernel)
    (batch, *sizes, features), groups = x.shape, feature_group_count * batch_group_count
    if (
        min(feature_group_count, batch_group_count) != 1
        or batch % batch_group_count
        or kernel.shape[0] % groups
        or kernel.shape[-1] * feature_group_count != features
    ):
        raise InvalidModelError(
            f"cannot convolve lhs {lhs.type} by rhs {rhs.type} "
            f"with feature_group_count {feature_group_count} and batch_group_count {batch_group_count}"
        )
    if len(window_reversal) not in (0, len(window)):
        raise InvalidModelError(f"window_reversal must have {len(window)} entries, not {len(window_reversal)}")
    batch //= batch_group_count
    shape = (batch, *map(WindowDimension.count_windows, window, sizes, strict=True), kernel.shape[0])
    if is_provably_equal(math.prod(shape) * x.size * kernel.size, 0):
        return move_axes_to(prims.full(shape, 0, dtype), layouts.output)
    if batch_group_count > 1:  # batch groups become feature groups
        grouped = prims.move_axis(prims.reshape(x, (groups, batch, *sizes, features)), 0, -2)
        x = prims.reshape(grouped, (batch, *sizes, groups * features))
    kernel = reverse(kernel, [axis for axis, is_reversed in enumerate(window_reversal, 1) if is_reversed])
    window = list(window)
    while len(window) < 2:
        x, kernel, window = expand_dims(x, 1), expand_dims(kernel, 1), [WindowDimension(), *window]
    if _is_transposed_convolution(x, window, groups):
        sums = _convolve_by_phase(x, kernel, window)
    else:
        sums = _convolve_padded(_pad_with_zeros(x, window), kernel, window, groups)
    return move_axes_to(prims.reshape(sums, shape), layouts.output)


def _convert_operands(lhs: Value, rhs: Value, dtype: DType) -> tuple[Value, Value]:
    """Cast to types whose sums determine a result of type `dtype`, preferring those that have kernels."""
    lhs, rhs = (x.cast(INT8) if x.dtype == BOOL else x for x in (lhs, rhs))
    if dtype.kind == "f":
        dtype = FLOAT32 if dtype == FLOAT16 else dtype
    elif "f" in (lhs.dtype.kind, rhs.dtype.kind):
        raise InvalidModelError(f"the product of {lhs.dtype} and {rhs.dtype} cannot have type {dtype}")
    elif dtype.itemsize <= INT32.itemsize:
        if lhs.dtype in _KERNEL_INTEGERS and rhs.dtype in _KERNEL_INTEGERS:
            return lhs, rhs
        dtype = INT32
    return lhs.cast(dtype), rhs.cast(dtype)


def _has_kernel(x: Value) -> bool:
    return x.dtype in (FLOAT32, *_KERNEL_INTEGERS)


def _multiply_matrices(rows: Value, columns: Value) -> Value:
    """[batch, m, depth] by [batch, n, depth]. Wide types accumulate outer products, in memory for the result only."""
    if _has_kernel(rows):
        return prims.matmul(rows, columns)

    def add_outer_product(sums: list[Value], elements: list[Value]) -> tuple[list[Value], list[Value]]:
        return [sums[0] + expand_dims(elements[0], 2) * expand_dims(elements[1], 1)], []

    zeros = prims.full((*rows.shape[:2], columns.shape[1]), 0, rows.dtype)
    (sums,), _ = prims.loop(add_outer_product, [zeros], [prims.move_axis(x, 2, 0) for x in (rows, columns)])
    return sums


def _pad_with_zeros(x: Value, window: Sequence[WindowDimension]) -> Value:
    return pad_base(x, constant(0, x.dtype), [WindowDimension(), *window, WindowDimension()])


def _convolve_padded(x: Value, kernel: Value, window: Sequence[WindowDimension], groups: int) -> Value:
    """Move the leading spatial axes into the batch and their taps into the features, until a primitive applies."""
    remaining = list(window)
    while len(remaining) > (2 if _has_kernel(x) else 0):
        windows = view_windows(x, 1, remaining.pop(0))
        batch, count, taps, *sizes, features = windows.shape
        grouped = prims.reshape(windows, (batch, count, taps, *sizes, groups, features // groups))
        x = prims.reshape(prims.move_axis(grouped, 2, -2), (batch * count, *sizes, taps * features))
        kernel = prims.reshape(prims.move_axis(kernel, 1, -2), (kernel.shape[0], *kernel.shape[2:-1], -1))
    if remaining:
        rows, columns = remaining
        dilations = rows.window_dilation, columns.window_dilation
        return prims.convolution(x, kernel, (rows.stride, columns.stride), dilations, groups)
    depth = kernel.shape[1]
    patches = prims.move_axis(prims.reshape(x, (-1, groups, depth)), 1, 0)
    return prims.move_axis(_multiply_matrices(patches, prims.reshape(kernel, (groups, -1, depth))), 0, 1)


def _is_transposed_convolution(x: Value, window: Sequence[WindowDimension], groups: int) -> bool:
    phase_count = math.prod(dimension.base_dilation for dimension in window)
    is_dense = all(dimension.stride == dimension.window_dilation == 1 for dimension in window)
    return x.dtype == FLOAT32 and groups == 1 and len(window) <= 3 and is_dense and 1 < phase_count <= _MAX_PHASES


def _convolve_by_phase(x: Value, kernel: Value, window: Sequence[WindowDimension]) -> Value:
    """Skip the zeros of the base dilation: compute the full transposed convolution, then crop or pad it."""
    strides = tuple(dimension.base_dilation for dimension in window)
    full_size = tuple((size - 1) * d.base_dilation + d.size for size, d in zip(x.shape[1:-1], window, strict=True))
    layer = Layer(Tensor(reverse(kernel, range(1, kernel.rank - 1))), None, QuantizedType(FLOAT32))
    full = transposed_convolution(Tensor(x), layer, WindowParameters("VALID", strides, (1,) * len(window)), full_size)
    return _pad_with_zeros(full, [WindowDimension(low=d.low + 1 - d.size, high=d.high + 1 - d.size) for d in window])
