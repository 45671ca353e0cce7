"""Writes a Llama-style decoder with random blockwise int4 weights, using the operators that litert-torch emits."""

import math
from typing import NamedTuple

import numpy as np
from ai_edge_litert import schema_py_generated as fb
from flatbuffers import flexbuffers

from support import Constant, Input, Output, Subgraph, operator, write_model
from support.writer import make_table

BLOCK_SIZE, HEAD_SIZE, NORM_EPSILON = 32, 64, 1e-5
WEIGHTS_OFFSET = 4 << 20  # the weights follow the FlatBuffer, so that they can be written one at a time


class Architecture(NamedTuple):
    """The defaults are the layer sizes of Llama 3.2 1B, with enough layers for a billion parameters."""

    layer_count: int = 13
    width: int = 2048
    feed_forward_width: int = 8192
    kv_head_count: int = 8
    vocabulary_size: int = 128_256
    cache_length: int = 1024
    prefill_length: int = 128

    @property
    def cache_bytes(self):
        return 2 * self.layer_count * self.kv_head_count * self.cache_length * HEAD_SIZE * 4


def write_decoder(path, architecture):
    """Return the parameter count. The signatures share their weights, and the embedding is also the output layer."""
    shapes = {}  # of the weights, by name
    length = architecture.prefill_length
    prefill, decode = (_SignatureBuilder(architecture, n, shapes).build() for n in (length, 1))
    signatures = {f"prefill_{length}": None, "decode": decode}
    header = write_model(
        prefill.inputs, prefill.outputs, signatures=signatures, edit=lambda x: _link_weights(x, shapes)
    )
    assert len(header) <= WEIGHTS_OFFSET
    generator = np.random.default_rng(0)
    with path.open("wb") as file:
        file.write(header.ljust(WEIGHTS_OFFSET, b"\0"))
        for rows, columns in shapes.values():
            file.write(generator.bytes(rows * columns // 2))
            scales = generator.uniform(0.1, 0.3, rows * columns // BLOCK_SIZE) / math.sqrt(columns)
            file.write(scales.astype(np.float16).data)
    return sum(map(math.prod, shapes.values()))


def _link_weights(model, shapes):
    """Point each int4 tensor and its scales at their bytes, and give each normalisation its epsilon."""
    buffer_indices, offset = {}, WEIGHTS_OFFSET
    for name, shape in shapes.items():
        buffer_indices[name] = len(model.buffers)
        for nbytes in (math.prod(shape) // 2, math.prod(shape) // BLOCK_SIZE * 2):
            model.buffers.append(make_table(fb.BufferT, offset=offset, size=nbytes))
            offset += nbytes
    for subgraph in model.subgraphs:
        for tensor in subgraph.tensors:
            if tensor.name in shapes:
                tensor.buffer, scales = (
                    buffer_indices[tensor.name],
                    subgraph.tensors[tensor.quantization.details.scales],
                )
                scales.buffer, scales.shape = tensor.buffer + 1, [tensor.shape[0], tensor.shape[1] // BLOCK_SIZE]
        for node in subgraph.operators:
            if isinstance(node.builtinOptions2, fb.StableHLOCompositeOptionsT):
                node.builtinOptions2.compositeAttributes = list(flexbuffers.Dumps({"epsilon": NORM_EPSILON}))


def _apply(kind, inputs, shape=None, dtype="float32", name=None, **options):
    """The result has the first input's shape, unless `shape` is given."""
    return operator(kind, inputs, Output(dtype, inputs[0].shape if shape is None else shape, name=name), **options)


def _reshape(x, *shape):
    return _apply("RESHAPE", [x, np.int32(shape)], shape, x.type)


def _transpose(x, *axes):
    return _apply("TRANSPOSE", [x, list(axes)], [x.shape[axis] for axis in axes])


def _concatenate(parts, axis):
    shape = [size * len(parts) if index == axis else size for index, size in enumerate(parts[0].shape)]
    return _apply("CONCATENATION", parts, shape, axis=axis)


def _normalize(x):
    gain = np.ones(x.shape[-1], np.float32)
    value, factor = Input(np.zeros(x.shape, np.float32)), Input(gain)
    mean = _apply("MEAN", [_apply("MUL", [value, value]), [2]], (*x.shape[:2], 1), keep_dims=True)
    scaled = _apply("MUL", [value, _apply("RSQRT", [_apply("ADD", [mean, [NORM_EPSILON]])])])
    body = Subgraph([value, factor], [_apply("MUL", [scaled, factor])])
    options = {"name": "odml.rms_norm", "decomposition_subgraph_index": body}
    return operator("STABLEHLO_COMPOSITE", [x, gain], Output("float32", x.shape), **options)


class _SignatureBuilder:
    def __init__(self, architecture, length, weight_shapes):
        self._sizes, self._length, self._weight_shapes = architecture, length, weight_shapes
        self._inputs, self._outputs = [], []
        self._tokens = self._add_input("tokens", (1, length), "int32")
        positions = self._add_input("input_pos", (length,), "int32")
        self._mask = self._add_input("mask", (1, 1, length, architecture.cache_length))
        self._start = _reshape(_apply("SLICE", [positions, [0], [1]], (1,), "int32"))
        frequencies = np.tile(np.geomspace(1, 1e-5, HEAD_SIZE // 2, dtype=np.float32), 2)
        column = _apply("CAST", [_reshape(positions, 1, length, 1)])
        angles = _apply("MUL", [column, frequencies], (1, length, HEAD_SIZE))
        self._cosines, self._sines = _apply("COS", [angles]), _apply("SIN", [angles])

    def build(self):
        sizes, length = self._sizes, self._length
        embedding = self._create_weights("embedding", sizes.vocabulary_size, sizes.width)
        rows = _apply("EMBEDDING_LOOKUP", [_reshape(self._tokens, length), embedding], (length, sizes.width))
        hidden = _reshape(rows, 1, length, sizes.width)
        for layer in range(sizes.layer_count):
            hidden = _apply("ADD", [hidden, self._attend(_normalize(hidden), layer)])
            x = _normalize(hidden)
            gate, up = (self._project(x, f"{name}_{layer}", sizes.feed_forward_width) for name in ("gate", "up"))
            gated = _apply("MUL", [_apply("MUL", [gate, _apply("LOGISTIC", [gate])]), up])
            hidden = _apply("ADD", [hidden, self._project(gated, f"down_{layer}", sizes.width)])
        if length == 1:
            self._outputs.append(self._project(_normalize(hidden), "embedding", sizes.vocabulary_size, "logits"))
        return Subgraph(self._inputs, self._outputs)

    def _attend(self, x, layer):
        sizes, length, group_count = self._sizes, self._length, self._sizes.kv_head_count
        head_count = sizes.width // HEAD_SIZE
        query, key, value = (
            _reshape(self._project(x, f"{name}_{layer}", count * HEAD_SIZE), 1, length, count, HEAD_SIZE)
            for name, count in (("query", head_count), ("key", group_count), ("value", group_count))
        )
        keys = self._update_cache(f"kv_cache_k_{layer}", self._rotate(_transpose(key, 0, 2, 1, 3)), axis=2)
        values = self._update_cache(f"kv_cache_v_{layer}", _transpose(value, 0, 2, 3, 1), axis=3)
        query = _apply("MUL", [self._rotate(_transpose(query, 0, 2, 1, 3)), np.float32(HEAD_SIZE**-0.5)])
        query = _reshape(query, 1, group_count, head_count // group_count * length, HEAD_SIZE)
        scores = _apply("BATCH_MATMUL", [query, keys], (*query.shape[:3], sizes.cache_length), adj_y=True)
        scores = _apply("ADD", [scores, _concatenate([self._mask] * (head_count // group_count), axis=2)])
        attended = _apply("BATCH_MATMUL", [_apply("SOFTMAX", [scores], beta=1.0), values], query.shape, adj_y=True)
        attended = _transpose(_reshape(attended, 1, head_count, length, HEAD_SIZE), 0, 2, 1, 3)
        return self._project(_reshape(attended, *x.shape), f"output_{layer}", sizes.width)

    def _rotate(self, x):
        half = [*x.shape[:3], HEAD_SIZE // 2]
        first, second = (_apply("SLICE", [x, [0, 0, 0, start], half], half) for start in (0, HEAD_SIZE // 2))
        rotated = _concatenate([_apply("MUL", [second, np.float32(-1)]), first], axis=3)
        return _apply("ADD", [_apply("MUL", [x, self._cosines]), _apply("MUL", [rotated, self._sines])])

    def _update_cache(self, name, new_rows, axis):
        shape = [self._sizes.cache_length if index == axis else size for index, size in enumerate(new_rows.shape)]
        indices = [self._start if index == axis else np.int32(0) for index in range(4)]
        start = _apply("PACK", indices, (4,), "int32", values_count=4)
        self._outputs.append(_apply("DYNAMIC_UPDATE_SLICE", [self._add_input(name, shape), new_rows, start], name=name))
        return self._outputs[-1]

    def _project(self, x, weights_name, width, name=None):
        inputs = [x, self._create_weights(weights_name, width, x.shape[-1]), None]
        return _apply("FULLY_CONNECTED", inputs, (*x.shape[:-1], width), name=name, keep_num_dims=True)

    def _create_weights(self, name, *shape):
        """Its values and scales are placeholders, which `_link_weights` replaces."""
        self._weight_shapes[name] = shape
        return Constant([0], "int4", shape, name=name, scale=np.float16([1]), block_size=BLOCK_SIZE)

    def _add_input(self, name, shape, dtype="float32"):
        self._inputs.append(Input(np.zeros(shape, dtype), name=name))
        return self._inputs[-1]
