"""StableHLO's operators that move or create elements."""

import numpy as np
import pytest
import specification
from stablehlo_models import check_stablehlo, make_model

import nnjit
from support import Constant, Input, Output, assert_same, random, run_litert, run_nnjit


@pytest.mark.parametrize("type", ["float16", "int64", "bool", "complex64"])
def test_views(backend, type):
    x = random((2, 1, 6), type)
    check_stablehlo("RESHAPE", [x], [x.reshape(4, 3)], backend)
    check_stablehlo("TRANSPOSE", [x], [x.transpose(2, 0, 1)], backend, permutation=[2, 0, 1])
    check_stablehlo("CONCATENATE", [x, x[:, :, :2]], [np.concatenate([x, x[:, :, :2]], 2)], backend, dimension=2)
    ranges = {"start_indices": [1, 0, 1], "limit_indices": [2, 1, 6], "strides": [1, 3, 2]}
    check_stablehlo("SLICE", [x], [x[1:, :, 1::2]], backend, **ranges)
    expected = np.broadcast_to(x.transpose(2, 1, 0)[:, None], (6, 5, 3, 2))
    check_stablehlo("BROADCAST_IN_DIM", [x], [expected], backend, broadcast_dimensions=[3, 2, 0])


def test_dynamic_sizes_follow_the_input(backend):
    x, declared = random((5, 6)), Input(random((1, 6)), signature=[-1, 6])
    model, _ = make_model("RESHAPE", [declared], [Output("float32", (1, 2, 3), signature=[-1, 2, 3])])
    assert_same(run_nnjit(model, [x], backend), [x.reshape(5, 2, 3)])
    output = Output("float32", (2, 1, 6), signature=[2, -1, 6])
    model, _ = make_model("BROADCAST_IN_DIM", [declared], [output], broadcast_dimensions=[1, 2])
    assert_same(run_nnjit(model, [x], backend), [np.stack([x, x])])


@pytest.mark.parametrize(("type", "axis"), [("float16", 0), ("int32", 1), ("uint8", 2)])
def test_iota(backend, type, axis):
    check_stablehlo("IOTA", [], [np.indices((2, 3, 4), type)[axis]], backend, iota_dimension=axis)


@pytest.mark.parametrize("seed", range(24))
def test_pad(backend, seed):
    generator = np.random.default_rng(seed)
    shape = tuple(generator.integers(0 if seed % 6 == 0 else 1, 6, 1 + seed % 3).tolist())
    x, fill = (random(sizes, ["float32", "int8"][seed % 2]) for sizes in (shape, ()))
    interior, low, high = (generator.integers(*bounds, x.ndim) for bounds in [(0, 3), (-3, 4), (-2, 4)])
    high = np.maximum(high, -(low + shape + np.maximum(np.subtract(shape, 1), 0) * interior))
    expected = specification.pad(x, fill, low, high, interior)
    options = {"edge_padding_low": low, "edge_padding_high": high, "interior_padding": interior}
    check_stablehlo(
        "PAD", [x, fill], [expected], backend, should_check_litert=bool(x.size and expected.size), **options
    )


def test_pad_does_not_materialize_what_it_crops(backend):
    options = {"edge_padding_low": [-(2**40)], "edge_padding_high": [1 - 2**40], "interior_padding": [2**40 - 1]}
    check_stablehlo("PAD", [np.array([1, 2, 3], "i"), np.int32(9)], [np.array([2, 9], "i")], backend, **options)


@pytest.mark.parametrize("tensor", [Input, Constant])
@pytest.mark.parametrize(
    ("starts", "clamped", "type"),
    [([1, 2, 0], [1, 2, 0], "int32"), ([-5, 99, 1], [0, 3, 0], "int64"), ([2**64 - 1, 0, 0], [2, 0, 0], "uint64")],
)
def test_dynamic_slices_clamp_their_start(backend, tensor, starts, clamped, type):
    x, update, indices = random((4, 6, 5)), random((2, 3, 5)), [tensor(start, type) for start in starts]
    window = tuple(slice(start, start + size) for start, size in zip(clamped, update.shape, strict=True))
    check_stablehlo("DYNAMIC_SLICE", [x, *indices], [x[window]], backend, slice_sizes=update.shape)
    expected = x.copy()
    expected[window] = update
    check_stablehlo("DYNAMIC_UPDATE_SLICE", [x, update, *indices], [expected], backend)


@pytest.mark.parametrize("type", ["uint32", "int64"])
@pytest.mark.parametrize(("algorithm", "state_size"), [("DEFAULT", 2), ("PHILOX", 3), ("THREEFRY", 2)])
def test_random_bits_equal_litert(backend, algorithm, state_size, type):
    state = np.array([0x0123456789ABCDEF, 2**32 - 2, 2**63 + 5][:state_size], "uint64")
    model, arrays = make_model("RNG_BIT_GENERATOR", [state], [state, Output(type, (3, 7))], algorithm=algorithm)
    assert_same(run_nnjit(model, arrays, backend), run_litert(model, arrays))


def test_narrow_random_bits_are_the_same_byte_stream(backend):
    state = np.array([1, 2], "uint64")
    _, words = run_litert(*make_model("RNG_BIT_GENERATOR", [state], [state, Output("uint32", (3,))]))
    _, result = run_nnjit(*make_model("RNG_BIT_GENERATOR", [state], [state, Output("uint8", (11,))]), backend)
    np.testing.assert_array_equal(result, words.view("uint8")[:11])


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("TRANSPOSE", {"permutation": [0, 0]}, r"permutation \[0, 0\] must be distinct"),
        ("CONCATENATE", {"dimension": -1}, r"dimension \[-1\]"),
        ("SLICE", {"start_indices": [0, 0], "limit_indices": [2, 4], "strides": [1, 1]}, r"limit_indices \[2, 4\]"),
        ("SLICE", {"start_indices": [0, 0], "limit_indices": [2, 3], "strides": [1, 0]}, r"strides \[1, 0\]"),
        ("BROADCAST_IN_DIM", {"broadcast_dimensions": [1, 0]}, "broadcast"),
        ("DYNAMIC_SLICE", {"slice_sizes": [1, 1]}, "start_indices has 0 entries"),
    ],
)
def test_invalid_options_are_named(name, options, message):
    x = random((2, 3))
    with pytest.raises(nnjit.InvalidModelError, match=f"STABLEHLO_{name}.*{message}"):
        run_nnjit(*make_model(name, [x], [x], **options), "reference")
