"""Variable tensors and resource variables in nnjit's Interpreter, compared with LiteRT's."""

import litert_models as models
import numpy as np
import pytest

from support import (
    Input,
    Output,
    Subgraph,
    Variable,
    assert_same,
    make_variable_handle,
    operator,
    random,
    write_model,
)
from support.compare import assert_deep_equal, invoke


def test_resize_variable_tensor(compare_with_litert):
    def run_scenario(interpreter):
        observed = []
        for batch in (2, 5, 2):
            interpreter.resize_tensor_input(0, [batch, 3])
            interpreter.resize_tensor_input(4, [batch, 4])
            interpreter.allocate_tensors()
            interpreter.reset_all_variables()
            observed += [invoke(interpreter, [random((batch, 3))]) for _ in range(2)] + [interpreter.get_tensor(4)]
        return observed

    compare_with_litert(models.build_rnn(), run_scenario)


def test_variable_tensors(compare_with_litert):
    def run_scenario(interpreter):
        x = [random((2, 3))]
        observed = [invoke(interpreter, x), invoke(interpreter, x), interpreter.get_tensor(4)]
        interpreter.allocate_tensors()
        observed.append(invoke(interpreter, x))
        interpreter.reset_all_variables()
        observed.append(invoke(interpreter, x))
        interpreter.set_tensor(4, random((2, 4)))
        return observed, invoke(interpreter, x)

    compare_with_litert(models.build_rnn(), run_scenario)


@pytest.mark.parametrize("model", [models.build_rnn, models.build_shared_variable_model])
def test_cached_model_starts_with_initial_state(compare_with_litert, model):
    def run_scenario(interpreter):
        x = [random(tuple(interpreter.get_input_details()[0]["shape"].tolist()))]
        return [invoke(interpreter, x) for _ in range(3)]

    assert_deep_equal(compare_with_litert(model(), run_scenario), compare_with_litert(model(), run_scenario))


def test_signatures_share_variables(compare_with_litert):
    def run_scenario(interpreter):
        add, scaled = map(interpreter.get_signature_runner, ["add", "scaled"])
        observed = [add(amount=random((2,), seed=n)) for n in range(2)]
        interpreter.reset_all_variables()
        return observed, scaled(factor=random((3, 1))), scaled.get_input_details(), scaled.get_output_details()

    compare_with_litert(models.build_shared_variable_model(), run_scenario, allocate=False)


def test_reset_all_variables_keeps_resource_variables(compare_with_litert):
    x = Input(random((2, 3)))
    weights = [random((4, 3)), random((4, 4)), random((4,))]
    hidden = operator("RNN", [x, *weights, Variable("float32", (2, 4))], Output("float32", (2, 4)))

    initializer = Subgraph(
        [], [], [operator("ASSIGN_VARIABLE", [make_variable_handle(), np.ones((2, 4), np.float32)], [])]
    )
    call_once = operator("CALL_ONCE", [], [], init_subgraph_index=initializer)
    stored = operator("READ_VARIABLE", [make_variable_handle()], Output("float32", (2, 4)))
    total = operator("ADD", [stored, hidden], Output("float32", (2, 4)))
    model = write_model([x], [total], [call_once, operator("ASSIGN_VARIABLE", [make_variable_handle(), total], [])])

    def run_scenario(interpreter):
        first_outputs = invoke(interpreter, [x.value])
        interpreter.reset_all_variables()
        return first_outputs, invoke(interpreter, [x.value])

    (first,), (second,) = compare_with_litert(model, run_scenario)
    assert_same([second], [2 * first - 1])


def test_set_variable_tensor_that_is_an_output(compare_with_litert):
    x, state = Input(random((2, 3))), Variable("float32", (2, 4))
    hidden = operator("RNN", [x, random((4, 3)), random((4, 4)), random((4,)), state], Output("float32", (2, 4)))

    def run_scenario(interpreter):
        invoke(interpreter, [x.value])
        interpreter.set_tensor(interpreter.get_output_details()[1]["index"], random((2, 4)))
        return invoke(interpreter, [x.value])

    compare_with_litert(write_model([x], [hidden, state]), run_scenario)


def test_preserve_all_tensors_of_stateful_model(compare_with_litert):
    def run_scenario(interpreter):
        (read,) = [details for details in interpreter._get_ops_details() if details["op_name"] == "READ_VARIABLE"]
        return [(invoke(interpreter, [random((1, 3))]), interpreter.get_tensor(read["outputs"][0])) for _ in range(2)]

    compare_with_litert(models.build_accumulator("ADD", (1, 3)), run_scenario, experimental_preserve_all_tensors=True)
