"""The instruction set that an emulated AArch64 Python selects. NNJIT_AARCH64_PYTHON names it, and CPU its processor."""

import os

import pytest

from support.processes import run_python

PYTHON = os.environ.get("NNJIT_AARCH64_PYTHON")
pytestmark = pytest.mark.skipif(not PYTHON, reason="needs NNJIT_AARCH64_PYTHON")

SCRIPT = """
    import numpy as np
    from nnjit import prims
    from nnjit.dispatch.host import detect_supported_targets
    from nnjit.ir import constant
    from support.native import check_function, create_model

    def multiply(x):
        return [prims.matmul(x, constant(x_values[::-1].copy()))]

    x_values = np.arange(16 * 64).astype(np.int8).reshape(16, 64)
    check_function(multiply, x_values)
    assembly = "".join(step.assembly for step in create_model(multiply, x_values).compile().explain(x_values).steps)
    print(*detect_supported_targets(), "|", *(name for name in ("sdot", "smmla") if name in assembly))
"""


@pytest.fixture
def isa():
    """Replaces this directory's fixture, since the interpreter itself is emulated."""


@pytest.mark.parametrize(
    ("processor", "expected"),
    [
        ("cortex-a72", "neon generic |"),
        ("cortex-a76", "dotprod neon generic | sdot"),
        ("neoverse-n2", "i8mm dotprod neon generic | smmla"),
    ],
)
def test_the_best_kernels_that_a_processor_has_are_used(processor, expected):
    assert run_python(SCRIPT, python=PYTHON, CPU=processor).strip() == expected
