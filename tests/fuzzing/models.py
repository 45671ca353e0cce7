"""Random models for both front ends."""

from dataclasses import dataclass

import numpy as np

import nnjit
from fuzzing.operators import OPERATOR_DRAWS, OperatorCall, OperatorSampler
from nnjit import nnapi
from support import make_output_like
from support.compare import assert_same
from support.operations import add_operand
from support.writer import Constant, Input, Output, Subgraph, Tensor, operator, write_model

FLOAT_TOLERANCE = 2e-4
_MAX_ELEMENTS = 20_000
_MAX_FLOAT = 40

# The back ends may round the floats of the first kinds differently, and the second would magnify that.
_INEXACT = {"CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "TRANSPOSE_CONV_2D", "FULLY_CONNECTED", "BATCH_MATMUL"}
_INEXACT |= {"AVERAGE_POOL_2D", "MEAN", "SUM", "REDUCE_SUM", "L2_NORMALIZATION"}
_INEXACT |= {"LOGISTIC", "SOFTMAX", "TANH", "SIN", "EXP", "GELU"}
_NEEDS_EXACT = {"FLOOR", "QUANTIZE", "L2_NORMALIZATION"}


@dataclass(frozen=True)
class RandomModel:
    """Every tensor carries the value that it has on the reference back end. The first input is an NHWC image."""

    front_end: str
    calls: tuple[OperatorCall, ...]

    @property
    def inputs(self):
        written = {call.output for call in self.calls}
        inputs = [x for x in self._read_tensors if x not in written and not isinstance(x, Constant)]
        return sorted(inputs, key=lambda x: x.name != "image")

    @property
    def outputs(self):
        read_tensors = set(self._read_tensors)
        return [call.output for call in self.calls if call.output not in read_tensors]

    @property
    def _read_tensors(self):
        return list(dict.fromkeys(x for call in self.calls for x in call.inputs if isinstance(x, Tensor)))

    def _connect_operators(self):
        for tensor in self.inputs:
            tensor.producer = None
        for call in self.calls:
            operator(call.kind, call.inputs, call.output, **call.options)

    def write_tflite(self):
        self._connect_operators()
        return write_model(self.inputs, self.outputs)

    def load(self):
        if self.front_end == "tflite":
            return nnjit.load(self.write_tflite())
        model = nnapi.Model()
        indices = {tensor: add_operand(model, tensor) for tensor in self._read_tensors + self.outputs}
        for call in self.calls:
            inputs = [indices[x] if isinstance(x, Tensor) else add_operand(model, x) for x in call.inputs]
            model.add_operation(call.kind, inputs, [indices[call.output]])
        model.identify_inputs_and_outputs([indices[x] for x in self.inputs], [indices[x] for x in self.outputs])
        model.finish()
        return model

    def check(self, thread_count=1, **options):
        results = self.load().compile(thread_count, **options).run(*(x.value for x in self.inputs))
        assert_same(results, [x.value for x in self.outputs], tolerance=FLOAT_TOLERANCE)

    def write_loop(self):
        """Return a WHILE whose body runs this model and mirrors the image, so that odd iterations give its results.

        The inputs are the iteration count, this model's inputs, and the initial values of its outputs.
        """
        self._connect_operators()
        count, inputs = Input([0]), self.inputs
        conditions, parameters, results = (
            [_copy_tensor(x, tensor_class) for x in (count, *inputs, *self.outputs)]
            for tensor_class in (Input, Input, Output)
        )
        mirrored = operator("REVERSE_V2", [inputs[0], [0, 1, 2]], make_output_like(inputs[0]))
        condition = Subgraph(conditions, [operator("GREATER", [conditions[0], [0]], Output("bool"))])
        body = Subgraph(
            [count, *inputs, *parameters[1 + len(inputs) :]],
            [operator("SUB", [count, [1]], Output("int32")), mirrored, *inputs[1:], *self.outputs],
        )
        operator("WHILE", parameters, results, cond_subgraph_index=condition, body_subgraph_index=body)
        return write_model(parameters, results[1 + len(inputs) :])

    def __str__(self):
        names = {call.output: f"%{n} " for n, call in enumerate(self.calls)}

        def describe(x):
            return f"{names.get(x, '')}{type(x).__name__} {x.type}{list(x.shape)}" if isinstance(x, Tensor) else repr(x)

        lines = [
            f"{describe(x.output)} = {x.kind}({', '.join(map(describe, x.inputs))}) {x.options}" for x in self.calls
        ]
        return "\n".join([f"{self.front_end} model:", *lines])

    def _repr_pretty_(self, printer, _):
        printer.text(str(self))


def _copy_tensor(x, tensor_class):
    quantization = {"scale": x.scale, "zero_point": x.zero_point, "axis": x.axis}
    return Input(x.value, **quantization) if tensor_class is Input else Output(x.type, x.shape, **quantization)


def draw_model(sampler, front_ends=("tflite", "nnapi"), max_length=5, min_length=1):
    front_end = sampler.draw_choice(front_ends)
    sampler = OperatorSampler(sampler, front_end)
    dtype = sampler.draw_choice(["float32", "int8", "uint8", "int8" if sampler.is_nnapi else "int16"])
    sizes = sampler.draw_choice([1, 1, 2]), sampler.draw_integer(1, 17), sampler.draw_integer(1, 17)
    image = sampler.create_tensor((*sizes, sampler.draw_channel_count()), dtype, Input)
    image.name, sampler.tensors = "image", [image]
    calls, inexact_tensors = [], set()
    for _ in range(sampler.draw_integer(min_length, max_length)):
        # A tensor with one value throughout would hide the faults of all that follows it.
        varied = [x for x in sampler.tensors if x.value.min() != x.value.max()] or sampler.tensors
        x = sampler.draw_choice(varied) if sampler.draw_flag(0.2) else varied[-1]
        call = sampler.draw_choice(OPERATOR_DRAWS)(sampler, x)
        reads_inexact = not inexact_tensors.isdisjoint(call.inputs)
        if not (reads_inexact and call.kind in _NEEDS_EXACT) and _evaluate_call(front_end, call):
            calls.append(call)
            sampler.tensors.append(call.output)
            if call.output.type == "float32" and (reads_inexact or call.kind in _INEXACT):
                inexact_tensors.add(call.output)
    if not calls:
        calls.append(sampler.create_call("TRANSPOSE", [image, [0, 2, 1, 3]], make_output_like(image)))
        assert _evaluate_call(front_end, calls[0], max_elements=image.value.size)
    return RandomModel(front_end, tuple(calls))


def _evaluate_call(front_end, call, max_elements=_MAX_ELEMENTS):
    """Set the output's value and shape. Return False if the front end rejects the call, or the result is too large."""
    model = RandomModel(front_end, (call,))
    try:
        (value,) = model.load().compile(backend="reference").run(*(x.value for x in model.inputs))
    except nnjit.InvalidModelError, nnjit.UnsupportedError, nnjit.InputError:
        return False
    call.output.value, call.output.shape = value, value.shape
    return 0 < value.size <= max_elements and (value.dtype.kind != "f" or np.abs(value).max() <= _MAX_FLOAT)
