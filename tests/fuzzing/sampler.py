"""Random choices that favour edge cases."""

import numpy as np
from hypothesis import strategies as st

EDGE_FLOATS = [0.0, -0.0, 0.5, -0.5, 1.5, 2.5, 1e-40, 6e-8, 65520.0, 2.0**31, -(2.0**63), 3e38, np.inf, -np.inf, np.nan]
_CHANNEL_COUNTS = [1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 24, 31, 32, 33, 48, 65, 70]
# Hypothesis also tries the literals of every imported module that are in a range. None is near this offset, so the
# examples do not depend on which tests ran before.
_OFFSET = 7 * 10**12


class Sampler:
    """Makes a case's structural choices with `draw_integer`, which Hypothesis shrinks. One seed gives all arrays."""

    def __init__(self, draw_integer):
        """`draw_integer(low, high)` includes both ends."""
        self.draw_integer = draw_integer
        self.generator = np.random.default_rng(draw_integer(0, 2**20))

    @classmethod
    def from_seed(cls, *seed):
        """For a fixed sample of cases, without Hypothesis."""
        generator = np.random.default_rng(seed)
        return cls(lambda low, high: int(generator.integers(low, high, endpoint=True)))

    def draw_choice(self, choices):
        """It shrinks towards the first."""
        return list(choices)[self.draw_integer(0, len(choices) - 1)]

    def draw_flag(self, probability=0.5):
        """It shrinks towards False."""
        return self.draw_integer(1, 20) > 20 * (1 - probability)

    def draw_permutation(self, count):
        remaining = list(range(count))
        return [remaining.pop(self.draw_integer(0, len(remaining) - 1)) for _ in range(count)]

    def draw_channel_count(self):
        """Mostly next to a multiple of some vector's lane count."""
        return self.draw_choice(_CHANNEL_COUNTS)

    def generate_reals(self, low, high, shape=None):
        return self.generator.uniform(low, high, shape)

    def generate_integers(self, shape, dtype, low=None, high=None):
        low, high = np.iinfo(dtype).min if low is None else low, np.iinfo(dtype).max if high is None else high
        return np.asarray(self.generator.integers(low, high, shape, dtype, endpoint=True))

    def generate_edge_cases(self, shape, dtype):
        """Values of every magnitude, with many from the edges of the type."""
        dtype = np.dtype(dtype)
        if dtype.kind == "b":
            return self.generate_integers(shape, "uint8", 0, 1).astype(bool)
        if dtype.kind == "f":
            plain = self.generate_reals(-1, 1, shape) * 4.0 ** self.generate_integers(shape, "int8", -4, 9)
            edges = EDGE_FLOATS
        else:
            shifts = self.generate_integers(shape, dtype, 0, 8 * dtype.itemsize - 1)
            plain, low, high = self.generate_integers(shape, dtype) >> shifts, np.iinfo(dtype).min, np.iinfo(dtype).max
            edges = [low, low + 1, max(low, -1), 0, 1, high - 1, high]
        with np.errstate(over="ignore"):
            special = np.array(edges, dtype)[self.generate_integers(shape, "int8", 0, len(edges) - 1)]
            return np.asarray(np.where(self.generate_reals(0, 1, shape) < 0.3, special, np.asarray(plain, dtype)))


@st.composite
def make_strategy(draw, draw_case, *arguments, **options):
    """Return the strategy of `draw_case(sampler, *arguments, **options)`."""
    sampler = Sampler(lambda low, high: low + draw(st.integers(_OFFSET, _OFFSET + high - low)) - _OFFSET)
    return draw_case(sampler, *arguments, **options)
