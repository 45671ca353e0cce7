"""Decides whether Winograd's method is valid and profitable for a convolution, and with which algorithm."""

import dataclasses
import itertools
import math
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from nnjit.compiler.cpu.kernels.gemm.selection import (
    CACHED_WEIGHT_BYTES,
    PanelLayout,
    Tile,
    list_microkernels,
    select_tile,
)
from nnjit.compiler.cpu.kernels.winograd.algorithms import (
    Algorithm2d,
    compute_gain,
    list_algorithms,
    list_planes,
)
from nnjit.compiler.cpu.kernels.winograd.int16_weights import INT16_ALGORITHM, quantize_transformed_weights
from nnjit.compiler.cpu.kernels.winograd.transforms import count_lost_bits
from nnjit.compiler.cpu.lowering import LoweringContext
from nnjit.compiler.llvm.isa import Isa
from nnjit.compiler.weight_format import measure_magnitudes
from nnjit.ir import FLOAT32, INT16, INT32, DType, Value
from nnjit.ir.symbolic import estimate_dim, is_static
from nnjit.prims.contractions import Convolution
from nnjit.support.memory import divide_rounding_up, round_up

_MIN_CHANNELS = 8
_TYPICAL_INT16_DEPTH = 128  # of a block of relaxed weights
_MAX_DIRECT_TAPS = 7
_MAX_WEIGHT_BYTES = 32 << 20
_MIN_SPEEDUP = 1.1
_MIN_SAVED_CYCLES = 10_000  # less does not amortise the kernels' compile time
_WEIGHT_BYTES_PER_CYCLE = 10
_OPERATIONS_PER_WEIGHT_VECTOR = 4.8  # of an online transform
_MAX_ONLINE_INPUT_BYTES = 320 << 10  # every panel reads all transformed inputs, so they must stay in the L2 cache
_ONLINE_CHANNEL_ALIGNMENT = 16  # so that the channels divide into equal blocks of many steps
_MIN_ONLINE_WEIGHT_COUNT = 2_000_000  # of a graph; the transformed weights of a smaller one stay in the cache
_MIN_ONLINE_EXPANSION = 3  # of weights by their transform; less does not repay transforming them in each run
_SCRATCH_BYTES = 64 << 10  # for the operands and the sums of one chunk of tiles
_MIN_CHUNK_TILES = 32
_MIN_STREAMING_CHUNK_TILES = 64  # if the weights do not stay in the cache


class WinogradPlan(NamedTuple):
    algorithm: Algorithm2d
    layout: PanelLayout
    tile: Tile
    max_chunk_tiles: int
    cycles: float
    weight_cycles: float  # to transform the weights, if each run does that

    @property
    def is_online(self) -> bool:
        return self.algorithm.vertical.scales_planes

    def has_relaxed_operands(self, input_type: DType) -> bool:
        return input_type == FLOAT32 and self.layout.microkernel.activation_type == INT16


class _Problem(NamedTuple):
    isa: Isa
    dtype: DType  # of the input
    result_shape: tuple[int, ...]  # estimated
    channel_count: int
    allows_online: bool


def select_plan(value: Value, anchor: Convolution, context: LoweringContext) -> WinogradPlan | None:
    x, weights = value.operands[:2]
    window, channel_count = anchor.window, weights.shape[3]
    is_dense = (anchor.groups, window.dilations) == (1, (1, 1)) and weights.is_constant
    if not is_dense or 3 not in window.size or max(window.size) > _MAX_DIRECT_TAPS:
        return None
    if min(weights.shape[0], channel_count) < _MIN_CHANNELS or (x.dtype != FLOAT32 and not anchor.max_input):
        return None
    allows_online = all(map(is_static, value.shape[1:])) and context.weight_count >= _MIN_ONLINE_WEIGHT_COUNT
    problem = _Problem(context.isa, x.dtype, tuple(map(estimate_dim, value.shape)), channel_count, allows_online)
    direct, *others = itertools.starmap(
        Algorithm2d, itertools.product(*map(list_algorithms, window.size, window.strides))
    )
    direct_plan = _create_plan(problem, direct, x.dtype, is_direct=True)
    direct_cycles = direct_plan.cycles if direct_plan else math.inf
    plans: Iterable[WinogradPlan] = filter(
        None, (_create_plan(problem, algorithm, FLOAT32 if x.dtype == FLOAT32 else INT16) for algorithm in others)
    )
    if context.is_relaxed and x.dtype == FLOAT32 and context.isa.has_pair_products and INT16_ALGORITHM in others:
        plans = itertools.chain(plans, filter(None, [_create_plan(problem, INT16_ALGORITHM, INT16)]))
    for plan in sorted(plans, key=lambda plan: plan.cycles):
        if plan.cycles > min(direct_cycles / _MIN_SPEEDUP, direct_cycles - _MIN_SAVED_CYCLES):
            break
        if _is_accurate(plan.algorithm, anchor.max_input or 0, weights, context) and (
            not plan.has_relaxed_operands(x.dtype) or quantize_transformed_weights(weights, context)
        ):
            return plan
    return None


def _is_accurate(algorithm: Algorithm2d, max_input: int, weights: Value, context: LoweringContext) -> bool:
    """In floats, an algorithm that is not local lets an outlier's rounding error reach other windows."""
    max_weight, max_row_sum = measure_magnitudes(weights, context.weights)
    transformed_weight = max_weight * compute_gain(algorithm, "transform_weights")
    if weights.dtype == FLOAT32:
        is_finite = transformed_weight < float(np.finfo(FLOAT32).max)
        return is_finite and (context.is_relaxed or all(x.is_local for x in algorithm))
    max_operand = max(transformed_weight, max_input * compute_gain(algorithm, "transform_input"))
    return max_operand < 2**15 and max_row_sum * max_input < 2 ** (31 - count_lost_bits(algorithm))


@lru_cache(maxsize=4096)
def _create_plan(
    problem: _Problem, algorithm: Algorithm2d, operand_type: DType, is_direct: bool = False
) -> WinogradPlan | None:
    isa, _, (batch, *size, output_count), channel_count, _ = problem
    tile_count = batch * math.prod(map(divide_rounding_up, size, [x.output_count for x in algorithm]))
    plane_count, operand_bytes = (
        len(list_planes(algorithm)),
        algorithm.product_count * channel_count * operand_type.itemsize,
    )
    weight_bytes = operand_bytes * output_count
    min_tiles = _MIN_CHUNK_TILES if weight_bytes <= 8 * CACHED_WEIGHT_BYTES else _MIN_STREAMING_CHUNK_TILES
    max_tiles = max(min_tiles, _SCRATCH_BYTES // (operand_bytes + plane_count * output_count * INT32.itemsize))
    chunk_count = 1 if is_direct else divide_rounding_up(tile_count, max_tiles)
    chunk_tiles = divide_rounding_up(tile_count, chunk_count)
    is_online = (
        not is_direct and chunk_count == 1 and _prefers_online_transform(problem, algorithm, operand_bytes, tile_count)
    )
    streamed_bytes = _count_plain_bytes(problem, algorithm) if is_direct or is_online else weight_bytes
    overhead, weight_cycles = max(0, streamed_bytes - CACHED_WEIGHT_BYTES) / _WEIGHT_BYTES_PER_CYCLE, 0.0
    if is_online:
        algorithm = Algorithm2d(*(dataclasses.replace(x, scales_planes=True) for x in algorithm))
        operations_per_cycle = 4 if operand_type == INT16 and isa.dot_temporaries else 2
        weight_cycles = weight_bytes / isa.vector_bytes * _OPERATIONS_PER_WEIGHT_VECTOR / operations_per_cycle
        overhead, max_tiles = overhead + weight_cycles, tile_count  # a larger batch runs in chunks of this size
    if not is_direct:
        overhead += tile_count * _estimate_transform_cycles(problem, algorithm, operand_type) + 300 * chunk_count
    plans = []
    for microkernel in list_microkernels(isa, operand_type, channel_count, allows_k_split=False):
        if not is_direct and (channel_count % microkernel.kr or weight_bytes > _MAX_WEIGHT_BYTES):
            continue
        for vector_count in range(1, 5):
            layout = PanelLayout(microkernel, min(output_count, vector_count * microkernel.channels_per_vector))
            if is_online and layout.width % isa.lanes(INT32):  # its kernel stores whole vectors
                continue
            tile = select_tile(layout, chunk_tiles, output_count, channel_count, 1)
            step_count = algorithm.product_count * channel_count / microkernel.kr
            cycles = microkernel.estimate_cycles(step_count, tile.row_count, layout.vector_count)
            if (problem.dtype, operand_type) == (FLOAT32, INT16):  # unlike an FMA, a step may need separate additions
                cycles *= 1 + isa.dot_temporaries / 4
            cycles += plane_count * (tile.row_count * layout.width / isa.lanes(INT32) + 12)
            cycles *= (
                chunk_count
                * divide_rounding_up(chunk_tiles, tile.row_count)
                * divide_rounding_up(output_count, layout.width)
            )
            plans.append(
                WinogradPlan(
                    algorithm, layout, tile, round_up(max_tiles, tile.row_count), cycles + overhead, weight_cycles
                )
            )
    return min(plans, key=lambda plan: plan.cycles, default=None)


def _count_plain_bytes(problem: _Problem, algorithm: Algorithm2d) -> int:
    """Return the size of the untransformed weights. Kernels widen 8-bit ones as they read them."""
    weight_count = math.prod(x.tap_count for x in algorithm) * problem.channel_count * problem.result_shape[3]
    return weight_count * (FLOAT32.itemsize if problem.dtype == FLOAT32 else 1)


def _prefers_online_transform(problem: _Problem, algorithm: Algorithm2d, operand_bytes: int, tile_count: int) -> bool:
    """Return whether each run should transform the weights, rather than read transformed ones from memory."""
    min_weight_bytes = max(CACHED_WEIGHT_BYTES, _MIN_ONLINE_EXPANSION * _count_plain_bytes(problem, algorithm))
    return (
        problem.allows_online
        and not problem.channel_count % _ONLINE_CHANNEL_ALIGNMENT
        and len(list_planes(algorithm)) == algorithm.product_count
        and operand_bytes * problem.result_shape[3] > min_weight_bytes
        and operand_bytes * tile_count <= _MAX_ONLINE_INPUT_BYTES
    )


def _estimate_transform_cycles(problem: _Problem, algorithm: Algorithm2d, operand_type: DType) -> float:
    """For one tile. An algorithm that is not local has about twice the arithmetic for each value."""
    cycles_per_value = 1.2 if all(x.is_local for x in algorithm) else 2
    input_vectors = divide_rounding_up(problem.channel_count, problem.isa.lanes(operand_type))
    output_vectors = divide_rounding_up(problem.result_shape[3], problem.isa.lanes(INT32))
    value_count = input_vectors * algorithm.product_count + output_vectors * len(list_planes(algorithm))
    cycles = 40 + value_count * cycles_per_value
    if (problem.dtype, operand_type) == (FLOAT32, INT16):  # the operands are quantised, and the sums are scaled
        block_count = divide_rounding_up(problem.channel_count, _TYPICAL_INT16_DEPTH)
        cycles += algorithm.product_count * (8 * input_vectors + block_count * (20 + 2 * output_vectors))
    return cycles
