"""The real models, their example inputs, and the check of a runtime's results."""

import contextlib
import fnmatch
import os
from pathlib import Path

import numpy as np
from PIL import Image

import nnjit
from benchmarks.runtimes import create_litert_runner
from nnjit.tflite.reader import read_model

MODEL_DIRECTORY = Path(__file__).resolve().parents[2] / "shared" / "models"
TOKEN_COUNT = 128


class Sample:
    def __init__(self, path):
        self.path, self.name, self.model = path, path.stem, path.read_bytes()
        photo = min(path.parent.glob("images/*"), default=None)
        self.inputs = [_make_example_input(info, photo) for info in nnjit.load(self.model).inputs]
        graph = read_model(self.model).subgraphs[0]
        types = [graph.tensors[index].type for operator in graph.operators for index in operator.outputs]
        self.is_quantised = sum(map(types.count, ("int8", "uint8", "int16"))) > types.count("float32")
        self.has_integer_weights = any(x.data is not None and x.quantization for x in graph.tensors)

    def create_result_check(self, is_large=False, precision="full"):
        """Return a predicate on the results of a runtime's first run.

        The tolerance, relative to LiteRT's reference kernels, allows for rounding and grows with XNNPACK's own error.
        Those kernels take minutes on a large model with float activations, so LiteRT's optimised kernels
        replace them there.
        """
        expected = xnnpack_results = create_litert_runner(self.model, self.inputs)(*self.inputs)
        tolerance = 0.1 if self.is_quantised else 0.01 if precision == "full" else 0.05
        kernels = "BUILTIN_REF"
        if is_large and not self.is_quantised:
            tolerance, kernels = 0.1 if self.has_integer_weights else tolerance, "BUILTIN_WITHOUT_DEFAULT_DELEGATES"
        with contextlib.suppress(RuntimeError):  # an operator that only the default kernels have
            expected = create_litert_runner(self.model, self.inputs, kernels=kernels)(*self.inputs)
        tolerance = max(tolerance, 3 * get_relative_error(xnnpack_results, expected))
        return lambda results: get_relative_error(results, expected) <= tolerance


def find_models(directory, patterns):
    paths = sorted(directory.glob("*.tflite"))
    return [path for path in paths if any(fnmatch.fnmatch(path.name, pattern) for pattern in patterns)]


def add_modern_argument(parser):
    default = os.environ.get("MODERN") or None
    parser.add_argument("--modern", type=Path, default=default, help="the directory of large models; default $MODERN")


def _make_example_input(info, photo):
    """Return the photo for an image input, token ids for an int32 input, and otherwise noise."""
    generator, shape = np.random.default_rng(0), info.default_shape
    if info.dtype == np.int32:
        shape = (1, TOKEN_COUNT) if None in info.shape else shape
        return np.ones(shape, np.int32) if "mask" in info.name else generator.integers(1000, 2000, shape, np.int32)
    if photo and len(shape) == 4 and shape[3] == 3:
        levels = np.asarray(Image.open(photo).convert("RGB").resize((shape[2], shape[1])))[None] / 255
    else:
        levels = generator.random(shape)
    low, high = (-1, 1) if info.dtype.kind == "f" else (np.iinfo(info.dtype).min, np.iinfo(info.dtype).max)
    return (low + levels * (high - low)).astype(info.dtype)


def get_relative_error(results, expected):
    """Return the L2 distance over all outputs, divided by the L2 norm of the centred expected outputs."""
    if [x.size for x in results] != [x.size for x in expected]:
        return np.inf
    actual_values, expected_values = (
        np.concatenate([x.astype(float).ravel() for x in arrays]) for arrays in (results, expected)
    )
    expected_norm = np.linalg.norm(expected_values - expected_values.mean()) or np.linalg.norm(expected_values) or 1
    return np.linalg.norm(actual_values - expected_values) / expected_norm
