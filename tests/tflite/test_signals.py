"""LiteRT's custom operators for audio, for rotations and for debugging."""

import numpy as np
import pytest

import nnjit
from support import Input, Output, check_operator, create_litert_interpreter, random, run_nnjit, write_operator_model

MFCC = {
    "upper_frequency_limit": 4000,
    "lower_frequency_limit": 20,
    "filterbank_channel_count": 40,
    "dct_coefficient_count": 13,
}


@pytest.mark.parametrize(
    ("shape", "window", "stride"), [((1600, 1), 480, 160), ((50, 2), 8, 3), ((70, 3), 5, 11), ((9, 1), 9, 2**30)]
)
@pytest.mark.parametrize("squared", [False, True])
def test_spectrogram(shape, window, stride, squared, backend):
    options = {"window_size": window, "stride": stride, "magnitude_squared": squared}
    check_operator("AudioSpectrogram", [Input(random(shape))], Output("float32"), backend, tolerance=1e-4, **options)


def test_window_longer_than_the_audio(backend):
    model, inputs = write_operator_model(
        "AudioSpectrogram", [Input(random((5, 2)))], Output("float32"), window_size=9, stride=1
    )
    interpreter = create_litert_interpreter(model)
    interpreter.allocate_tensors()
    assert run_nnjit(model, inputs, backend)[0].shape == tuple(interpreter.get_output_details()[0]["shape"])


@pytest.mark.parametrize(
    ("bins", "rate", "options"),
    [
        (257, 16000, {}),
        (513, 22050, {"lower_frequency_limit": 125.5, "upper_frequency_limit": 7600.0, "dct_coefficient_count": 40}),
        (17, 8000, {}),  # some bands have no bin
    ],
)
def test_mfcc(bins, rate, options, backend):
    inputs = [Input(random((2, 3, bins), "float32", 0, 50)), Input([rate])]
    check_operator("Mfcc", inputs, Output("float32"), backend, tolerance=1e-4, **MFCC | options)


@pytest.mark.parametrize(("shape", "size"), [((3, 8), 1), ((3, 8), 4), ((2, 3, 128), 64), ((1, 2048), 2048)])
def test_hadamard_rotation(shape, size, backend):
    options = {"hadamard_size": size, "random_binary_vector": [1, -1], "kernels": "BUILTIN_WITHOUT_DEFAULT_DELEGATES"}
    check_operator("aeq.hadamard_rotation", [Input(random(shape))], Output("float32", shape), backend, **options)


def test_numeric_verify(backend):
    inputs = [Input(np.int8([-3, 0, 9]), scale=0.5, zero_point=1), Input([-2.1, -0.5, 5.0])]
    check_operator("NumericVerify", inputs, Output("float32"), backend, tolerance=1e-6)

    def run(tolerance):
        model = write_operator_model(
            "NumericVerify", inputs, Output("float32"), tolerance=tolerance, log_if_failed=True
        )
        return run_nnjit(*model, backend)

    assert run(2.5)[0][2] == -1
    with pytest.raises(nnjit.InputError, match=r"error 1\.0 exceeds the tolerance of 0\.75"):
        run(1.5)


@pytest.mark.parametrize(
    ("name", "inputs", "options"),
    [
        ("AudioSpectrogram", [random((9, 1))], {"window_size": 1, "stride": 1}),
        ("AudioSpectrogram", [random((9, 1))], {"window_size": 4}),
        ("AudioSpectrogram", [random((9,))], {"window_size": 4, "stride": 1}),
        ("Mfcc", [random((1, 1, 9)), [0]], MFCC),
        ("Mfcc", [random((1, 1, 9)), [8000]], MFCC | {"dct_coefficient_count": 41}),
        ("Mfcc", [random((1, 1, 9)), [8000]], MFCC | {"filterbank_channel_count": 2**40}),
        ("aeq.hadamard_rotation", [random((1, 6))], {"hadamard_size": 3}),
        ("aeq.hadamard_rotation", [random((1, 6))], {"hadamard_size": 4}),
    ],
)
def test_invalid_options(name, inputs, options, backend):
    with pytest.raises(nnjit.Error, match=name):
        run_nnjit(*write_operator_model(name, [Input(inputs[0]), *inputs[1:]], Output("float32"), **options), backend)
