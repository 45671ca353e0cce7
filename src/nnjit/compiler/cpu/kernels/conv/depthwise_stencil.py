"""The geometry of a tile of a depthwise convolution or a pool."""

from dataclasses import dataclass
from functools import cached_property

from nnjit.prims.windows import Pair, Window


@dataclass(frozen=True)
class Stencil:
    """How a tile of results depends on the input. Input pixels are loaded once, and shared by the tile.

    Integer products take several rows of a channel in each lane, so the rows are grouped into bands.
    """

    window: Window  # the part of the whole window that one pass covers
    tile: Pair
    band: int  # rows in a lane

    @cached_property
    def rows(self) -> list[int]:
        return sorted({self.get_input_row(y, tap) for y in range(self.tile[0]) for tap in range(self.window.size[0])})

    def get_input_row(self, y: int, tap: int) -> int:
        return y * self.window.strides[0] + tap * self.window.dilations[0]

    def get_input_column(self, x: int, tap: int) -> int:
        return x * self.window.strides[1] + tap * self.window.dilations[1]

    @cached_property
    def bands(self) -> list[list[int]]:
        return [self.rows[n : n + self.band] for n in range(0, len(self.rows), self.band)]

    def get_taps(self, y: int, band: list[int]) -> tuple[int | None, ...]:
        """Return the window row that each row of a band is, for row `y` of the tile."""
        tap_by_row = {self.get_input_row(y, tap): tap for tap in range(self.window.size[0])}
        return tuple(tap_by_row.get(row) for row in band) + (None,) * (self.band - len(band))

    @cached_property
    def patterns(self) -> list[tuple[int | None, ...]]:
        """The distinct results of `get_taps`. A pass has a vector of weights for each of these in each column."""
        every = (self.get_taps(y, band) for band in self.bands for y in range(self.tile[0]))
        return [taps for taps in dict.fromkeys(every) if set(taps) != {None}]
