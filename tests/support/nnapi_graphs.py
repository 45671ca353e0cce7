"""Small NNAPI models for tests, and a fixed sample of AOSP's vectors.

Each builder takes the class of model to build, so the same graphs can be made through the C functions.
"""

import gzip
import json
import re
from functools import cache

import numpy as np

from nnjit import nnapi


def add_constant(model, type, value, dims=(), **quantization):
    index = model.add_operand(type, dims, **quantization)
    model.set_operand_value(index, value)
    return index


def add_model_reference(model, other):
    index = model.add_operand("MODEL")
    model.set_operand_model(index, other)
    return index


def finish_model(model, inputs, outputs):
    model.identify_inputs_and_outputs(inputs, outputs)
    model.finish()
    return model


def add_arithmetic(model, operation, left, right, dims):
    """Add a float32 ADD, SUB or MUL, and return its result."""
    result = model.add_operand("TENSOR_FLOAT32", dims)
    model.add_operation(operation, [left, right, add_constant(model, "INT32", np.int32(0))], [result])
    return result


def build_binary_model(operation="ADD", dims=(4,), make=nnapi.Model):
    model = make()
    left, right = (model.add_operand("TENSOR_FLOAT32", dims) for _ in range(2))
    return finish_model(model, [left, right], [add_arithmetic(model, operation, left, right, dims)])


def build_counting_loop(make=nnapi.Model):
    """Build a model of (count, step, limit) that returns `count` after `while count < limit: count += step`."""

    def create_model_with_inputs():
        model = make()
        return model, [model.add_operand("TENSOR_FLOAT32", [1]) for _ in range(3)]

    condition, (count, step, limit) = create_model_with_inputs()
    is_less = condition.add_operand("TENSOR_BOOL8", [1])
    condition.add_operation("LESS", [count, limit], [is_less])
    finish_model(condition, [count, step, limit], [is_less])

    body, (count, step, limit) = create_model_with_inputs()
    finish_model(body, [count, step, limit], [add_arithmetic(body, "ADD", count, step, [1])])

    model, inputs = create_model_with_inputs()
    result = model.add_operand("TENSOR_FLOAT32", [1])
    model.add_operation(
        "WHILE", [add_model_reference(model, condition), add_model_reference(model, body), *inputs], [result]
    )
    return finish_model(model, inputs, [result])


def make_float_inputs(*numbers):
    """Return one array of shape [1] for each of `numbers`."""
    return [np.array([number], np.float32) for number in numbers]


@cache
def _read_sampled_lines(shared, every):
    seen, lines, position = set(), [], 0
    for path in sorted(shared.glob("nnapi/vectors/*/*.jsonl.gz")):
        for line in gzip.decompress(path.read_bytes()).splitlines():
            operations = set(re.findall(rb'"type": ?"(\w+)", ?"inputs"', line))
            must_fail = re.search(rb'"expect_failure": ?true', line)
            is_new = not must_fail and not operations <= seen
            if is_new or (every and position % every == 0):
                lines.append(line)
            if is_new:
                seen |= operations
            position += 1
    assert len(seen) == len(nnapi.OperationType)
    return lines


def sample_vectors(shared, every=None):
    """Return the first case of each operation, and one in `every` of all cases."""
    return [json.loads(line) for line in _read_sampled_lines(shared, every)]


def collect_failures(check, cases):
    """Return the error of each case on which `check` fails, by case name."""
    errors = {}
    for case in cases:
        try:
            check(case)
        except Exception as error:
            errors[case["name"]] = error
    return errors
