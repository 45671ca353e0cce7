"""Vector widths for given numbers of elements."""

from nnjit.ir import Dim
from nnjit.ir.symbolic import get_min_nonzero, get_upper_bound, is_static


def round_down_to_power_of_two(count: int, limit: int) -> int:
    """Return the widest vector, up to `limit`, that `count` elements fill."""
    return min(1 << (count.bit_length() - 1), limit)


def round_up_to_power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def list_widths(count: Dim, *widest: int) -> list[int]:
    """Return a few widths in descending order, such that every non-zero value of `count` fills one of them."""
    if is_static(count):
        return [
            max(
                (width for width in widest if width <= count),
                default=round_down_to_power_of_two(count or 1, count or 1),
            )
        ]
    narrowest = round_down_to_power_of_two(get_min_nonzero(count), max(widest))
    widths = {*widest, min(4, *widest), narrowest}
    return sorted(
        (width for width in widths if narrowest <= width <= max(narrowest, get_upper_bound(count))), reverse=True
    )
