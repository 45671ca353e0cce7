"""Quantises Winograd's transformed weights for relaxed precision, in blocks that keep the error within float16's."""

import numpy as np

from nnjit import prims
from nnjit.compiler.cpu.kernels.winograd.algorithms import F2, Algorithm2d, TransformWeights
from nnjit.compiler.cpu.lowering import LoweringContext
from nnjit.compiler.int16_weights import WeightBlock, quantize_weights
from nnjit.ir import FLOAT64, Value, apply
from nnjit.prims.int16_rows import MAX_INT16

INT16_ALGORITHM = Algorithm2d(F2, F2)  # larger tiles amplify the rounding error too much

# The error's variance is proportional to a block's depth times the sum of `_measure_coherence` and _BASE_VARIANCE.
_BASE_VARIANCE, _MAX_VARIANCE = 1.2, 600
_MIN_DEPTH, _MAX_DEPTH = 96, 256  # shorter blocks are no faster than float32


def quantize_transformed_weights(weights: Value, context: LoweringContext) -> list[WeightBlock] | None:
    """Return blocks with one row for each output and product, or None if the weights should stay in float32."""
    coherence = context.weights.get_or_compute(("coherence", weights.constant_key), lambda: _measure_coherence(weights))
    if not (max_depth := _MAX_VARIANCE / (coherence + _BASE_VARIANCE)) >= _MIN_DEPTH:
        return None
    rows = prims.reshape(apply(TransformWeights(INT16_ALGORITHM), weights), (-1, 1, 1, weights.shape[3]))
    return quantize_weights(rows, min(int(max_depth), _MAX_DEPTH), MAX_INT16, context.weights)


def _measure_coherence(weights: Value) -> float:
    """Return about 1 for independent taps, and up to 9 for constant or alternating ones. It is NaN for zeros.

    On a matching image, such taps put all the energy into one of the four central products, which every output sums.
    """
    taps, patterns = weights.read().astype(FLOAT64), np.array([[1, 1, 1], [1, -1, 1]])
    responses = np.einsum("ai,bj,oijc->aboc", patterns, patterns, taps, optimize=True)
    with np.errstate(invalid="ignore"):
        return float(np.square(responses).sum((2, 3)).max() / np.square(taps).sum())
