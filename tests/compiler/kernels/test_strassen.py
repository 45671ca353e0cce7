"""Strassen's algorithm gives the sums of the plain product."""

import numpy as np
import pytest

from nnjit import prims
from nnjit.compiler import strassen_sizes
from nnjit.compiler.cpu.kernels.gemm import strassen_lowering
from nnjit.compiler.cpu.kernels.gemm.packed_lowering import PackedGemmLowering
from nnjit.compiler.cpu.kernels.gemm.strassen_kernel import StrassenKernel
from nnjit.ir import constant
from support import random
from support.native import create_model, force_tiling_and_threading
from support.x86_emulation import list_runnable_isas

pytestmark = pytest.mark.parametrize("isa", [name for name in list_runnable_isas() if name == "avx2"], indirect=True)


@pytest.fixture(autouse=True)
def _allow_small_products(isa, monkeypatch):
    for name, limit in {"MIN_ROWS": 8, "_MIN_SIDE": 32, "_MIN_WEIGHT_COUNT": 1}.items():
        monkeypatch.setattr(strassen_sizes, name, limit)
    for name, limit in {"_MIN_CHUNK_ROWS": 24, "_CHUNK_BYTES": 0}.items():
        monkeypatch.setattr(strassen_lowering, name, limit)


def has_strassen_kernel(compiled, x):
    return any(isinstance(kernel, StrassenKernel) for step in compiled.explain(x).steps for kernel in step.code[0])


@pytest.mark.parametrize(
    ("shape", "output_count", "stride"),
    [((1, 9, 7, 64), 64, 1), ((2, 9, 11, 104), 93, 2), ((1, 1, 61, 520), 256, 1)],
)
def test_byte_products_are_exact(shape, output_count, stride):
    x, weights = random(shape, "int8"), random((output_count, 1, 1, shape[3]), "int8", seed=1)
    x[0, 0], weights[::5] = -128, -128

    def build(x):
        sums = prims.convolution(x, constant(weights), (stride, stride), zero_point=5)
        return [sums + prims.slice_axes(x, slice(None), *[slice(None, None, stride)] * 2, slice(1)).cast(sums.dtype)]

    pixels = x[:, ::stride, ::stride].astype(int)
    expected = (pixels - 5) @ weights[:, 0, 0].T.astype(int) + pixels[..., :1]
    model = create_model(build, x)
    compiled = model.compile(threads=1)
    assert has_strassen_kernel(compiled, x)
    np.testing.assert_array_equal(compiled.run(x)[0], expected)
    with force_tiling_and_threading():
        np.testing.assert_array_equal(model.compile(threads=2).run(x)[0], expected)


def test_any_row_count_is_exact():
    weights = random((32, 1, 1, 64), "int8", seed=1)
    model = create_model(
        lambda x: [prims.convolution(x, constant(weights))], random((1, 1, 30, 64), "int8"), dynamic_axes=[2]
    )
    compiled = model.compile(threads=1)
    for row_count in range(1, 52):
        x = random((1, 1, row_count, 64), "int8")
        np.testing.assert_array_equal(compiled.run(x)[0], x.astype(int) @ weights[:, 0, 0].T.astype(int))
    assert has_strassen_kernel(compiled, x)


@pytest.mark.parametrize(("weight_limit", "is_used"), [(127, True), (32767, False)])
def test_sums_that_exceed_int16_use_the_plain_product(weight_limit, is_used):
    weights = random((32, 1, 1, 64), "int8", seed=1).astype("int16")
    weights[3, 0, 0, [1, 33]] = weight_limit
    x = random((1, 1, 70, 64), "int16") // 4
    x[0, 0, 30, [2, 34]] = 32767  # only in the second chunk of rows
    model = create_model(lambda x: [prims.convolution(x, constant(weights))], x)
    compiled = model.compile(threads=1)
    assert has_strassen_kernel(compiled, x) == is_used
    np.testing.assert_array_equal(compiled.run(x)[0], x.astype(int) @ weights[:, 0, 0].T.astype(int))


def test_relaxed_rows_with_one_large_element_do_not_need_the_plain_product(monkeypatch):
    monkeypatch.setattr(PackedGemmLowering, "emit_product", lambda *arguments, **keywords: None)
    x, weights = random((48, 512), low=-1, high=1), random((192, 512), low=-1, high=1, seed=1)
    x[:, [5, 5 + 256]] = 80, 8  # one of the sums adds these two
    compiled = create_model(lambda x: [prims.matmul(x, constant(weights))], x).compile(precision="relaxed", threads=1)
    assert has_strassen_kernel(compiled, x)
    np.testing.assert_allclose(compiled.run(x)[0], x @ weights.T, atol=0.1)
