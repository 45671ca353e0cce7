import sys

import numpy as np
import pytest
from tool_models import (
    make_accumulator_model,
    make_echo_model,
    make_residual_model,
    record_backends,
    run_cli,
    run_cli_expecting_error,
    run_cli_json,
    write_file,
)

from nnjit.tflite import custom_operator
from nnjit.tools import DEMO_MODEL, Options, compare, predict
from nnjit.tools.analysis.litert_runner import import_litert
from support import Constant, Input, Output, operator, random, write_model, write_operator_model


@pytest.mark.parametrize("against", ["reference", "litert-reference"])
def test_no_layer_of_a_quantised_model_differs(backend, against):
    result = run_cli_json(
        "compare", DEMO_MODEL, "--against", against, "--backend", backend, "--shape", "3,8,8,1", "--check"
    )
    assert result["first_difference"] is None
    assert [layer["operator"] for layer in result["layers"]] == ["CONV_2D"] * 3 + ["RESHAPE", "SOFTMAX"]
    assert {layer[kind]["max_steps"] for layer in result["layers"] for kind in ("accumulated", "isolated")} == {0}


def test_precision_flag_reaches_the_compiler(tmp_path):
    x, weights = Input(random((64, 256))), Constant(random((256, 256), seed=1))
    path = write_file(
        tmp_path / "m.tflite", write_operator_model("FULLY_CONNECTED", [x, weights], Output("float32"))[0]
    )
    full, relaxed = (
        run_cli_json("compare", path, "--precision", precision)["layers"][0]["isolated"]["max_error"]
        for precision in ("full", "relaxed")
    )
    assert 10 * full < relaxed < 0.1


def test_xnnpack_rounding_difference_is_detected(backend):
    result = compare(DEMO_MODEL, options=Options(backend=backend, shapes={0: (64, 8, 8, 1)}), against="litert")
    assert result.first_difference.operator == "CONV_2D"
    assert result.first_difference.isolated.max_steps == 1


@pytest.mark.parametrize("names", [("image", "first", "second", "sum"), "abcd"])
def test_isolated_error_identifies_the_faulty_layer(backend, names):
    result = compare(
        make_residual_model(), options=Options(backend=backend), against=make_residual_model(names, bias_error=0.5)
    )
    assert result.first_difference.tensor == "second"
    assert [layer.accumulated.max_error for layer in result.layers] == pytest.approx([0, 0.5, 0.5], abs=1e-3)
    assert [layer.isolated.differs for layer in result.layers] == [False, True, False]
    assert result.outputs["sum"].differs


def test_sqnr_of_a_quantised_model_against_its_original(backend):
    def make_doubling_model(dtype, **quantization):
        x = Input(np.zeros(2, dtype), **quantization)
        return write_model([x], [operator("ADD", [x, x], Output(dtype, **quantization))])

    # 100 + 100 saturates at 127, so the error is 73 in a signal of (200, 20).
    result = compare(
        make_doubling_model("int8", scale=1.0),
        "100,10",
        Options(backend=backend),
        against=make_doubling_model("float32"),
    )
    assert result.layers[0].accumulated.sqnr_db == pytest.approx(10 * np.log10((200**2 + 20**2) / 73**2))


def test_state_and_nan_compare_equal(backend):
    options = Options(backend=backend)
    assert compare(make_accumulator_model(3), options=options, against="litert-reference").first_difference is None
    assert compare(make_echo_model((2,)), np.float32([np.nan, np.inf]), options).first_difference is None


def test_compare_table_and_exit_status(tmp_path):
    names = ("image", "first", "[bold]", "sum")
    model_path, baseline_path = (
        write_file(tmp_path / f"{n}.tflite", make_residual_model(names, bias_error=n)) for n in (0, 1)
    )
    result = run_cli("compare", model_path, "--against", baseline_path, "--check")
    assert result.status == 1 and "[bold]" in result.out
    assert "The first layer that differs from 1.tflite is CONV_2D (operator 1)" in result.out
    assert "one of reference, litert, litert-reference" in run_cli_expecting_error(
        "compare", model_path, "--against", "xnnpack"
    )


def test_layers_before_an_operator_that_litert_lacks_are_compared(monkeypatch):
    monkeypatch.setattr("nnjit.frontend.overrides.CUSTOM_OPERATORS", {})
    custom_operator("Mystery")(lambda operator, x: x)
    x = value = Input(np.zeros(2, np.float32))
    for name in ("ABS", "NEG", "Mystery", "ABS"):
        value = operator(name, [value], Output("float32", (2,)))
    result = compare(write_model([x], [value]), against="litert-reference")
    assert [layer.operator for layer in result.layers] == ["ABS", "NEG"]
    assert (result.first_difference, result.unmatched_layers, result.outputs) == (None, 2, {})
    assert "lack Mystery (operator 2)" in result.assumptions[-1]


def test_outputs_that_share_a_name_are_all_compared():
    def make_model(first):
        x = Input(np.zeros(2, np.float32))
        return write_model([x], [operator(name, [x], Output("float32", (2,), name="y")) for name in (first, "FLOOR")])

    result = compare(make_model("ABS"), "1,2", against=make_model("NEG"))
    assert {name: output.differs for name, output in result.outputs.items()} == {"0:y": True, "1:y": False}


def test_accumulated_error_is_reported_as_such(tmp_path):
    def make_model(offset):
        x = value = Input(np.zeros(1, np.float32))
        for _ in range(2):
            value = operator("ADD", [value, np.float32([offset])], Output("float32", (1,)))
        return write_file(tmp_path / f"{offset}.tflite", write_model([x], [value]))

    out = run_cli("compare", make_model(0.07), "1", "--against", make_model(0), "--tolerance", 0.1).out
    assert "No layer differs in isolation" in out and "is ADD (operator 1)" in out.splitlines()[-1]


def test_bench_times_both_runtimes():
    result = run_cli_json("bench", DEMO_MODEL, "--seconds", 0.02)
    nnjit_timing, litert_timing = result["timings"]["nnjit"], result["timings"]["LiteRT"]
    assert 0 < nnjit_timing["fastest"] <= nnjit_timing["median"] <= nnjit_timing["percentile_90"]
    assert result["speed_up"] == litert_timing["median"] / nnjit_timing["median"]


def test_without_litert(monkeypatch):
    monkeypatch.setitem(sys.modules, "ai_edge_litert.interpreter", None)
    result = run_cli("bench", DEMO_MODEL, "--seconds", 0)
    assert result.status == 0 and "nnjit" in result.out and "LiteRT is not timed" in result.err
    assert "pip install '.[litert]'" in run_cli_expecting_error("compare", DEMO_MODEL, "--against", "litert")


@pytest.mark.parametrize(
    ("name", "flags", "layers"), [("a.npy", [], 1), ("a.npz", ["--raw"], 1), ("b.npz", ["--layers"], 5)]
)
def test_against_saved_results(tmp_path, backend, name, flags, layers):
    run_cli("run", DEMO_MODEL, "--backend", backend, "--output", tmp_path / name, *flags)
    same, other = (
        run_cli_json("compare", DEMO_MODEL, "--backend", backend, "--against", tmp_path / name, "--seed", seed)
        for seed in (0, 1)
    )
    assert len(same["layers"]) == layers
    assert (same["outputs"]["scores"]["differs"], other["outputs"]["scores"]["differs"]) == (False, True)


def test_bench_fails_above_the_limit():
    statuses = [run_cli("bench", DEMO_MODEL, "--seconds", 0, "--limit", limit).status for limit in (0, 10_000)]
    assert statuses == [1, 0]


@pytest.mark.parametrize("layers", [False, True])
def test_against_saved_results_with_duplicate_names(tmp_path, layers):
    x = Input(np.zeros(2, np.float32))
    rounded = operator("FLOOR", [x], Output("float32", (2,), name="y"))
    model = write_model([x], [operator(name, [rounded], Output("float32", (2,), name="y")) for name in ("NEG", "ABS")])
    predict(model, "1,2", Options(layers=layers)).save(tmp_path / "saved.npz")
    result = compare(model, "-1,-2", against=tmp_path / "saved.npz")
    assert {name: output.differs for name, output in result.outputs.items()} == {"0:y": True, "1:y": False}


def test_default_baseline_is_the_reference_back_end(monkeypatch):
    backends = record_backends(monkeypatch)
    compare(make_echo_model((2,)))
    assert set(backends) == {"native", "reference"}


def make_offset_model(*layers):
    """Return a model with an output for each (name, offset) in `layers`, which is the input plus the offset."""
    x = Input(np.zeros(4, np.float32))
    sums = [operator("ADD", [x, np.float32(offset)], Output("float32", (4,), name=name)) for name, offset in layers]
    return write_model([x], sums)


@pytest.mark.parametrize(("inputs", "differs"), [("1000,1,1,1", False), ("1,1,1,1", True)])
def test_tolerance_is_relative_to_the_largest_value(inputs, differs):
    baseline = make_offset_model(("y", [0, 0, 0, 0]))
    difference = compare(make_offset_model(("y", [0, 0.01, 0, 0])), inputs, against=baseline).outputs["y"]
    assert (difference.differs, difference.share_unequal) == (differs, 0.25)


def test_layers_are_matched_by_name_before_order():
    layers = [("a", [1] * 4), ("b", [2] * 4)]
    result = compare(make_offset_model(*layers), against=make_offset_model(*reversed(layers)))
    assert [layer.accumulated.differs for layer in result.layers] == [False, False]


def test_bench_gives_litert_the_same_thread_count(monkeypatch):
    litert, thread_counts = import_litert(), []
    interpreter_class = litert.Interpreter

    def make_interpreter(**options):
        thread_counts.append(options["num_threads"])
        return interpreter_class(**options)

    monkeypatch.setattr(litert, "Interpreter", make_interpreter)
    assert run_cli_json("bench", DEMO_MODEL, "--seconds", 0, "--threads", 2)["threads"] == 2
    assert thread_counts == [2]
