"""The fixed-point functions against the real ones. Their exact bits are tested through the operators that use them."""

import numpy as np
import pytest

from nnjit.ir import constant
from nnjit.ops import fixed_point

POSITIVE = np.unique(np.geomspace(1, 2**31 - 1, 5000).astype("int32"))


@pytest.mark.parametrize("integer_bits", [0, 3, 6])
@pytest.mark.parametrize(("dtype", "tolerance"), [("int16", 4e-4), ("int32", 3e-7)])
def test_sigmoids_and_exp(dtype, tolerance, integer_bits):
    info = np.iinfo(dtype)
    raw = np.linspace(info.min, info.max, 2**16).astype(dtype)
    real, one = raw * 2.0 ** (integer_bits + 1 - info.bits), -float(info.min)
    for function, inputs, exact in [
        (fixed_point.tanh, raw, np.tanh(real)),
        (fixed_point.logistic, raw, 1 / (1 + np.exp(-real))),
        (fixed_point.exp_of_negative, raw[raw <= 0], np.exp(real[raw <= 0])),
    ]:
        np.testing.assert_allclose(function(constant(inputs), integer_bits).read() / one, exact, rtol=0, atol=tolerance)


def test_inverse_sqrt():
    multiplier, shift = (part.read() for part in fixed_point.inverse_sqrt(constant(POSITIVE)))
    np.testing.assert_allclose(np.ldexp(multiplier, shift - 31), POSITIVE**-0.5, rtol=2e-6)


def test_reciprocal():
    fraction = fixed_point.reciprocal(constant(POSITIVE)).read()
    np.testing.assert_allclose(np.ldexp(fraction, -30 - np.frexp(POSITIVE)[1]), 1 / POSITIVE, rtol=1e-8)


def test_log():
    raw = POSITIVE[POSITIVE >= 2**19]
    np.testing.assert_allclose(fixed_point.log(constant(raw), 12, 5).read() / 2**26, np.log(raw / 2**19), atol=1e-7)


def test_product_that_overflows_int16_saturates():
    assert fixed_point.multiply(constant(-32768, "int16"), -32768).read() == 32767
