"""Estimates, with llvm-mca, the share of the peak multiply rate that each AArch64 hot loop reaches.

The peak is the rate of the loop's multiply instructions alone. The estimates ignore caches, and are not times.
"""

import argparse
import json
import re
import subprocess

import numpy as np

from nnjit import prims
from nnjit.artifact.target import Target
from nnjit.compiler.llvm.emission import emit_assembly
from nnjit.compiler.llvm.kernel_cache import format_kernels
from nnjit.compiler.options import CompileOptions
from nnjit.compiler.pipeline import Compilation, CompileRequest
from nnjit.ir import FLOAT32, INT8, INT16, Graph, TensorType, constant, placeholder
from nnjit.ir.order import topological_sort
from nnjit.ir.packed import PackedIntegers
from nnjit.ops.quantization import quantize_multipliers
from support import random

# LLVM describes the Cortex-A76 by the Cortex-A57's tables. The Neoverse N1 derives from it, and has its own.
PROCESSORS = {
    "A55": ("cortex-a55", "dotprod"),
    "A72": ("cortex-a72", "neon"),
    "A76": ("neoverse-n1", "dotprod"),
    "N2": ("neoverse-n2", "i8mm"),
}
MULTIPLY = re.compile(r"(fmla|fmul|fmlal2?|smlal2?|smull2?|sdot|smmla)\s")
ITERATIONS = 100


def create_input(dtype, *shape):
    return placeholder(TensorType(dtype, shape))


def create_weights(dtype, *shape):
    return constant(random(shape) if dtype == FLOAT32 else random(shape, "int8", -127, 127))


def create_int4_weights(*shape):
    return constant(PackedIntegers(random((np.prod(shape) // 2,), "uint8"), 4, INT8, shape))


def finish_layer(sums):
    """Apply a bias and a ReLU."""
    channel_count = sums.shape[-1]
    if sums.dtype == FLOAT32:
        return prims.maximum(sums + create_weights(FLOAT32, channel_count), 0)
    scaling = map(constant, quantize_multipliers(random((channel_count,), "float64", 1e-3, 2e-3)))
    biased = sums + constant(random((channel_count,), "int32", -99, 99))
    return prims.requantize(biased, *scaling, prims.Requantize(INT8, -128, -128, 127, prims.Rounding.DOUBLE))


def multiply(dtype, row_count, weights=None):
    weights = create_weights(dtype, 1024, 256) if weights is None else weights
    return prims.matmul(create_input(dtype, row_count, 256), weights)


def multiply_blocks(row_count):
    scales = constant(random((1024, 8), "float16")).cast(FLOAT32)
    return prims.block_matmul(create_input(INT8, row_count, 256), create_int4_weights(1024, 256), scales, 32)


def convolve_depthwise(dtype, size, stride):
    x, weights = create_input(dtype, 1, 55 + size, 55 + size, 96), create_weights(dtype, 96, size, size, 1)
    return finish_layer(prims.convolution(x, weights, (stride, stride), groups=96))


def attend():
    queries, keys, values = (create_input(FLOAT32, 1, 1, 240, 64) for _ in range(3))
    weights = prims.softmax(prims.matmul(queries, keys))
    return prims.matmul(weights, prims.transpose(values, (0, 1, 3, 2)))


LAYERS = {
    "float32 product": lambda: multiply(FLOAT32, 120),
    "float32 product, relaxed": lambda: multiply(FLOAT32, 120),
    "float32 product, one row": lambda: multiply(FLOAT32, 1),
    "int8 product": lambda: multiply(INT8, 120),
    "int8 product, one row": lambda: multiply(INT8, 1),
    "int16 product": lambda: multiply(INT16, 120),
    "int4 product, one row": lambda: multiply(INT8, 1, create_int4_weights(1024, 256)),
    "blockwise int4 product": lambda: multiply_blocks(120),
    "blockwise int4 product, one row": lambda: multiply_blocks(1),
    "float32 depthwise 3x3": lambda: convolve_depthwise(FLOAT32, 3, 1),
    "int8 depthwise 3x3": lambda: convolve_depthwise(INT8, 3, 1),
    "int8 depthwise 3x3, stride 2": lambda: convolve_depthwise(INT8, 3, 2),
    "int8 depthwise 5x5": lambda: convolve_depthwise(INT8, 5, 1),
    "attention": attend,
}


def compile_hot_loop(layer_name, isa):
    """Return the instructions of the innermost loop with the most multiplications."""
    result, target = LAYERS[layer_name](), Target("aarch64", isa)
    inputs = [x for x in topological_sort([result], lambda x: x.operands) if not x.operands and not x.is_constant]
    options = CompileOptions(is_relaxed="relaxed" in layer_name, is_profiled=True)
    profiler = Compilation(CompileRequest(Graph(tuple(inputs), (result,))), target, options).profiler
    kernels = [x for step in profiler.counters.values() if step.step.lowering.multiply_adds for x in step.kernels]
    return max(list_innermost_loops(emit_assembly(format_kernels(kernels, target), target)), key=count_multiplications)


def list_innermost_loops(assembly):
    lines = [line for text in assembly.splitlines() if (line := text.split("//")[0].strip())]
    labels = {line[:-1]: index for index, line in enumerate(lines) if line.endswith(":")}
    spans = [
        (labels[label], index)
        for index, line in enumerate(lines)
        if (label := line.split()[-1]) in labels and labels[label] < index
    ]
    innermost = [(a, b) for a, b in spans if not any(a <= c and d < b for c, d in spans)]
    return [[line for line in lines[a : b + 1] if not line.startswith(".")] for a, b in innermost]


def count_multiplications(loop):
    return sum(bool(MULTIPLY.match(line)) for line in loop)


def run_mca(program, cpu, instructions):
    command = [program, "-mtriple=aarch64", f"-mcpu={cpu}", f"-iterations={ITERATIONS}", "-json"]
    process = subprocess.run(command, input="\n".join(instructions), capture_output=True, text=True, check=True)
    return json.loads(process.stdout)["CodeRegions"][0]["SummaryView"]


def estimate_peak_share(program, cpu, loop):
    peak_cycles = run_mca(program, cpu, filter(MULTIPLY.match, loop))["BlockRThroughput"]
    return peak_cycles / (run_mca(program, cpu, loop)["TotalCycles"] / ITERATIONS)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression that selects layers")
    parser.add_argument("--mca", default="llvm-mca-22", help="the llvm-mca program")
    parser.add_argument("--print-loops", action="store_true")
    args = parser.parse_args()
    print("| Loop |", " | ".join(PROCESSORS), "|\n" + "| --- " * (1 + len(PROCESSORS)) + "|")
    for name in filter(re.compile(args.pattern).search, LAYERS):
        loops = {isa: compile_hot_loop(name, isa) for isa in dict.fromkeys(isa for _, isa in PROCESSORS.values())}
        shares = [estimate_peak_share(args.mca, cpu, loops[isa]) for cpu, isa in PROCESSORS.values()]
        print(f"| {name} |", " | ".join(f"{share:.0%}" for share in shares), "|", flush=True)
        for isa, loop in loops.items() if args.print_loops else ():
            print(f"{isa}:", "; ".join(" ".join(line.split()) for line in loop))


if __name__ == "__main__":
    main()
