import pytest

from nnjit.tools.io.formatting import abbreviate_name, format_duration, format_quantity


@pytest.mark.parametrize(
    ("seconds", "expected"),
    [(4.2e-6, "4.2 µs"), (0.9996e-3, "1 ms"), (0.0123, "12.3 ms"), (1.5, "1.5 s"), (1234, "1234 s")],
)
def test_format_duration(seconds, expected):
    assert format_duration(seconds) == expected


@pytest.mark.parametrize(("value", "expected"), [(0, "0 B"), (999, "999 B"), (999_600, "1 MB"), (2.5e9, "2.5 GB")])
def test_format_quantity(value, expected):
    assert format_quantity(value, "B") == expected


def test_abbreviate_name_keeps_the_end_of_the_first_fused_name():
    assert abbreviate_name("model/block/relu;model/block/add", 8) == "…/relu;…"
