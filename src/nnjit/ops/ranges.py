"""Evenly spaced sequences."""

import math

from nnjit import prims
from nnjit.ir import INT32, INT64, Dim, DType, Value
from nnjit.ir.program import Tracer
from nnjit.ir.symbolic import is_static, max_dim
from nnjit.support.errors import InvalidModelError


def iota(count: Dim, dtype: DType = INT32, trailing_axes: int = 0) -> Value:
    """Return 0 to `count` - 1, followed by `trailing_axes` axes of size 1.

    A constant one is built from primitives, so that its size is checked before anything is allocated.
    """
    indices = (
        prims.cumulative_sum(prims.full([count], 1, dtype), 0) - 1 if is_static(count) else prims.iota(count, dtype)
    )
    return prims.reshape(indices, (count, *[1] * trailing_axes))


def arange(tracer: Tracer, start: Value, limit: Value, step: Value) -> Value:
    if start.shape or not start.type == limit.type == step.type:
        raise InvalidModelError(
            f"start, limit and delta must be scalars of one type, not {start.type}, {limit.type} and {step.type}"
        )
    if step.dtype.kind == "i":
        return iota(_count_integer_steps(tracer, start, limit, step), step.dtype) * step + start
    # Repeated addition lets rounding errors accumulate as in LiteRT.
    count = _count_float_steps(tracer, start, limit, step)
    terms = prims.concatenate([prims.reshape(start, [1]), prims.broadcast_to(step, [max_dim(count - 1, 0)])], 0)
    return prims.slice_in_bounds(prims.cumulative_sum(terms, 0), 0, 0, count)


def _count_integer_steps(tracer: Tracer, *parameters: Value) -> Dim:
    (start,), (limit,), (step,) = map(tracer.read_sizes, parameters)
    if (step > 0 and start <= limit) or (step < 0 and start >= limit):
        return -((start - limit) // step)
    raise InvalidModelError(_describe_infinite_range(start, limit, step))


def _count_float_steps(tracer: Tracer, start: Value, limit: Value, step: Value) -> Dim:
    step_count = prims.ceil((limit - start) / step)
    is_finite = (((step > 0) & (start <= limit)) | ((step < 0) & (start >= limit))) & (step_count < math.inf)
    if is_finite.is_constant and not is_finite.read():
        raise InvalidModelError(_describe_infinite_range(start.read(), limit.read(), step.read()))
    if step_count.is_constant:
        return int(step_count.read())
    tracer.require(is_finite, "range from start to limit {} is not finite", limit)
    return max_dim(tracer.read_sizes(step_count.cast(INT64))[0], 0)


def _describe_infinite_range(start: object, limit: object, step: object) -> str:
    return f"range from start {start} to limit {limit} with delta {step} is not finite"
