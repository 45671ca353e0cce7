"""The benchmarks' pass thresholds. A speedup is the baseline runtime's time divided by nnjit's."""

from typing import NamedTuple


class Speedups(NamedTuple):
    quantised: float | None  # the geometric mean over the quantised models
    other: float
    worst: float


MIN_SPEEDUPS = {  # over LiteRT, by interface
    "api": Speedups(2.2, 1.5, 1.0),
    "interpreter": Speedups(2.2, 1.5, 1.0),
    "delegate": Speedups(2.0, 1.4, 0.9),
}
MIN_LARGE_MODEL_SPEEDUPS = Speedups(2.0, 1.4, 1.05)  # through every interface
MIN_RELAXED_SPEEDUPS = {
    "small": Speedups(None, 1.5, 1.0),
    "large": Speedups(None, 1.8, 1.05),
}  # on those with float weights
SPEEDUP_CAP = 4.0  # applied before a mean, so that outliers cannot dominate it
MIN_OPENVINO_SPEEDUP = 1.0  # on every model, through the API
MIN_OPERATOR_SPEEDUP = 0.8

# LiteRT's time or peak memory divided by nnjit's, both through CompiledModel.
MIN_LANGUAGE_MODEL_RATIOS = {"prefill": 1.5, "decode": 2.0, "first_token": 1.5, "memory": 1.0}
MIN_INT4_DECODE_SPEEDUP = 3.0
MIN_THREADED_DECODE_SPEEDUP = 1.5  # on several threads, decoding is bound by memory bandwidth
MAX_DIVERGENCE_RATIO = 1.1  # nnjit's KL divergence from the float model, divided by XNNPACK's
MAX_LARGE_MODEL_OVERHEAD_MEGABYTES = 300  # the peak, beyond the file and the KV cache, with a billion parameters

# The maximum factor by which time may grow when the batch size or the layer count grows tenfold.
MAX_BATCH_GROWTH = 11.0
MAX_LAYER_GROWTH = 12.0

MAX_PEAK_MEGABYTES = 250  # of a whole process that runs MobileNetV2 float32

MAX_NEW_SIZE_SECONDS = 0.003  # the first run on an input size minus the second
MAX_MEMORY_GROWTH = 1.05  # the peak after all input sizes, divided by the peak after half of them

MAX_EXPORT_SLOWDOWN = 1.05  # an exported library's time divided by the JIT's, on every model
MAX_EXPORT_LIBRARY_BYTES = 150_000  # the keyword spotter's stripped shared library
MAX_EXPORT_PEAK_MEGABYTES = 20  # of a C program that runs MobileNetV2 int8
MIN_SMALL_MODEL_SPEEDUP = 0.8
MAX_COMPILE_DELAY_SECONDS = 0.01  # added to a ready model's median by a thread that compiles: two GIL switch intervals
