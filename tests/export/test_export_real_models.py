"""Published models, exported and run from C."""

import re

import numpy as np
import pytest
from benchmarks import export as benchmark
from benchmarks import targets
from benchmarks.new_sizes import load_graph
from benchmarks.samples import Sample
from export_support import (
    AARCH64,
    SOURCES,
    STRICT_FLAGS,
    assert_equal_arrays,
    build_client,
    export_model,
    require_programs,
    run_client,
    run_program,
)

import nnjit
from support import random

QEMU_CPUS = [None, "cortex-a76"]


def export_and_build(model, directory, qemu_cpu):
    options = {"target": AARCH64, "cpu": qemu_cpu} if qemu_cpu else {}
    export_model(model, directory, threads=2, shared=False, **options)
    return build_client(directory, is_aarch64=bool(qemu_cpu))


@pytest.mark.parametrize("qemu_cpu", QEMU_CPUS)
@pytest.mark.parametrize("name", ["kws_dscnn_int8", "wakeword_okay_nabu_int8"])
def test_quantised_models_give_the_bytes_of_the_jit(shared, tmp_path, name, qemu_cpu):
    model = nnjit.load(shared / "models" / f"{name}.tflite")
    (info,), compiled = model.inputs, model.compile()
    shapes = [tuple(batch_size if size is None else size for size in info.shape) for batch_size in (1, 3, 2, 1)]
    requests = [[random(shape, info.dtype, seed=seed)] for seed, shape in enumerate(shapes)]
    client = export_and_build(model, tmp_path, qemu_cpu)
    results = run_client(client, requests, [x.dtype for x in model.outputs], qemu_cpu)
    for inputs, outputs in zip(requests, results, strict=True):
        assert_equal_arrays(outputs, compiled.run(*inputs))


def test_keyword_spotter_is_small_and_the_benchmark_measures_it(shared, tmp_path):
    require_programs("cc", "strip")
    assert all(benchmark.measure_seconds(Sample(shared / "models/kws_dscnn_int8.tflite"), tmp_path, 1, 0) > 0)
    assert benchmark.measure_stripped_bytes(tmp_path) < targets.MAX_EXPORT_LIBRARY_BYTES
    assert 0 < benchmark.measure_peak_megabytes(tmp_path) < targets.MAX_EXPORT_PEAK_MEGABYTES


def test_program_in_the_manual(shared, tmp_path):
    (source,) = re.findall(r"```c\n(.*?)```", (SOURCES.parents[1] / "docs/export.md").read_text(), re.DOTALL)
    export_model(shared / "models/mobilenet_v2_224_int8.tflite", tmp_path, "classifier")
    (tmp_path / "main.c").write_text(source)
    run_program("cc", *STRICT_FLAGS, "main.c", "-L.", "-lclassifier", "-Wl,-rpath,$ORIGIN", "-o", "main", cwd=tmp_path)
    run_program(tmp_path / "main")


@pytest.mark.parametrize("qemu_cpu", QEMU_CPUS)
def test_mask_rcnn_gives_its_detections_on_every_image_size(shared, tmp_path, qemu_cpu):
    directory = shared / "nnapi/maskrcnn2go"
    runs = [np.load(path) for path in sorted(directory.glob("run_*.npz"))]
    requests, expected = ([[run[f"{side}_{n}"] for n in range(4)] for run in runs] for side in ("input", "output"))
    client = export_and_build(load_graph(directory), tmp_path, qemu_cpu)
    results = run_client(client, requests, [x.dtype for x in expected[0]], qemu_cpu)
    assert len(results) == 4
    for outputs, stored_outputs in zip(results, expected, strict=True):
        for output, stored in zip(outputs, stored_outputs, strict=True):
            np.testing.assert_allclose(output, stored, rtol=5 * 2.0**-23, atol=1e-5, strict=True)
