"""The variants of the NEON attention kernel."""

import pytest

from compiler.kernels.test_attention import attend, make_causal_mask, make_inputs
from nnjit import prims
from support.native import check_function

pytestmark = pytest.mark.parametrize("isa", ["neon"], indirect=True)  # the later levels add no float32 instruction


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("sizes", [(1, 5, 1, 1), (3, 130, 7, 5), (25, 3, 16, 13), (37, 251, 6, 32), (2, 126, 64, 64)])
def test_every_remainder_and_layout(sizes, is_transposed, compilations):
    def attend_with_mask(queries, keys, values, mask):
        caches = [prims.move_axis(x, 2, 3) if is_transposed else x for x in (keys, values)]
        return [attend(queries, *caches, lambda scores: scores + mask)]

    queries, *caches = make_inputs(*sizes)
    caches = [x.mT.copy() if is_transposed else x for x in caches]
    mask = make_causal_mask(*sizes[:2], max(0, sizes[1] - sizes[0]), -1e30)
    check_function(attend_with_mask, queries, *caches, mask, threads=2, tolerance=2e-5)
    assert "attention" in str(compilations[0].graph).lower()


def test_dynamic_lengths():
    check_function(lambda *values: [attend(*values)], *make_inputs(19, 133), dynamic_axes=[2], tolerance=2e-5)
