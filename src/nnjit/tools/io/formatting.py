"""Formats numbers, shapes and untrusted text for reports and messages."""

from collections.abc import Sequence


def escape_unprintable(text: str) -> str:
    """Replace unprintable characters with escape sequences, so that `text` cannot control a terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def abbreviate_name(name: str, width: int) -> str:
    """Shorten a tensor name to `width` characters.

    Converters join the names of fused layers with semicolons. The end of the first name identifies the layer best.
    """
    if len(name) > width and ";" in name:
        name = name.partition(";")[0] + ";…"
    return name if len(name) <= width else "…" + name[1 - width :]


def make_unique_names(names: Sequence[str]) -> list[str]:
    """Prefix every name with its index if any name is empty or duplicated."""
    if len(set(names)) == len(names) and all(names):
        return list(names)
    return [f"{index}:{name}" for index, name in enumerate(names)]


def format_duration(seconds: float) -> str:
    unit, factor = ("s", 1) if seconds >= 0.9995 else ("ms", 1e3) if seconds >= 0.9995e-3 else ("µs", 1e6)
    return f"{seconds:.0f} s" if seconds >= 100 else f"{seconds * factor:.3g} {unit}"


def format_quantity(value: float, unit: str = "") -> str:
    """Format `value` with an SI prefix. Zero with no `unit` is an empty string, for a blank table cell."""
    for prefix, factor in (("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if value >= 0.9995 * factor:
            return f"{value / factor:.3g} {prefix}{unit}"
    return f"{value:.3g} {unit}".rstrip() if value or unit else ""


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_shape(shape: Sequence[int | None] | None) -> str:
    return "[...]" if shape is None else str(list(shape)).replace("None", "?")


def format_tensor_type(dtype: object, shape: Sequence[int | None]) -> str:
    return f"{dtype}{format_shape(shape)}"


def format_percent(fraction: float | None) -> str:
    return "" if fraction is None else f"{fraction:.1%}"


def format_rate(rate: float | None) -> str:
    return "" if rate is None else f"{rate:.1f}"
