"""Operations that move, select or create data."""

from functools import partial

import numpy as np

from nnjit import prims
from nnjit.ir import INT32, UINT64, Dim, Value, constant
from nnjit.ir.program import RANDOM_SEEDS
from nnjit.nnapi import registry
from nnjit.nnapi.node import Node
from nnjit.ops import blocks, hashing, indexing, lookups, padding, reshaping, sampling, searching, slicing
from nnjit.ops.validation import check_per_axis
from nnjit.support.errors import InvalidModelError

register_operator = partial(registry.register_operator, keeps_float16=True)

_RANDOM_SEEDS_KEY = (RANDOM_SEEDS,)
_PROJECTION_TYPES = {1: hashing.ProjectionType.BUCKETS, 2: hashing.ProjectionType.BITS, 3: hashing.ProjectionType.IDS}


@register_operator("RESHAPE")
def reshape(node: Node) -> Value:
    return prims.reshape(node.get_input(0).value, node.read_sizes("shape"))


@register_operator("SQUEEZE")
def squeeze(node: Node) -> Value:
    return reshaping.squeeze(node.get_input(0).value, node.read_integers("axes") if node.has_input("axes") else ())


@register_operator("EXPAND_DIMS")
def expand_dims(node: Node) -> Value:
    return reshaping.expand_dims(node.get_input(0).value, node.read_integer("axis"))


@register_operator("TRANSPOSE")
def transpose(node: Node) -> Value:
    x = node.get_input(0).value
    return prims.transpose(
        x, _read_nonnegative_axes(node, "permutation") if node.has_input("permutation") else range(x.rank)[::-1]
    )


@register_operator("REVERSE")
def reverse(node: Node) -> Value:
    return reshaping.reverse(node.get_input(0).value, _read_nonnegative_axes(node, "axis"))


@register_operator("TILE")
def tile(node: Node) -> Value:
    return reshaping.tile(node.get_input(0).value, node.read_sizes("multiples"))


@register_operator("CHANNEL_SHUFFLE")
def channel_shuffle(node: Node) -> Value:
    return reshaping.shuffle_channels(node.get_input(0).value, node.read_integer("groups"), node.read_integer("axis"))


@register_operator("CONCATENATION")
def concatenation(node: Node) -> Value:
    (axis,) = _read_nonnegative_axes(node, "axis")
    return reshaping.concatenate_rescaled(node.get_repeated_inputs("inputs"), axis, node.output)


@register_operator("PACK")
def pack(node: Node) -> Value:
    (axis,) = _read_nonnegative_axes(node, "axis")
    return reshaping.stack([part.value for part in node.get_repeated_inputs("inputs")], axis)


@register_operator("SPLIT")
def split(node: Node) -> list[Value]:
    if (count := node.read_integer("count")) != len(node.outputs):
        raise InvalidModelError(f"count must equal the number of outputs, {len(node.outputs)}, not {count}")
    return reshaping.split_evenly(node.get_input(0).value, node.read_integer("axis"), count)


@register_operator("SLICE")
def slice_block(node: Node) -> Value:
    return slicing.slice_block(
        node.tracer, node.get_input(0).value, node.get_input("begin").value, node.read_sizes("size")
    )


@register_operator("STRIDED_SLICE")
def strided_slice(node: Node) -> Value:
    x, begin, end = (node.get_input(name).value for name in ("input", "begin", "end"))
    strides = node.read_integers("strides")
    check_per_axis(x, strides=strides)
    masks = slicing.SliceMasks(
        node.read_integer("begin_mask"), node.read_integer("end_mask"), node.read_integer("shrink_axis_mask")
    )
    result = slicing.strided_slice(node.tracer, x, begin, end, strides, masks)
    slicing.require_unit_shrink_axes(node.tracer, x, begin, end, strides, masks)
    return result


@register_operator("PAD", "PAD_V2")
def pad(node: Node) -> Value:
    x = node.get_input(0).value
    fill = node.get_input("value").value.cast(x.dtype) if node.has_input("value") else _get_padding_value(node)
    return prims.pad(x, _read_paddings(node), fill)


@register_operator("MIRROR_PAD")
def mirror_pad(node: Node) -> Value:
    if (mode := node.read_integer("mode")) not in (0, 1):
        raise InvalidModelError(f"mode must be 0 (reflect) or 1 (symmetric), not {mode}")
    return padding.mirror_pad(node.get_input(0).value, _read_paddings(node), repeat_edge=mode == 1)


@register_operator("SPACE_TO_DEPTH")
def space_to_depth(node: Node) -> Value:
    return node.restore_layout(blocks.space_to_depth(node.get_nhwc_input().value, node.read_integer("block_size")))


@register_operator("DEPTH_TO_SPACE")
def depth_to_space(node: Node) -> Value:
    return node.restore_layout(blocks.depth_to_space(node.get_nhwc_input().value, node.read_integer("block_size")))


@register_operator("SPACE_TO_BATCH_ND")
def space_to_batch(node: Node) -> Value:
    x, block_shape = node.get_nhwc_input().value, node.read_integers("block_shape")
    return node.restore_layout(blocks.space_to_batch(x, block_shape, _read_paddings(node), _get_padding_value(node)))


@register_operator("BATCH_TO_SPACE_ND")
def batch_to_space(node: Node) -> Value:
    return node.restore_layout(
        blocks.batch_to_space(node.get_nhwc_input().value, node.read_integers("block_shape"), [(0, 0)] * 2)
    )


@register_operator("GATHER")
def gather(node: Node) -> Value:
    return indexing.gather(
        node.tracer, node.get_input(0).value, node.get_input("indices").value, node.read_integer("axis")
    )


@register_operator("EMBEDDING_LOOKUP")
def embedding_lookup(node: Node) -> Value:
    return lookups.embedding_lookup(node.tracer, node.get_input("lookups").value, node.get_input("values").value)


@register_operator("HASHTABLE_LOOKUP", note="Unsorted keys are an error.")
def hashtable_lookup(node: Node) -> tuple[Value, Value]:
    return lookups.hashtable_lookup(
        node.tracer, *(node.get_input(name).value for name in ("lookups", "keys", "values"))
    )


@register_operator("TOPK_V2", note="Ties go to the lower index; in AOSP, to the higher. NaN sorts last.")
def top_k(node: Node) -> tuple[Value, Value]:
    if (count := node.read_size("k")) < 1:
        raise InvalidModelError(f"k must be positive, not {count}")
    return searching.top_k(node.get_input(0).value, count)


@register_operator("LSH_PROJECTION")
def lsh_projection(node: Node) -> Value:
    if (kind := node.read_integer("kind")) not in _PROJECTION_TYPES:
        raise InvalidModelError(f"projection type must be 1 or 3 (sparse) or 2 (dense), not {kind}")
    weights = node.get_input("weights").value if node.has_input("weights") else None
    return hashing.lsh_projection(
        node.get_input("hashes").value, node.get_input("input").value, weights, _PROJECTION_TYPES[kind]
    )


@register_operator(
    "RANDOM_MULTINOMIAL",
    note="The same seeds give the same samples on every run. Two seeds of 0 give new samples on every run.",
    has_state=True,
)
def random_multinomial(node: Node) -> Value:
    seeds = reshaping.flatten(node.get_input("seeds").value).cast(UINT64)
    seed, stream = reshaping.unstack(seeds, 0, 2)
    if not seeds.is_constant or not seeds.read().any():
        random_seeds = node.tracer.get_state(_RANDOM_SEEDS_KEY, np.array(sampling.make_random_seeds(), UINT64))
        node.tracer.set_state(_RANDOM_SEEDS_KEY, random_seeds + 1)  # Distinct Philox keys give independent streams.
        seed, stream = reshaping.unstack(prims.select((seed | stream).equal(0), random_seeds, seeds), 0, 2)
    generator = sampling.Generator(seed, stream, constant(0, UINT64))
    return sampling.multinomial(generator, node.get_input("logits").value, node.read_size("samples"))[0]


@register_operator("FILL")
def fill(node: Node) -> Value:
    return indexing.fill(node.read_sizes("shape"), node.get_input("value").value)


@register_operator("RANK")
def rank(node: Node) -> Value:
    return constant(node.get_input(0).rank, INT32)


def _read_paddings(node: Node) -> list[tuple[Dim, ...]]:
    return padding.read_padding_pairs(node.tracer, node.get_input("paddings").value, "paddings")


def _get_padding_value(node: Node) -> int:
    return node.output.zero_point if node.output.is_quantized else 0


def _read_nonnegative_axes(node: Node, name: str) -> list[int]:
    """Read the axes of an operation that does not accept negative axes."""
    axes = node.read_integers(name)
    if any(axis < 0 for axis in axes):
        raise InvalidModelError(f"{name} must not be negative, but is {axes}")
    return axes
