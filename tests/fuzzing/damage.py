"""Damaged models. A sample is a .tflite file, or calls of the NNAPI builder as `nnapi_calls` encodes them."""

import contextlib
import math

import numpy as np

import nnjit
from fuzzing.models import draw_model
from fuzzing.nnapi_calls import encode_calls, replay_calls
from fuzzing.sampler import Sampler

_EDGE_INTEGERS = [0, 1, 2, 3, 4, 5, 7, -1, -2, 127, 128, 255, 256, 1000, 2**15, 65535, 2**20, 2**24, 2**30, 2**31 - 1]
_EDGE_FLOATS = [-0.0, np.nan, np.inf, -1.0, 1e-44, 1e-30, 1e-8, 1e8, 3e38]  # -0.0 has the bits of -2**31
_EDGE_WORDS = np.concatenate([np.array(_EDGE_INTEGERS, np.int32), np.array(_EDGE_FLOATS, np.float32).view(np.int32)])
_MAX_INPUT_BYTES = 1 << 28
_MAX_RANDOM_ELEMENTS = 1 << 12


def draw_sample(sampler, corpus=()):
    """Return one of the files in `corpus`, or else a small random model."""
    if corpus:
        return sampler.draw_choice(corpus).read_bytes()
    model = draw_model(sampler, max_length=3)
    return model.write_tflite() if model.front_end == "tflite" else encode_calls(model.load().graph)


def draw_damage(sampler, sample):
    """Return `sample` truncated, or with some bytes or fields changed."""
    data = np.frombuffer(sample, np.uint8).copy()
    if sampler.draw_flag(0.05):
        return sample[: sampler.draw_integer(0, len(data) - 1)]
    words = data[: len(data) // 4 * 4].view(np.int32)
    # Small words are mostly sizes, indices and options, where the rest are mostly weights.
    fields = np.flatnonzero((words >= -1) & (words < 1 << 12))
    for _ in range(sampler.draw_choice([1, 1, 1, 2, 3])):
        if sampler.draw_flag(0.2):
            data[sampler.draw_integer(0, len(data) - 1)] = sampler.draw_integer(0, 255)
        else:
            index = sampler.draw_integer(0, len(words) - 1) if sampler.draw_flag(0.2) else sampler.draw_choice(fields)
            words[index] = words[index] ^ 1 if sampler.draw_flag(0.2) else sampler.draw_choice(_EDGE_WORDS)
    return data.tobytes()


def load_and_run(data):
    """Return whether the model ran. Any exception is a bug in nnjit."""
    with contextlib.suppress(nnjit.Error):
        model = nnjit.load(data) if data[4:8] == b"TFL3" or data[:1] != b"\0" else replay_calls(data)
        compiled = model.compile(threads=2)
        inputs = [_create_input(info, Sampler.from_seed(len(data))) for info in compiled.inputs]
        for _ in range(2):  # the second takes the native entry
            compiled.run(*inputs)
        return True
    return False


def _create_input(info, sampler):
    declared = info.default_shape or info.shape
    shape = (2, 2) if declared is None else tuple(2 if size is None else size for size in declared)
    if math.prod(size or 1 for size in shape) * info.dtype.itemsize > _MAX_INPUT_BYTES or len(shape) > 32:
        return None
    if info.dtype.kind == "O":
        return np.full(shape, b"some words", object)
    count = min(math.prod(shape), _MAX_RANDOM_ELEMENTS)
    if info.dtype.kind not in "biuf" or sampler.draw_flag():  # small values make valid indices, axes and sizes
        return np.resize(sampler.generate_integers(count, "int8", 0, 2).astype(info.dtype), shape)
    return np.resize(sampler.generate_edge_cases(count, info.dtype), shape)
