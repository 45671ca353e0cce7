"""Selects the micro-kernel and the tile of a matrix product."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from nnjit.compiler.cpu.kernels.gemm.microkernel import Avx2Int4Microkernel, Microkernel
from nnjit.compiler.cpu.kernels.gemm.neon import NeonMicrokernel, list_neon_microkernels
from nnjit.compiler.llvm.builder import Vector
from nnjit.compiler.llvm.isa import Isa
from nnjit.compiler.llvm.isa.arm import Neon
from nnjit.ir import INT16, INT32, UINT8, DType
from nnjit.prims import minimum
from nnjit.support.memory import divide_rounding_up

TYPICAL_ROW_COUNT = 840  # where the number is not known; many tile heights divide it
STREAM_COUNT = 4  # panels in a tile of few rows
CACHED_WEIGHT_BYTES = 256 << 10  # these stay in the L2 cache from one chunk of rows to the next


class PanelLayout(NamedTuple):
    """The layout is independent of the row count, so every signature and shape shares the weights and the rounding."""

    microkernel: Microkernel
    width: int  # nr

    @property
    def vector_count(self) -> int:
        return divide_rounding_up(self.width, self.microkernel.channels_per_vector)

    @property
    def step_bytes(self) -> int:
        """The size of one step of a panel, in the type that is multiplied."""
        return self.vector_count * self.microkernel.isa.vector_bytes


def get_panel_start(panel: Vector, width: int, channel_count: Vector | int) -> Vector:
    """Return a panel's first channel. The last panel overlaps the previous one, so that all are equally wide."""
    start: Vector = minimum(panel * width, channel_count - width)
    return start


class Tile(NamedTuple):
    row_count: int  # mr
    panel_count: int


def list_microkernels(isa: Isa, activation_type: DType, run_length: int, allows_k_split: bool) -> Iterator[Microkernel]:
    """Yield the candidates. `run_length` elements of a row are contiguous in memory."""
    if activation_type == UINT8 and isa.dot_input == INT16:  # legalisation leaves these only for 4-bit weights
        yield Avx2Int4Microkernel(isa, activation_type)
        return
    is_neon = isinstance(isa, Neon)
    yield from list_neon_microkernels(isa, activation_type) if is_neon else [Microkernel(isa, activation_type)]
    for k_split in (2, 4, 8, 16):
        candidate = (NeonMicrokernel if is_neon else Microkernel)(isa, activation_type, k_split)
        if allows_k_split and k_split <= isa.lanes(INT32) and not run_length % candidate.kr:
            yield candidate


@lru_cache(maxsize=4096)
def select_panel_layout(
    isa: Isa,
    activation_type: DType,
    channel_count: int,
    run_length: int,
    depth: int,
    allows_k_split: bool = True,
    max_kr: int = 64,
) -> PanelLayout:
    candidates = list_microkernels(isa, activation_type, run_length, allows_k_split)
    return select_fastest_layout([x for x in candidates if x.kr <= max_kr or x.k_split == 1], channel_count, depth)


def select_fastest_layout(microkernels: Sequence[Microkernel], channel_count: int, depth: int) -> PanelLayout:
    layouts = [
        PanelLayout(microkernel, min(channel_count, vector_count * microkernel.channels_per_vector))
        for microkernel in microkernels
        for vector_count in range(1, microkernel.max_panel_vectors + 1)
    ]
    return min(layouts, key=lambda layout: _find_best_tile(layout, TYPICAL_ROW_COUNT, channel_count, depth, 1)[0])


def select_tile(layout: PanelLayout, row_count: int, channel_count: int, depth: int, max_panels: int) -> Tile:
    return _find_best_tile(layout, row_count, channel_count, depth, max_panels)[1]


@lru_cache(maxsize=4096)
def _find_best_tile(
    layout: PanelLayout, row_count: int, channel_count: int, depth: int, max_panels: int
) -> tuple[float, Tile]:
    microkernel, total_panels = layout.microkernel, divide_rounding_up(channel_count, layout.width)

    def estimate_cycles(tile: Tile) -> float:
        cycles = microkernel.estimate_cycles(
            depth / microkernel.kr, tile.row_count, tile.panel_count * layout.vector_count
        )
        if max_panels > 1:  # so few rows are bound by memory, which is faster with several streams
            cycles += depth / microkernel.kr * layout.vector_count * max(0, STREAM_COUNT - tile.panel_count)
        cycles += microkernel.estimate_epilogue_cycles(*tile, layout.width)
        return (
            cycles * divide_rounding_up(row_count, tile.row_count) * divide_rounding_up(total_panels, tile.panel_count)
        )

    return min(
        (estimate_cycles(tile), tile)
        for panel_count in range(
            1, max(1, min(total_panels, max_panels, microkernel.max_tile_vectors // layout.vector_count)) + 1
        )
        for rows in range(1, min(row_count, max(1, microkernel.get_max_rows(panel_count * layout.vector_count))) + 1)
        for tile in [Tile(rows, panel_count)]
    )
