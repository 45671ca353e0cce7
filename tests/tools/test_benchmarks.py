"""The benchmarks keep working."""

from xml.etree import ElementTree

import numpy as np
import pytest
from benchmarks.cases import SIZES, get_all_cases
from benchmarks.divergence import compute_divergence
from benchmarks.language_models import measure_language_model, render_language_model_table, summarize_language_models
from benchmarks.models import summarize_speedups
from benchmarks.operators import build_case_model, measure_case
from benchmarks.report import LITERT, OPENVINO, ModelResult, render_chart, render_table
from benchmarks.runtimes import INTERFACES
from benchmarks.synthetic_decoder import Architecture, write_decoder

RESULTS = [
    ModelResult("a<b", True, {LITERT: 0.009, "api": 0.001, OPENVINO: 0.018}, {}),
    ModelResult("c", False, {LITERT: 0.002, "api": 0.004}, {OPENVINO: "incorrect results"}),
]


def test_litert_runs_every_case():
    assert all(build_case_model(case, SIZES[0])[0] for case in get_all_cases())


def test_case_is_timed_through_each_interface():
    line = measure_case("first", *build_case_model(get_all_cases()[0], SIZES[0]), list(INTERFACES), 0.001)
    assert line.nnjit_seconds.keys() == INTERFACES.keys()
    assert line.min_speedup > 0


def test_report():
    *_, first, second = (
        [cell.strip() for cell in line.split("|")[1:-1]] for line in render_table(RESULTS, ["api"]).splitlines()
    )
    assert first == ["a<b", "9.00", "1.00 (9.00x)", "18.0 (0.50x)"]
    assert second == ["c", "2.00", "4.00 (0.50x)", "incorrect results"]
    chart = render_chart({"Small": RESULTS[:1], "None": [], "Large": RESULTS[1:]}, "api", 1, "CPU <1>")
    texts = set(ElementTree.fromstring(chart).itertext())
    assert {"a<b", "9.00", "0.50", "Small", "Large", "CPU <1>"} <= texts and "None" not in texts


def test_speedup_is_capped_in_mean():
    assert [round(ratio, 2) for _, ratio, _ in summarize_speedups(RESULTS, ["api"])] == [4, 0.5, 0.5, 18]


def test_synthetic_decoder_gives_litert_logits_and_is_measured(tmp_path):
    architecture = Architecture(2, 128, 256, 1, 1000, cache_length=64, prefill_length=8)
    path = tmp_path / "tiny_int4.tflite"
    assert write_decoder(path, architecture) == 1000 * 128 + 2 * 128 * (384 + 768)
    result = measure_language_model(path, threads=1, round_count=1)  # it exits if the logits differ
    assert [target for _, _, target in summarize_language_models([result], threads=1)] == [1.5, 3, 1.5, 1]
    assert len(render_language_model_table([result]).splitlines()) == 4


def test_divergence_of_known_distributions():
    divergence = compute_divergence(np.log([0.5, 0.5]) + 7, np.log([0.25, 0.75]))
    assert divergence == pytest.approx(0.5 * np.log(2) + 0.5 * np.log(2 / 3))
