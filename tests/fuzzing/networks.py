"""Random sequences of layers, and the layers that have bodies, state or sizes that depend on data."""

import numpy as np

from fuzzing.layers import ALL_LAYERS, SHAPE_PRESERVING_LAYERS, add_activation, add_update
from fuzzing.programs import ProgramBuilder
from nnjit import prims
from nnjit.ir import INT32, constant
from nnjit.ir.program import BoundedDynamicResult
from nnjit.ir.symbolic import SymbolKind, are_static, get_hint
from nnjit.prims.views import are_same_shape

DTYPES = ["float32", "int8", "uint8", "int16"]
_MAX_ELEMENTS = 40_000
_MAX_SIZES = 3, 19, 13, 20  # of an input's axes
_MAX_NESTING = 2


def draw_network(sampler, layers=ALL_LAYERS, max_length=8, dtype=None, is_dynamic=False, run_count=1):
    """Return a ProgramCase. With `is_dynamic`, each run has other sizes, 0 and 1 among them."""
    builder, dtype = ProgramBuilder(sampler), np.dtype(dtype or sampler.draw_choice(DTYPES))
    shape = [sampler.draw_choice([1, 1, 1, 2, 3]), *(sampler.draw_integer(1, n) for n in _MAX_SIZES[1:3])]
    shape.append(sampler.draw_channel_count())
    for axis in sampler.draw_choice([(1,), (1, 2), (0,), (2,), (0, 1, 2), (3,), (0, 1, 2, 3)]) if is_dynamic else ():
        sizes = [sampler.draw_integer(2, _MAX_SIZES[axis]) for _ in range(run_count)]
        shape[axis] = builder.create_dynamic_size([sampler.draw_choice([*[size] * 5, 1, 1, 0]) for size in sizes])
    x = builder.add_input(dtype, shape)
    builder.add_control_input()
    x = add_layers(builder, x, layers, sampler.draw_integer(1, max_length))
    return builder.finish_case([x, *(other for other in builder.earlier_values if sampler.draw_flag(0.1))], run_count)


def add_layers(builder, x, layers, count):
    for _ in range(count):
        builder.earlier_values.append(x)
        x = builder.sampler.draw_choice(layers)(builder, x)
        while get_hint(x.size) > _MAX_ELEMENTS:
            x = builder.apply(prims.slice_axis, x, int(np.argmax(list(map(get_hint, x.shape)))), None, None, 3)
    return x


def _read_control(builder, control):
    index = builder.sampler.draw_integer(0, control.size - 1)
    return builder.apply(lambda control: prims.reshape(prims.slice_axis(control, 0, index, index + 1), ()), control)


def _start_body(builder, types):
    """Return a builder and its parameters, of which the last is the control vector."""
    body = ProgramBuilder(builder.sampler, builder)
    parameters = [body.add_parameter(*type) for type in [*types, builder.control.type]]
    body.control, body.earlier_values = parameters[-1], [x for x in parameters if x.rank == 4]
    return body, parameters


def _list_body_layers(body, layers):
    return [*layers, add_state, *[add_branch, add_loop] * (body.depth < _MAX_NESTING)]


def _draw_same_shape(builder, x):
    return builder.sampler.draw_choice([x, *(y for y in builder.earlier_values if are_same_shape(y.shape, x.shape))])


def add_branch(builder, x, layers=SHAPE_PRESERVING_LAYERS):
    sampler, inputs = builder.sampler, [x, _draw_same_shape(builder, x)]
    programs = []
    for _ in range(2):
        body, parameters = _start_body(builder, [y.type for y in inputs])
        result = add_layers(body, parameters[0], _list_body_layers(body, layers), sampler.draw_integer(0, 2))
        programs.append(body.finish_program([result, _draw_same_shape(body, parameters[1])]))
    condition = builder.apply(lambda number: number > 1, _read_control(builder, builder.control))
    result, other = builder.add_operator(
        lambda tracer, condition, *inputs: tracer.trace_if(condition, *programs, inputs),
        [condition, *inputs, builder.control],
        result_count=2,
        run=lambda host, arrays: host.call(programs[not arrays[0]], arrays[1:]),
        has_state=True,
    )
    builder.earlier_values.append(other)
    return result


def add_reshaping_branch(builder, x):
    return add_branch(builder, x, ALL_LAYERS)


def add_loop(builder, x, varying_axis=None):
    """A while loop of up to three iterations, which carries two tensors and reads a third."""
    sampler = builder.sampler
    inputs = [_read_control(builder, builder.control), x, _draw_same_shape(builder, x), _draw_same_shape(builder, x)]
    types = [y.type for y in inputs]
    if varying_axis is not None:
        shape = list(x.shape)
        shape[varying_axis] = builder.context.scope.create_symbol(
            SymbolKind.INPUT, 8, get_hint(shape[varying_axis])
        ).dim
        types[1] = x.dtype, shape
    body, (count, first, second, invariant, _) = _start_body(builder, types)
    result = add_layers(body, first, _list_body_layers(body, SHAPE_PRESERVING_LAYERS), sampler.draw_integer(0, 3))
    if varying_axis is not None:
        functions = [
            lambda x, _: prims.slice_axis(x, varying_axis, 1, None),
            lambda x, other: prims.concatenate([x, prims.slice_axis(other, varying_axis, 0, 2)], varying_axis),
            lambda x, other: prims.concatenate([prims.slice_axis(x, varying_axis, -1, None), other], varying_axis),
        ]
        result = body.apply(sampler.draw_choice(functions), result, sampler.draw_choice([invariant, second, result]))
    other = _draw_same_shape(body, second)
    other = add_update(body, other) if sampler.draw_flag(0.3) else other
    body_program = body.finish_program([body.apply(lambda count: count - 1, count), result, other])
    condition, (count, *_) = _start_body(builder, types)
    condition_program = condition.finish_program([condition.apply(lambda count: count > 0, count)])

    def run(host, arrays):
        while host.call(condition_program, arrays)[0]:
            arrays = [*host.call(body_program, arrays), *arrays[3:]]
        return arrays[1:3]

    result, other = builder.add_operator(
        lambda tracer, *inputs: tracer.trace_while(condition_program, body_program, inputs)[1:3],
        [*inputs, builder.control],
        result_count=2,
        run=run,
        has_state=True,
    )
    builder.earlier_values.append(other)
    return result


def add_reshaping_loop(builder, x):
    return add_loop(builder, x, builder.sampler.draw_integer(0, 3))


def add_state(builder, x):
    """Combines `x` with a variable, and updates the variable."""
    if not are_static(x.shape) or not x.size:
        return add_activation(builder, x)
    sampler = builder.sampler
    key, initial = (sampler.draw_integer(0, 1), str(x.type)), np.zeros(x.shape, x.dtype)
    (old,) = builder.add_operator(lambda tracer: [tracer.get_state(key, initial)], [], has_state=True)
    builder.earlier_values += [old, x]
    new = add_layers(builder, old, SHAPE_PRESERVING_LAYERS, sampler.draw_integer(0, 2))
    new = x if new is old else new
    builder.add_operator(lambda tracer, new: tracer.set_state(key, new) or [], [new], 0, has_state=True)
    return builder.apply(prims.maximum, x, sampler.draw_choice([old, new]))


def add_assertion(builder, x):
    """Fails a quarter of the runs."""
    number = _read_control(builder, builder.control)
    builder.add_operator(
        lambda tracer, number: tracer.require(number < 3, "{} is too large", number) or [], [number], 0
    )
    return x


def add_truncation(builder, x):
    """Keeps a number of rows that depends on data, as WHERE and suppression do."""
    axis, count = builder.sampler.draw_integer(0, 2), _read_control(builder, builder.control)
    rows = builder.apply(prims.move_axis, x, axis, 0)
    (rows,) = builder.add_operator(lambda _, rows, count: [BoundedDynamicResult(rows, count * count)], [rows, count])
    return builder.apply(prims.move_axis, rows, 0, axis)


def add_dynamic_slice(builder, x):
    """Slices at an offset that depends on data."""
    axis = builder.sampler.draw_integer(0, 2)
    start = builder.apply(prims.maximum, _read_control(builder, builder.control), constant(0, INT32))
    return builder.add_operator(
        lambda tracer, x, start: [prims.slice_axis(x, axis, *tracer.read_sizes(start), None)], [x, start]
    )[0]


IN_PLACE_LAYERS = [*SHAPE_PRESERVING_LAYERS, add_update, add_update, add_branch, add_loop, add_state, add_assertion]
DATA_DEPENDENT_LAYERS = [add_truncation, add_dynamic_slice, add_reshaping_branch, add_reshaping_loop]
