"""The functions behind the `nnjit` command. Each returns a report, which `to_json` writes as `--json` does."""

from nnjit.tools.analysis.benchmark import bench
from nnjit.tools.analysis.comparison import compare
from nnjit.tools.analysis.dot import to_dot
from nnjit.tools.analysis.html_report import to_html
from nnjit.tools.analysis.inspection import inspect
from nnjit.tools.analysis.profiling import profile, to_trace
from nnjit.tools.batch.runner import run_batch
from nnjit.tools.demonstration import DEMO_MODEL, demo
from nnjit.tools.generation.generator import TextGenerator, generate
from nnjit.tools.generation.options import GenerationOptions
from nnjit.tools.inference.prediction import Predictor, predict
from nnjit.tools.io.arrays import dequantize, quantize
from nnjit.tools.io.serialization import to_json
from nnjit.tools.options import Options

__all__ = [
    "DEMO_MODEL",
    "GenerationOptions",
    "Options",
    "Predictor",
    "TextGenerator",
    "bench",
    "compare",
    "demo",
    "dequantize",
    "generate",
    "inspect",
    "predict",
    "profile",
    "quantize",
    "run_batch",
    "to_dot",
    "to_html",
    "to_json",
    "to_trace",
]
