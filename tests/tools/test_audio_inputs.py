"""Decoding recordings, and running a model over their windows."""

import json
import tracemalloc
from functools import partial

import numpy as np
import pytest
import soundfile
from tool_models import (
    make_accumulator_model,
    make_difference_model,
    make_echo_model,
    make_model_with_metadata,
    read_input,
    run_cli,
    run_cli_json,
    write_file,
)

import nnjit
from nnjit.tools import Options, Predictor, predict
from support import Input, Output, operator, random, write_model


def test_audio_is_downmixed_resampled_and_padded(tmp_path):
    def make_tone(rate):
        return np.sin(2 * np.pi * 200 * np.arange(rate // 10) / rate)

    soundfile.write(tmp_path / "tone.wav", np.stack([0.8 * make_tone(44100), 0.2 * make_tone(44100)], axis=1), 44100)
    samples = read_input(make_echo_model((1, 2000)), tmp_path / "tone.wav", sample_rate=16000)[0]
    np.testing.assert_allclose(samples[100:1500], 0.5 * make_tone(16000)[100:1500], atol=1e-3)
    assert not samples[1600:].any()


def test_dynamic_int16_input_gets_the_exact_samples(tmp_path):
    samples = random((300,), "int16")
    soundfile.write(tmp_path / "noise.wav", samples, 8000)
    np.testing.assert_array_equal(
        read_input(make_echo_model((1, None), "int16"), tmp_path / "noise.wav"), samples[None]
    )


@pytest.mark.parametrize(("name", "subtype"), [("a.wav", "PCM_U8"), ("a.aiff", "PCM_16")])
def test_unsigned_pcm_silence_is_the_midpoint(tmp_path, name, subtype):
    soundfile.write(tmp_path / name, np.int16([0, 2**14, -(2**15)]), 8000, subtype)
    assert read_input(make_echo_model((1, 4), "uint8"), tmp_path / name).tolist() == [[128, 192, 0, 128]]


def write_audio(path, samples, sample_rate=8000):
    soundfile.write(path, samples, sample_rate, "FLOAT" if path.suffix == ".wav" else None)
    return path


def make_loudness_model():
    """Its two scores are the mean of a 1 s window at 8 kHz, and 1 minus that."""

    def make_model(edit):
        samples = Input(np.zeros((1, 8000), np.float32))
        weights = np.float32([[-1], [1]]).repeat(8000, axis=1) / 8000
        scores = operator("FULLY_CONNECTED", [samples, weights, np.float32([1, 0])], Output("float32", (1, 2)))
        return write_model([samples], [scores], edit=edit)

    return make_model_with_metadata(make_model, [{"audio": (8000, 1)}], [{"labels": ["quiet", "loud"]}])


def test_result_covers_the_whole_recording(tmp_path):
    model = write_file(tmp_path / "model.tflite", make_loudness_model())
    path = write_audio(tmp_path / "alarm.wav", np.repeat([0.0, 1.0], [8000, 9 * 8000 + 2000]))
    result = run_cli_json("run", model, path)
    # The last window is a quarter signal and three quarters padding, and has a quarter of the weight.
    assert result["classes"][0] == {"index": 1, "label": "loud", "score": pytest.approx((9 + 1 / 16) / 10.25, abs=1e-3)}
    windows = [(window["start"], window["end"], window["classes"][0]["label"]) for window in result["windows"]]
    assert windows == [(0, 1, "quiet"), *[(n, n + 1, "loud") for n in range(1, 10)], (10, 10.25, "quiet")]
    lines = [line.split() for line in run_cli("run", model, path).out.splitlines()]
    assert lines[1][-1] == "loud" and ["0.000", "1.000", "1.000", "0", "quiet"] in lines
    (row,) = map(json.loads, run_cli("run", model, tmp_path / "*.wav").out.splitlines())
    assert (row["classes"], row["windows"]) == (result["classes"], result["windows"])


def test_outputs_are_stacked_only_for_several_windows(tmp_path):
    predictor = Predictor(make_echo_model((1, 4)))
    samples = np.arange(1, 10, dtype=np.float32) / 16
    stacked = predictor(write_audio(tmp_path / "long.wav", samples)).outputs["y"]
    np.testing.assert_array_equal(stacked, np.pad(samples, (0, 3)).reshape(3, 1, 4), strict=True)
    single = predictor(write_audio(tmp_path / "short.wav", samples[:4])).outputs["y"]
    np.testing.assert_array_equal(single, samples[None, :4], strict=True)


def test_resampling_is_continuous_across_blocks(tmp_path):
    def make_tone(sample_rate):
        return np.sin(2 * np.pi * 200 * np.arange(5 * sample_rate) / sample_rate)

    path = write_audio(tmp_path / "tone.wav", make_tone(44100), 44100)
    samples = predict(make_echo_model((1, 16000)), path, Options(sample_rate=16000)).outputs["y"]
    assert samples.shape == (5, 1, 16000)
    np.testing.assert_allclose(samples.ravel()[100:-100], make_tone(16000)[100:-100], atol=1e-3)


def test_state_carries_over_windows_but_not_recordings(tmp_path):
    predictor, path = Predictor(make_accumulator_model(3)), write_audio(tmp_path / "a.wav", np.full(9, 0.25))
    for _ in range(2):
        assert predictor(path).outputs["total"][:, 0, 0].tolist() == [0.25, 0.5, 0.75]


def test_recordings_for_two_inputs_advance_together(tmp_path):
    a, b, short = (write_audio(tmp_path / f"{n}.wav", np.arange(size) / n) for n, size in ((8, 4), (16, 4), (32, 2)))
    difference = predict(make_difference_model(), [a, b]).outputs["difference"]
    assert difference.ravel().tolist() == [0, 1 / 16, 2 / 16, 3 / 16]
    with pytest.raises(nnjit.InputError, match="input 1 has fewer windows"):
        predict(make_difference_model(), [a, short])


def test_memory_does_not_grow_with_the_recording(tmp_path):
    predictor = Predictor(make_loudness_model())
    path = write_audio(tmp_path / "long.wav", np.zeros(400 * 8000))
    tracemalloc.start()
    window_count = len(predictor(path).windows)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert window_count == 400 and peak_bytes < path.stat().st_size / 4


STEREO = np.float32([[1, -1], [2, -2], [3, -3]]) / 8


@pytest.mark.parametrize(
    ("shape", "channel_count", "expected"),
    [
        ((3, 2), 0, STEREO),
        ((None, 2), 0, STEREO),
        ((None, 3, 2), 0, STEREO[None]),
        ((2, 3), 0, STEREO.T),
        ((1, 2, None), 0, STEREO.T[None]),
        ((1, 6), 2, STEREO.reshape(1, 6)),
        ((None, 1), 0, np.zeros((3, 1), np.float32)),
    ],
)
def test_stereo_layouts(tmp_path, shape, channel_count, expected):
    model = make_model_with_metadata(partial(make_echo_model, shape), [{"audio": (8000, channel_count)}])
    np.testing.assert_array_equal(read_input(model, write_audio(tmp_path / "a.wav", STEREO)), expected, strict=True)


def test_other_channel_counts_for_a_stereo_input(tmp_path):
    model = make_echo_model((3, 2))
    np.testing.assert_array_equal(read_input(model, write_audio(tmp_path / "a.wav", STEREO[:, 0])), abs(STEREO))
    with pytest.raises(nnjit.InputError, match="has 6 channels, but the input takes 2"):
        read_input(model, write_audio(tmp_path / "a.wav", np.zeros((3, 6))))


@pytest.mark.parametrize("shape", [(1, 49, 10, 1), (96, 64)])
def test_spectrogram_input_is_rejected(tmp_path, shape):
    with pytest.raises(nnjit.InputError, match="may be a spectrogram"):
        read_input(make_echo_model(shape), write_audio(tmp_path / "a.wav", np.zeros(490)))


@pytest.mark.parametrize("shape", [(1, 8), (1, None)])
def test_empty_recording_is_rejected(tmp_path, shape):
    with pytest.raises(nnjit.InputError, match=r"empty\.wav, for input 'x': the audio file has no samples"):
        read_input(make_echo_model(shape), write_audio(tmp_path / "empty.wav", np.zeros(0)), sample_rate=16000)


def test_flac_of_unknown_length(tmp_path):
    samples = random((100_000,), "int16")
    content = bytearray(write_audio(tmp_path / "a.flac", samples).read_bytes())
    content[21] &= 0xF0  # STREAMINFO's 36-bit sample count, which a streaming encoder leaves at 0
    content[22:26] = bytes(4)
    path = write_file(tmp_path / "streamed.flac", content)
    np.testing.assert_array_equal(read_input(make_echo_model((None,), "int16"), path), samples)


def test_decoding_error_after_the_first_window_names_the_file(tmp_path):
    content = write_audio(tmp_path / "a.flac", random((200_000,), "int16")).read_bytes()
    with pytest.raises(nnjit.InputError, match=r"truncated\.flac, for input 'x': cannot decode"):
        predict(make_echo_model((1, 8000)), write_file(tmp_path / "truncated.flac", content[: len(content) // 2]))


def test_missing_recording(tmp_path):
    with pytest.raises(nnjit.InputError, match=r"absent\.wav: No such file"):
        read_input(make_echo_model((1, 8)), tmp_path / "absent.wav")


def test_analysis_tools_report_using_only_the_first_window(tmp_path):
    for sample_count, is_reported in ((4, False), (5, True)):
        report = nnjit.tools.compare(make_echo_model((1, 4)), write_audio(tmp_path / "a.wav", np.zeros(sample_count)))
        assert any("only the first window" in note for note in report.assumptions) == is_reported


def test_high_sample_rate_is_not_assumed_to_be_the_models(tmp_path):
    model, path = make_echo_model((None,)), write_audio(tmp_path / "a.wav", np.zeros(480), 48000)
    with pytest.raises(nnjit.InputError, match="--sample-rate 16000 or --sample-rate 48000"):
        nnjit.tools.run_batch(model, path, tmp_path / "rows.jsonl")
    assert "48000 Hz" in nnjit.tools.compare(model, path).assumptions[0]
    assert [read_input(model, path, sample_rate=rate).size for rate in (16000, 48000)] == [160, 480]
    assert read_input(model, write_audio(path, np.zeros(480), 16000)).size == 480
