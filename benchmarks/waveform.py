"""A model that subtracts the mean from a waveform of any length, and runners that resize it for each run."""

import re
from pathlib import Path

from ai_edge_litert import interpreter as litert

import nnjit
import nnjit.litert
from support import Input, Output, operator, random, write_model


def write_waveform_model():
    x = Input(random((1, 16)), signature=[1, -1])
    mean = operator("MEAN", [x, [1]], Output("float32", (1, 1)), keep_dims=True)
    return write_model([x], [operator("SUB", [x, mean], Output("float32", (1, 16), signature=[1, -1]))])


def _wrap_interpreter(interpreter):
    input_index, output_index = (
        details[0]["index"] for details in (interpreter.get_input_details(), interpreter.get_output_details())
    )

    def run(waveform):
        interpreter.resize_tensor_input(input_index, waveform.shape)
        interpreter.allocate_tensors()
        interpreter.set_tensor(input_index, waveform)
        interpreter.invoke()
        return interpreter.get_tensor(output_index)

    return run


def create_resizing_runner(interface):
    """`interface` is "api", "interpreter", "delegate", or "litert" for LiteRT alone."""
    model = write_waveform_model()
    if interface == "api":
        return nnjit.load(model).compile(threads=1).run
    if interface == "interpreter":
        return _wrap_interpreter(nnjit.litert.Interpreter(model_content=model, num_threads=1))
    options = {}
    if interface == "delegate":
        options["experimental_delegates"] = [nnjit.litert.delegate(threads=1)]
        options["experimental_op_resolver_type"] = litert.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    return _wrap_interpreter(litert.Interpreter(model_content=model, num_threads=1, **options))


def read_memory_usage():
    """Return this process's peak resident bytes and its number of memory mappings. Linux only."""
    # Not ru_maxrss, which starts at the parent process's peak.
    peak_kibibytes = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    return 1024 * peak_kibibytes, len(Path("/proc/self/maps").read_text().splitlines())
