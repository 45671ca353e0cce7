"""Compares nnjit's Interpreter with LiteRT's."""

import pytest

from nnjit.litert import Interpreter
from support import (
    create_litert_interpreter,
)
from support.compare import assert_deep_equal


@pytest.fixture
def compare_with_litert(backend):
    """Call `run_scenario` on nnjit's and LiteRT's interpreter for `model`, and compare the return values."""

    def compare(model, run_scenario, allocate=True, **arguments):
        results = []
        for interpreter in (
            Interpreter(model_content=model, backend=backend, **arguments),
            create_litert_interpreter(model, **arguments),
        ):
            if allocate:
                interpreter.allocate_tensors()
            results.append(run_scenario(interpreter))
        assert_deep_equal(*results)
        return results[0]

    return compare
