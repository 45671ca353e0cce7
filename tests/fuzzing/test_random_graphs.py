"""Properties of the compiler on random graphs of primitives, whose results are exact."""

import contextlib

import numpy as np

import nnjit
from fuzzing.expressions import draw_expression
from fuzzing.harness import configurations, fuzz
from fuzzing.layers import ALL_LAYERS, MOVEMENT_LAYERS, TILED_LAYERS
from fuzzing.networks import DATA_DEPENDENT_LAYERS, IN_PLACE_LAYERS, draw_network
from fuzzing.programs import try_run
from fuzzing.sampler import make_strategy
from support import assert_same

TILING_LAYERS = TILED_LAYERS + MOVEMENT_LAYERS  # they form long tiled groups


def check_case(case, configuration):
    with configuration.apply():
        case.check(configuration.thread_count)


def draw_any_network(sampler, layers, **options):
    return draw_network(sampler, layers, is_dynamic=sampler.draw_flag(), **options)


@fuzz(60, case=make_strategy(draw_expression), configuration=configurations)
def test_expressions(case, configuration):
    check_case(case, configuration)


@fuzz(30, case=make_strategy(draw_network), configuration=configurations)
def test_static_sizes(case, configuration):
    check_case(case, configuration)


@fuzz(30, case=make_strategy(draw_network, is_dynamic=True, run_count=4, max_length=6), configuration=configurations)
def test_symbolic_sizes(case, configuration):
    check_case(case, configuration)


@fuzz(30, case=make_strategy(draw_any_network, TILING_LAYERS, run_count=3), configuration=configurations)
def test_tiled_groups(case, configuration):
    check_case(case, configuration._replace(tile_bytes=configuration.tile_bytes or 1024))


@fuzz(
    25, case=make_strategy(draw_any_network, IN_PLACE_LAYERS, run_count=4, max_length=4), configuration=configurations
)
def test_control_flow_and_state(case, configuration):
    check_case(case, configuration)


@fuzz(
    20,
    case=make_strategy(draw_any_network, ALL_LAYERS + 4 * DATA_DEPENDENT_LAYERS, run_count=4, max_length=4),
    configuration=configurations,
)
def test_sizes_that_depend_on_data(case, configuration):
    check_case(case, configuration)


@fuzz(
    30, case=make_strategy(draw_any_network, IN_PLACE_LAYERS, run_count=4, max_length=4), configuration=configurations
)
def test_outputs_that_are_inputs(case, configuration):
    """It is not in guard mode, which would stage every output."""
    with configuration.apply(is_guarded=False):
        native, reference = case.compile(configuration.thread_count), case.compile(backend="reference")
        for inputs in case.input_sets:
            expected, arrays = try_run(reference, inputs), [x.copy() for x in inputs]
            # A run that fails needs outputs too. These layers keep the first input's shape.
            examples = expected or [inputs[0]] * len(case.program.outputs)
            unused, outputs = dict(enumerate(arrays)), []
            for example in examples:
                fitting = [n for n, x in unused.items() if (x.dtype, x.shape) == (example.dtype, example.shape)]
                outputs.append(unused.pop(fitting[0]) if fitting else np.empty_like(example))
            with contextlib.suppress(*[nnjit.InputError] * (expected is None)):
                native.run_into(arrays, outputs)
                assert_same(outputs, expected, tolerance=0)
            unmodified_arrays = unused if expected else dict(enumerate(arrays))
            assert_same(list(unmodified_arrays.values()), [inputs[n] for n in unmodified_arrays], tolerance=0)
