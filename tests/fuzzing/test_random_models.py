"""Properties of whole models of random operators."""

import numpy as np

import nnjit
from fuzzing.harness import configurations, fuzz
from fuzzing.models import FLOAT_TOLERANCE, draw_model
from fuzzing.programs import try_run
from fuzzing.sampler import make_strategy
from support import assert_same


def draw_image_sizes(sampler):
    def draw_size(maximum):
        return sampler.draw_choice([*[sampler.draw_integer(2, maximum)] * 6, 1, 1, 1, 0])

    return [tuple(map(draw_size, (3, 20, 20))) for _ in range(4)]


@fuzz(60, model=make_strategy(draw_model), configuration=configurations)
def test_short_models(model, configuration):
    with configuration.apply():
        model.check(configuration.thread_count)


@fuzz(6, model=make_strategy(draw_model, min_length=20, max_length=45), configuration=configurations)
def test_long_models(model, configuration):
    with configuration.apply():
        model.check(configuration.thread_count)


@fuzz(
    25, model=make_strategy(draw_model, ["tflite"]), sizes=make_strategy(draw_image_sizes), configuration=configurations
)
def test_results_depend_on_neither_earlier_sizes_nor_threads(model, sizes, configuration):
    image, *other_inputs = (x.value for x in model.inputs)
    input_sets = [[np.resize(image, (*size, image.shape[3])), *other_inputs] for size in sizes]
    loaded, shapes = model.load(), {0: (None, None, None, image.shape[3])}
    with configuration.apply():
        native, reference = (
            loaded.compile(configuration.thread_count, name, shapes) for name in ("native", "reference")
        )
        result_sets = [try_run(native, inputs) for inputs in input_sets]
    with configuration._replace(tile_bytes=0).apply(is_guarded=False):
        reversed_native = loaded.compile(1, shapes=shapes, cache=False)
        for inputs, results in reversed(list(zip(input_sets, result_sets, strict=True))):
            assert_same(results or (), try_run(reference, inputs) or (), tolerance=10 * FLOAT_TOLERANCE)
            assert_same(results or (), try_run(reversed_native, inputs) or (), tolerance=0)


@fuzz(15, model=make_strategy(draw_model, ["tflite"]), configuration=configurations)
def test_a_model_returns_equal_results_as_a_loop_body(model, configuration):
    inputs, zeros = [x.value for x in model.inputs], [np.zeros_like(x.value) for x in model.outputs]
    with configuration.apply():
        compiled = nnjit.load(model.write_loop()).compile(configuration.thread_count)
        for count in (3, 0, 1):
            results = compiled.run(np.int32([count]), *inputs, *zeros)
            assert_same(results, [x.value for x in model.outputs] if count else zeros, tolerance=FLOAT_TOLERANCE)
