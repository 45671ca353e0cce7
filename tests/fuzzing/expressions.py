"""Programs that apply scalar operations to edge cases."""

import numpy as np

from fuzzing.programs import ProgramBuilder
from nnjit import prims
from nnjit.ir import FLOAT16, INT32, UINT8, Value
from nnjit.ir.scalar import OPERATIONS

SCALAR_TYPES = ["bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]
SCALAR_TYPES += ["float16", "float32", "float64"]
_MIXED_TYPES = ["int8", "uint8", "int16", "int32", "int32", "int32", "int64", "uint32"]
_APPROXIMATE = {"fma", "rsqrt", "exp", "log", "tanh", "logistic", "erf", "sin", "cos", "pow", "atan2"}
_UNARY = {"neg", "abs", "not", "leading_zeros", "floor", "ceil", "trunc", "round_even", "round_away", "sqrt"}
_BINARY = ["add", "add", "sub", "mul", "div", "min", "max", "and", "xor", "shift_left", "shift_right"]


def _add_edge_case_input(builder, dtype, length):
    return builder.add_input(dtype, [length], lambda shape: builder.sampler.generate_edge_cases(shape, dtype))


def create_exact_operations(sampler, dtype, length):
    """Return all that must be exact on `dtype`: on two tensors, on a tensor and a number, and as casts and tables."""
    builder, dtype = ProgramBuilder(sampler), np.dtype(dtype)
    a, b = (_add_edge_case_input(builder, dtype, length) for _ in range(2))
    results = [builder.apply(Value.cast, a, target) for target in SCALAR_TYPES]
    results.append(builder.apply(prims.select, _add_edge_case_input(builder, "bool", length), a, b))
    for index_type, entry_count in [(UINT8, 256), (INT32, 40), (INT32, 513)]:
        table = sampler.generate_edge_cases(entry_count, dtype)
        results.append(builder.apply(prims.lookup, table, _add_edge_case_input(builder, index_type, length)))
    for op, operation in OPERATIONS.items():
        if op in _APPROXIMATE or dtype.kind not in operation.kinds or dtype == FLOAT16:
            continue
        if op in _UNARY:
            results.append(builder.apply(Value.operate, op, a))
        elif op != "high_product" or dtype == INT32:
            results += [builder.apply(Value.operate, op, a, y) for y in (b, sampler.generate_edge_cases((), dtype)[()])]
    return builder.finish_case(results)


def draw_expression(sampler):
    """Return integer arithmetic of mixed widths, which passes simplify by its ranges or turn into tables."""
    builder, length = ProgramBuilder(sampler), sampler.draw_integer(1, 150)
    values = [
        _add_edge_case_input(builder, sampler.draw_choice(_MIXED_TYPES[: sampler.draw_choice([2, 2, 6])]), length)
        for _ in range(sampler.draw_integer(1, 2))
    ]
    for _ in range(sampler.draw_integer(1, 14)):
        values.append(
            _add_operation(builder, sampler.draw_choice(values) if sampler.draw_flag(0.2) else values[-1], values)
        )
    return builder.finish_case(values[-1:])


def _add_operation(builder, x, values):
    sampler, info = builder.sampler, np.iinfo(x.dtype)

    def draw_number():
        if sampler.draw_flag(0.2):
            return sampler.generate_edge_cases((), x.dtype)[()]
        return sampler.draw_integer(max(info.min, -300), min(info.max, 300))

    def draw_value():
        return builder.apply(Value.cast, sampler.draw_choice(values), x.dtype)

    match sampler.draw_integer(0, 9):
        case 0 | 1 | 2:
            return builder.apply(Value.cast, x, sampler.draw_choice(_MIXED_TYPES))
        case 3:
            return builder.apply(prims.clamp, x, *sorted([draw_number(), draw_number()]))
        case 4:
            factor, dtype = sampler.generate_reals(-2, 2), sampler.draw_choice(_MIXED_TYPES)
            rounding = sampler.draw_choice([prims.round_away, prims.floor, prims.round_even])
            return builder.apply(lambda x: rounding(x.cast("float32") * factor).cast(dtype), x)
    other = draw_value() if sampler.draw_flag(0.3) else draw_number()
    if sampler.draw_flag(0.2):
        return builder.apply(
            lambda x, y, *choices: prims.select(x < y, *choices), x, other, draw_value(), draw_number()
        )
    return builder.apply(
        Value.operate, sampler.draw_choice(_BINARY), *((other, x) if sampler.draw_flag(0.2) else (x, other))
    )
