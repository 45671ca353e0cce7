"""A tiny decoder with its NumPy equivalent, tokenizers, and metadata messages, for the tests of `generate`."""

import io
import json
import struct
from functools import cache

import numpy as np
import sentencepiece

from support import Constant, Input, Output, Subgraph, operator, write_model

VOCABULARY_SIZE, CACHE_LENGTH, HEAD_COUNT, HEAD_SIZE = 300, 48, 2, 4
WIDTH = HEAD_COUNT * HEAD_SIZE
START, END, TURN = 256, 257, 258  # the special tokens of `build_byte_tokenizer`

_generator = np.random.default_rng(5)
EMBEDDINGS, UNEMBEDDINGS = _generator.standard_normal((2, VOCABULARY_SIZE, WIDTH), np.float32)
PROJECTIONS = _generator.standard_normal((3, WIDTH, WIDTH), np.float32) / 4


def compute_logits(tokens, has_recurrent_state=False):
    """Return the logits after `tokens`, computed without a cache."""
    x = EMBEDDINGS[tokens]
    query, key, value = (np.reshape(x @ weights.T, (-1, HEAD_COUNT, HEAD_SIZE)) for weights in PROJECTIONS)
    scores = np.exp(np.einsum("hd,thd->ht", query[-1], key))
    hidden = np.einsum("ht,thd->hd", scores / scores.sum(axis=1, keepdims=True), value).ravel()
    return UNEMBEDDINGS @ (hidden + has_recurrent_state * x.sum(axis=0))


def build_decoder(prefill_lengths=(8,), script=None, **options):
    """With `script`, the token after position n is `script[n]`. See `_build_signature` for the options."""
    table = np.zeros((CACHE_LENGTH, VOCABULARY_SIZE), np.float32)
    table[range(len(script or ())), script or []] = 1000
    signatures = {f"prefill_{length}": _build_signature(length, None, **options) for length in prefill_lengths}
    decode = _build_signature(1, table, **options)
    return write_model(decode.inputs, decode.outputs, signatures=signatures | {"decode": None})


def build_embedder(scale=1):
    token = Input([0], name="token")
    embedding = _apply("GATHER", EMBEDDINGS * np.float32(scale), token)
    return write_model([token], [embedding])


def _apply(kind, *inputs, dtype="float32", name=None, **options):
    return operator(kind, inputs, Output(dtype, name=name), **options)


def _build_signature(
    length,
    table,
    layout="transposed",
    mask="float32",
    is_dynamic=False,
    takes_embeddings=False,
    has_recurrent_state=False,
):
    """`mask` is the mask input's dtype, or None. With `takes_embeddings`, two inputs add up to the embeddings."""
    inputs, outputs = [], []
    rows, columns = -1 if is_dynamic and table is None else length, -1 if is_dynamic else CACHE_LENGTH

    def add_input(name, shape, dtype="float32"):
        inputs.append(Input(np.zeros(np.abs(shape), dtype), name=name, signature=shape))
        return inputs[-1]

    positions = add_input("input_pos", [rows], "int32")
    if takes_embeddings:
        x = _apply("ADD", *(add_input(name, [1, rows, WIDTH]) for name in ("embeddings", "per_layer_embeddings")))
    else:
        x = _apply("GATHER", EMBEDDINGS, add_input("tokens", [1, rows], "int32"))
    query, key, value = (
        _apply("RESHAPE", _apply("FULLY_CONNECTED", x, weights, None), [1, -1, HEAD_COUNT, HEAD_SIZE])
        for weights in PROJECTIONS
    )

    def update_cache(name, new_rows, axes):
        """Return the whole cache as [1, heads, length, size]."""
        stored = add_input(name, [[1, columns, HEAD_COUNT, HEAD_SIZE][axis] for axis in axes])
        first = _apply("SLICE", positions, [0], [1], dtype="int32")
        start = _apply("MUL", first, [int(axis == 1) for axis in axes], dtype="int32")
        outputs.append(_apply("DYNAMIC_UPDATE_SLICE", stored, _apply("TRANSPOSE", new_rows, axes), start, name=name))
        return _apply("TRANSPOSE", outputs[-1], [axes.index(axis) for axis in (0, 2, 1, 3)])

    key_axes, value_axes = ([0, 2, 1, 3], [0, 2, 3, 1]) if layout == "transposed" else [[0, 1, 2, 3]] * 2
    keys, values = update_cache("kv_cache_k_0", key, key_axes), update_cache("kv_cache_v_0", value, value_axes)
    if mask is None:
        column = _apply("RESHAPE", positions, [-1, 1], dtype="int32")
        bias = _apply("LESS_EQUAL", np.arange(CACHE_LENGTH, dtype=np.int32), column, dtype="bool")
    else:
        bias = add_input("mask", [1, 1, rows, columns], mask)
    if mask != "float32":
        bias = _apply("SELECT_V2", bias, [0.0], [-1e30])
    scores = _apply("BATCH_MATMUL", _apply("TRANSPOSE", query, [0, 2, 1, 3]), keys, adj_y=True)
    attended = _apply("BATCH_MATMUL", _apply("SOFTMAX", _apply("ADD", scores, bias), beta=1.0), values)
    hidden = _apply("RESHAPE", _apply("TRANSPOSE", attended, [0, 2, 1, 3]), [1, -1, WIDTH])
    if has_recurrent_state:
        total = add_input("kv_cache_c_0", [1, WIDTH])
        outputs.append(_apply("ADD", total, _apply("SUM", x, [1]), name="kv_cache_c_0"))
        hidden = _apply("ADD", hidden, outputs[-1])
    if table is not None:
        logits = _apply("FULLY_CONNECTED", hidden, UNEMBEDDINGS, None, keep_num_dims=True)
        outputs.append(_apply("ADD", logits, _apply("GATHER", Constant(table), positions), name="logits"))
    return Subgraph(inputs, outputs)


def get_byte_characters():
    """GPT-2's character for each byte."""
    visible = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(256) if byte not in visible]
    return [chr(byte if byte in visible else 256 + others.index(byte)) for byte in range(256)]


def build_byte_tokenizer(**fields):
    """A tokenizer.json in which each byte is its own token ID."""
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False) | {"special": True}
    added = [{"id": n, "content": text, **flags} for n, text in ((START, "<s>"), (END, "</s>"), (TURN, "<turn>"))]
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    vocabulary = {character: byte for byte, character in enumerate(get_byte_characters())}
    model = {"type": "BPE", "vocab": vocabulary, "merges": []}
    definition = {"version": "1.0", "added_tokens": added, "pre_tokenizer": byte_level, "decoder": byte_level}
    return json.dumps(definition | {"model": model} | fields).encode()


@cache
def build_sentencepiece_model(text="the cat sat on a mat", add_dummy_prefix=True):
    """It has the control tokens <s> (1) and </s> (2), the symbol <turn> (3), and a token for each byte."""
    file = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([text] * 20),
        model_writer=file,
        model_type="bpe",
        vocab_size=VOCABULARY_SIZE - 20,
        hard_vocab_limit=False,
        byte_fallback=True,
        user_defined_symbols=["<turn>"],
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        add_dummy_prefix=add_dummy_prefix,
        minloglevel=2,
    )
    return file.getvalue()


def encode_message(fields):
    """Encode a protocol buffer from a dict by field number. A list is repeated, and a tuple is packed."""
    encoded = b""
    for number, values in fields.items():
        for value in values if isinstance(values, list) else [values]:
            if isinstance(value, int):
                encoded += _encode_varint(number << 3) + _encode_varint(value)
            elif isinstance(value, float):
                encoded += _encode_varint(number << 3 | 5) + struct.pack("<f", value)
            else:
                encoders = {str: str.encode, dict: encode_message, tuple: lambda x: b"".join(map(_encode_varint, x))}
                content = encoders[type(value)](value)
                encoded += _encode_varint(number << 3 | 2) + _encode_varint(len(content)) + content
    return encoded


def _encode_varint(value):
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _encode_varint(value >> 7)
