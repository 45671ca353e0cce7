"""Rewrites that remove copies or shorten float expressions, and keep the results."""

import itertools

import numpy as np
import pytest

from nnjit import prims
from nnjit.ir import INT32, UINT8
from nnjit.ops import activations
from support import random
from support.compare import assert_same
from support.native import check_function, create_model, force_tiling_and_threading


def list_steps(function, *arrays):
    return create_model(function, *arrays).compile(threads=1).explain(*arrays).steps


def test_a_split_that_is_concatenated_again_is_not_copied():
    def function(x):
        squares = x * x
        first, second = (prims.slice_axis(squares, 3, start, start + 8) for start in (0, 8))
        return [prims.concatenate([first, second, second + 1], 3)]

    x = random((1, 5, 7, 16))
    check_function(function, x)
    assert [step.kernel for step in list_steps(function, x)] == ["elementwise"] * 2


@pytest.mark.parametrize(("axis", "copy_count"), [(0, 0), (1, 2)])
def test_a_reinterpreted_tensor_is_computed_in_a_contiguous_destination(axis, copy_count):
    def function(x):
        return [prims.concatenate([prims.reinterpret(y, UINT8, (5, 28)) for y in (x * x, -x)], axis)]

    x = random((5, 7))
    check_function(function, x)
    assert [step.kernel for step in list_steps(function, x)].count("copy") == copy_count


@pytest.mark.parametrize("dynamic_axes", [(), (1, 2)])
@pytest.mark.parametrize(("fill", "copy_count"), [(0.0, 0), (-0.0, 1)])
def test_pads_with_one_fill_value_share_a_buffer(fill, copy_count, dynamic_axes):
    def function(x):
        squares = x * x
        image = prims.pad(squares, [(0, 0), (1, 2), (2, 1), (0, 0)])
        pooled = prims.window_reduce(image, "add", (4, 4))
        return [pooled, -prims.pad(squares, [(0, 0), (0, 0), (0, 1), (1, 3)], fill)]

    x = random((1, 15, 17, 16))
    with force_tiling_and_threading():
        _, negated = check_function(function, x, threads=3, dynamic_axes=dynamic_axes, tolerance=1e-5)
    assert np.signbit(negated[..., 0]).all() != np.signbit(fill)
    assert [step.kernel for step in list_steps(function, x)].count("copy") == copy_count


@pytest.mark.parametrize("axis", range(3))
@pytest.mark.parametrize("dynamic_axes", [(), (3,)])
def test_only_adjacent_slices_are_rejoined(axis, dynamic_axes):
    def function(x):
        parts = [prims.slice_axis(x, axis, start, start + count) for start, count in ((0, 1), (1, 1), (2, 2), (3, 1))]
        return [prims.concatenate(list(triple), axis) for triple in itertools.product(parts, repeat=3)]

    check_function(function, random((4, 4, 4, 3)), dynamic_axes=dynamic_axes)


def test_elu_is_accurate_without_the_general_exponential(isa):
    magnitudes = np.concatenate([np.geomspace(1e-30, 3e38, 500), np.linspace(0, 20, 2001), [np.inf, np.nan]])
    x = np.concatenate([magnitudes, -magnitudes]).astype("float32")

    def function(x):
        return [activations.elu(x)]

    (result,) = create_model(function, x).compile().run(x)
    expected = np.where(x < 0, np.expm1(np.minimum(x, 0), dtype="float64"), x)
    np.testing.assert_allclose(result, expected, rtol=0, atol=2.5e-7)
    assert "exp(" not in str(list_steps(function, x)[0].code[0][0].expr)


def test_silu_is_accurate_with_one_division_and_no_product(isa):
    magnitudes = np.concatenate([np.geomspace(1e-30, 3e38, 500), np.linspace(0, 100, 4001), [np.inf, np.nan]])
    x = np.concatenate([magnitudes, -magnitudes]).astype("float32")

    def function(x):
        return [x * prims.logistic(x)]

    (result,) = create_model(function, x).compile().run(x)
    with np.errstate(all="ignore"):
        expected = x / (1 + np.exp(-x, dtype="float64"))
    np.testing.assert_allclose(result, expected, rtol=2e-6, atol=1e-36)
    assert not {"mul", "logistic"} & {node.op for node in list_steps(function, x)[0].code[0][0].expr.list_nodes()}


@pytest.mark.parametrize("bound", [100, 2**15, 2**21 - 1, 2**23])
def test_rounding_to_a_bounded_integer_at_every_kind_of_tie(bound, isa):
    halves = np.concatenate([np.arange(300), np.geomspace(300, 2**25, 400).round(), 2 * bound + np.arange(-9, 9)]) / 2
    bits = halves.astype("float32").view("int32") + np.arange(-2, 3, dtype="int32")[:, None]
    magnitudes = np.append(abs(bits).view("float32"), np.float32([3e38, np.inf, np.nan]))

    def function(x):
        return [prims.clamp(prims.round_away(x).cast(INT32), -bound, bound)]

    check_function(function, x := np.concatenate([magnitudes, -magnitudes]))
    if isa == "avx2":
        assert ("BoundedRound" in str(list_steps(function, x)[0].code[0][0].expr)) == (bound < 2**21)


@pytest.mark.parametrize("length", [1, 3, 8, 21, 300])
@pytest.mark.parametrize("other_shape", [(2, 3, 5, -1), (2, 3, 5, 1), (-1,), ()])
@pytest.mark.parametrize("combine", ["add", "max"])
def test_short_arithmetic_is_computed_inside_a_reduction(length, other_shape, combine, isa):
    arrays = random((2, 3, 5, length)), random([length if size < 0 else size for size in other_shape], seed=1)

    def function(x, other):
        return [prims.reduce((x - other) * (x - other), combine, -1)]

    with force_tiling_and_threading():
        check_function(function, *arrays, threads=3, tolerance=1e-4)
    if length > 1:
        assert [step.kernel for step in list_steps(function, *arrays)] == ["reduce"]


@pytest.mark.parametrize("shape", [(1, 30, 33, 21), (3, 9, 5, 75)])
@pytest.mark.parametrize("combine", ["add", "max"])
def test_short_arithmetic_is_computed_inside_a_global_pool(shape, combine, isa):
    def function(x, y):
        return [prims.reduce(x * prims.slice_axis(y, 3, 1, None), combine, (1, 2))]

    arrays = random(shape), random((*shape[:3], shape[3] + 1), seed=1)
    with force_tiling_and_threading():
        check_function(function, *arrays, threads=3, dynamic_axes=(0, 1), tolerance=1e-4)
    assert [step.kernel for step in list_steps(function, *arrays)] == ["reduce"]


@pytest.mark.parametrize("axis", range(4))
def test_a_fused_reduction_of_a_dynamic_slice(axis):
    def function(x):
        part = prims.slice_axis(x, axis, 1, x.shape[axis])
        return [prims.reduce(part * prims.reduce(part, "max", -1), "add", -1)]

    model = create_model(function, random((3, 4, 5, 6)), dynamic_axes=range(4))
    compiled, reference = model.compile(), model.compile(backend="reference")
    for shape in [(3, 4, 5, 6), (2, 2, 2, 2), (2, 3, 9, 270), (4, 2, 3, 1 + (axis == 3))]:
        assert_same(compiled.run(x := random(shape)), reference.run(x), tolerance=1e-4)
