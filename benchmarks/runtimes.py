"""A runner factory for each runtime and interface. A runner takes input arrays and returns output arrays."""

import importlib.util
import statistics
import sys
from functools import partial

from ai_edge_litert import interpreter as litert

import nnjit
import nnjit.litert
from nnjit.tools.analysis.benchmark import time_interleaved


def _wrap_interpreter(interpreter, example_inputs):
    for detail, array in zip(interpreter.get_input_details(), example_inputs, strict=True):
        if tuple(detail["shape"]) != array.shape:
            interpreter.resize_tensor_input(detail["index"], array.shape)
    interpreter.allocate_tensors()
    inputs = [detail["index"] for detail in interpreter.get_input_details()]
    outputs = [detail["index"] for detail in interpreter.get_output_details()]

    def run(*arrays):
        for index, array in zip(inputs, arrays, strict=True):
            interpreter.set_tensor(index, array)
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in outputs]

    return run


def create_litert_runner(model, example_inputs, threads=1, kernels="AUTO", delegates=None):
    interpreter = litert.Interpreter(
        model_content=model,
        num_threads=threads,
        experimental_op_resolver_type=getattr(litert.OpResolverType, kernels),
        experimental_delegates=delegates,
    )
    return _wrap_interpreter(interpreter, example_inputs)


def create_api_runner(model, example_inputs, threads=1, precision="full"):
    return nnjit.load(model).compile(threads=threads, precision=precision).run


def create_interpreter_runner(model, example_inputs, threads=1, precision="full"):
    interpreter = nnjit.litert.Interpreter(model_content=model, num_threads=threads, precision=precision)
    return _wrap_interpreter(interpreter, example_inputs)


def create_delegate_runner(model, example_inputs, threads=1, precision="full"):
    delegates = [nnjit.litert.delegate(threads=threads, precision=precision)]
    return create_litert_runner(model, example_inputs, kernels="BUILTIN_WITHOUT_DEFAULT_DELEGATES", delegates=delegates)


INTERFACES = {"api": create_api_runner, "interpreter": create_interpreter_runner, "delegate": create_delegate_runner}


def has_openvino():
    return importlib.util.find_spec("openvino") is not None


def create_openvino_runner(path, example_inputs, threads=1):
    # Disable OpenVINO's telemetry: it skips reporting if this package cannot be imported.
    sys.modules["openvino_telemetry"] = None
    import openvino

    core = openvino.Core()
    model = core.read_model(path)
    model.reshape({index: list(array.shape) for index, array in enumerate(example_inputs)})
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads, "PERFORMANCE_HINT": "LATENCY"}
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda *arrays: request.infer(arrays, share_inputs=True).to_tuple()


def measure_median_seconds(runs, arrays, seconds):
    """Return the median time of each function in `runs`. Calls are interleaved for about `seconds` in total."""
    times = time_interleaved({name: partial(run, *arrays) for name, run in runs.items()}, seconds)
    return {name: statistics.median(durations) for name, durations in times.items()}
