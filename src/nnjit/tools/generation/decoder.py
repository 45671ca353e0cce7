"""Runs the `prefill` and `decode` signatures of a language model on a KV cache that they update in place."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property

import numpy as np

from nnjit import CompiledModel, InputError, Model, TensorInfo, UnsupportedError
from nnjit.ir import Array, DType, Shape, TensorType
from nnjit.ir.value import check_tensor_limits
from nnjit.litert.shapes import trace_shapes
from nnjit.support.memory import allocate_zeros

type CompileFunction = Callable[..., CompiledModel]
"""`Model.compile`, with the options already given."""

# The names that LiteRT-LM accepts.
_TOKEN_INPUTS, _POSITION_INPUTS, _MASK_INPUTS = (
    ("tokens", "token_ids"),
    ("input_pos", "positions"),
    ("mask", "attn_mask"),
)
_KEY_PREFIXES, _VALUE_PREFIXES = ("kv_cache_k_", "k_cache_"), ("kv_cache_v_", "v_cache_")

_DYNAMIC_CACHE_LENGTH, _DYNAMIC_PREFILL_LENGTH = 4096, 128  # for a model that leaves these sizes open
_RUN_COST_IN_TOKENS = 3  # reading the weights once takes about as long as the arithmetic of this many tokens
_MASK_SCALE = 0.7  # of the lowest float, which leaves room to add a score


class Decoder:
    """A language model, with the layout of its cache. It is immutable, and each generation has a `Session`."""

    def __init__(
        self, model: Model, embedders: Mapping[str, Model], max_token_count: int | None, compile_model: CompileFunction
    ) -> None:
        if "decode" not in model.signatures:
            raise InputError(f"the model has no signature 'decode'; its signatures are {list(model.signatures)}")
        decode = model.select_signature("decode")
        output_names = {info.name for info in decode.outputs}
        self.caches = {info.name: info for info in decode.inputs if info.name in output_names}
        if "logits" not in output_names or not self.caches:
            raise UnsupportedError(
                f"signature 'decode' must return 'logits' and a KV cache, but returns {sorted(output_names)}"
            )
        self.cache_length = _find_cache_length(decode) or max_token_count or _DYNAMIC_CACHE_LENGTH
        self.max_token_count = min(self.cache_length, max_token_count or self.cache_length)
        self.embedders = {name: _Embedder(embedder, compile_model) for name, embedder in embedders.items()}
        self.decode = Signature(self, model, "decode", compile_model)
        prefills = [Signature(self, model, key, compile_model) for key in model.signatures if key.startswith("prefill")]
        self._prefills = [signature for signature in prefills if 1 < signature.length <= self.cache_length]
        # Padding writes KV cache rows that are masked until they are rewritten. It would corrupt any other state.
        self._allows_padding = all(name.startswith(_KEY_PREFIXES + _VALUE_PREFIXES) for name in self.caches)

    def plan_prefill(self, token_count: int) -> list[tuple[Signature, int]]:
        """Return the runs, each with its start position, that put this many tokens in the cache at the lowest cost."""
        runs, position = [], 0
        while remaining := token_count - position:
            signature = min(
                (x for x in (self.decode, *self._prefills) if self._allows_padding or x.length <= remaining),
                key=lambda x: (x.length + _RUN_COST_IN_TOKENS) / min(x.length, remaining),
            )
            # A run that would pass the end of the cache starts earlier, and writes some rows again.
            runs.append((signature, min(position, self.cache_length - signature.length)))
            position += min(signature.length, remaining)
        return runs


class Signature:
    """A signature that takes `length` tokens, and is compiled on first use."""

    def __init__(self, decoder: Decoder, model: Model, key: str, compile_model: CompileFunction) -> None:
        self.key, self.model, self._compile_model = key, model.select_signature(key), compile_model
        positions = _find_input(self.model, _POSITION_INPUTS)
        if positions is None or not positions.shape:
            raise UnsupportedError(f"signature {key!r} has no vector of positions named one of {_POSITION_INPUTS}")
        self.length = positions.shape[-1] or (
            1 if key == "decode" else min(_DYNAMIC_PREFILL_LENGTH, decoder.cache_length)
        )
        self.input_shapes = {info.name: self._resolve_shape(info, decoder) for info in self.model.inputs}
        self.step_input_names = [name for name in self.input_shapes if name not in decoder.caches]

    @cached_property
    def compiled(self) -> CompiledModel:
        return self._compile_model(self.model, shapes=self.input_shapes)

    @cached_property
    def output_shapes(self) -> list[Shape]:
        """An output whose shape cannot be inferred keeps its declared one."""
        input_shapes = list(self.input_shapes.values())
        if (shapes := self.compiled.infer_output_shapes(input_shapes)) is None:
            program = self.model.program
            shapes = list(map(trace_shapes(program, input_shapes, {}).get_shapes().get, program.outputs))
        return [shape or info.default_shape or () for shape, info in zip(shapes, self.model.outputs, strict=True)]

    def _resolve_shape(self, info: TensorInfo, decoder: Decoder) -> Shape:
        """Replace dynamic sizes, and check that the input is one that a `Session` can fill."""
        declared, subject = info.shape or (), f"input {info.name!r} of signature {self.key!r}"
        if info.name in decoder.caches:
            return tuple(size or (decoder.cache_length if axis else 1) for axis, size in enumerate(declared))
        if info.name in _MASK_INPUTS:
            expected, kinds = [*[1] * (len(declared) - 2), self.length, decoder.cache_length], "bf"
        elif info.name in _TOKEN_INPUTS + _POSITION_INPUTS:
            expected, kinds = [*[1] * (len(declared) - 1), self.length], "i"
        elif info.name in decoder.embedders:
            expected, kinds = [1, self.length, *(size or 1 for size in declared[2:])], "f"
        else:
            raise UnsupportedError(f"{subject} is none of the tokens, positions, mask, KV cache or bundled embeddings")
        has_shape = len(declared) == len(expected) and all(
            a in (None, b) for a, b in zip(declared, expected, strict=True)
        )
        if not has_shape or info.dtype.kind not in kinds or (self.key == "decode" and self.length != 1):
            raise UnsupportedError(
                f"{subject} is {info.dtype}{list(declared)}; nnjit generates one unquantised token at a time, "
                f"and expects the shape {expected}"
            )
        return tuple(expected)


class Session:
    """The cache of one sequence, and the arrays of each signature that has run on it."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        shapes = decoder.decode.input_shapes
        self._caches = {name: _allocate_tensor(shapes[name], info.dtype) for name, info in decoder.caches.items()}
        self._arrays: dict[str, tuple[dict[str, Array], dict[str, Array]]] = {}

    def prepare(self, signature: Signature) -> dict[str, Array]:
        """Compile the signature and allocate its arrays, unless that is done. Return its outputs."""
        if signature.key not in self._arrays:
            compiled = signature.compiled
            self._arrays[signature.key] = (
                self._allocate_arrays(compiled.inputs, signature.input_shapes.values()),
                self._allocate_arrays(compiled.outputs, signature.output_shapes),
            )
            for embedder in self._decoder.embedders.values():
                embedder.prepare()
        return self._arrays[signature.key][1]

    def run(self, signature: Signature, tokens: Sequence[int], start: int) -> None:
        """Process `tokens`, and padding up to the signature's length, at the positions from `start`."""
        inputs, outputs = self._arrays[signature.key]
        for name in signature.step_input_names:
            array = inputs[name]
            if name in _POSITION_INPUTS:
                array[...] = np.arange(start, start + signature.length)
            elif name in _TOKEN_INPUTS:
                array.reshape(-1)[: len(tokens)] = tokens
            elif name in _MASK_INPUTS:
                _write_causal_mask(array.reshape(signature.length, -1), start)
            else:
                self._decoder.embedders[name].write_embeddings(tokens, array.reshape(signature.length, -1))
        signature.compiled.run_into(inputs, outputs)

    def _allocate_arrays(self, infos: Sequence[TensorInfo], shapes: Iterable[Shape]) -> dict[str, Array]:
        return {
            info.name: self._caches[info.name] if info.name in self._caches else _allocate_tensor(shape, info.dtype)
            for info, shape in zip(infos, shapes, strict=True)
        }


class _Embedder:
    """A model that maps one token to its embedding."""

    def __init__(self, model: Model, compile_model: CompileFunction) -> None:
        self._model = model.select_signature(model.signatures[0]) if model.signatures else model
        self._compile_model = compile_model
        self._compiled: CompiledModel | None = None

    def prepare(self) -> CompiledModel:
        if self._compiled is None:
            inputs = self._model.inputs
            if [(x.dtype.kind, math.prod(x.default_shape or ())) for x in inputs] != [
                ("i", 1)
            ] or not self._model.outputs:
                raise UnsupportedError(f"an embedder must map one token to a vector, but its inputs are {inputs}")
            self._compiled = self._compile_model(self._model, shapes={0: inputs[0].default_shape})
        return self._compiled

    def write_embeddings(self, tokens: Sequence[int], rows: Array) -> None:
        compiled = self.prepare()
        for token, row in zip(tokens, rows, strict=False):
            embedding = compiled.run(np.full(compiled.inputs[0].default_shape or (), token, compiled.inputs[0].dtype))[
                0
            ]
            if embedding.size != row.size:
                raise UnsupportedError(
                    f"the embedder returns {embedding.size} values, but the decoder takes {row.size}"
                )
            row[...] = embedding.ravel()


def _find_input(model: Model, names: Sequence[str]) -> TensorInfo | None:
    return next((info for info in model.inputs if info.name in names), None)


def _find_cache_length(decode: Model) -> int | None:
    """Return None if the length is dynamic.

    Without a mask, it is read from the keys, which are [batch, length, heads, size] or [batch, heads, length, size].
    """
    if (mask := _find_input(decode, _MASK_INPUTS)) and mask.shape:
        return mask.shape[-1]
    shapes = [info.shape[1:-1] for info in decode.inputs if info.name.startswith(_KEY_PREFIXES) and info.shape]
    if not shapes or not all(shapes):
        raise UnsupportedError(f"signature 'decode' has neither a mask nor a cache input named like {_KEY_PREFIXES}")
    return min((max(filter(None, sizes)) for sizes in shapes if all(sizes)), default=None)


def _write_causal_mask(rows: Array, start: int) -> None:
    is_boolean = rows.dtype.kind == "b"
    rows[...] = False if is_boolean else _MASK_SCALE * np.finfo(rows.dtype).min
    for stop, row in enumerate(rows, start + 1):
        row[:stop] = is_boolean


def _allocate_tensor(shape: Shape, dtype: DType) -> Array:
    check_tensor_limits(TensorType(dtype, shape))
    return allocate_zeros(shape, dtype)
