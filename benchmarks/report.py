"""The models' times as a Markdown table and as an SVG chart."""

import math
import platform
import re
from html import escape
from pathlib import Path
from typing import NamedTuple

from nnjit.tools.analysis.host import get_instruction_set_name

LITERT, OPENVINO = "LiteRT", "OpenVINO"
HEADINGS = {"api": "nnjit", "interpreter": "nnjit's Interpreter", "delegate": "nnjit's delegate"}
COLORS = {"nnjit": "#1f6feb", OPENVINO: "#d9822b"}

# The chart's geometry, in pixels.
LEFT, TOP, BAR_HEIGHT, ROW_HEIGHT, PLOT_WIDTH, MARGIN = 260, 72, 10, 26, 460, 50


class ModelResult(NamedTuple):
    name: str
    is_quantised: bool
    seconds: dict[str, float]  # by baseline runtime or nnjit interface
    failures: dict[str, str]  # by runtime: why it was not timed

    def get_speedup(self, baseline, runtime):
        return self.seconds[baseline] / self.seconds[runtime]


def render_table(rows, interfaces):
    """Return a Markdown table of milliseconds, with the speedup over LiteRT in parentheses."""
    columns = [LITERT, *interfaces]
    if any(OPENVINO in {**row.seconds, **row.failures} for row in rows):
        columns.append(OPENVINO)
    headings = ["Model", *(f"{HEADINGS.get(column, column)}, ms" for column in columns)]
    return format_table(headings, [[row.name, *(_format_cell(row, column) for column in columns)] for row in rows])


def format_table(headings, rows):
    """Return a Markdown table in which all columns but the first align right."""
    lines = [headings, ["---", *["---:"] * (len(headings) - 1)], *rows]
    widths = [max(map(len, cells)) for cells in zip(*lines, strict=True)]
    return "".join(f"| {' | '.join(map(str.ljust, cells, widths, strict=True))} |\n" for cells in lines)


def _format_cell(row, column):
    if column in row.failures:
        return row.failures[column]
    milliseconds = row.seconds[column] * 1e3
    text = f"{milliseconds:.{max(0, 2 - math.floor(math.log10(milliseconds)))}f}"
    return text if column == LITERT else f"{text} ({row.get_speedup(LITERT, column):.2f}x)"


def get_processor_name():
    """Return the model name that Linux reports, if any, with the instruction set that nnjit uses."""
    cpu_info = Path("/proc/cpuinfo")
    names = re.findall(r"^model name\s*: (.+)", cpu_info.read_text(), re.MULTILINE) if cpu_info.exists() else []
    return f"{names[0] if names else platform.machine()}, {get_instruction_set_name()}"


def render_chart(sections, interface, threads, processor_name, precision="full"):
    """Return an SVG bar chart of speedups on a logarithmic scale. `sections` maps each heading to its results."""
    rows = [row for heading, results in sections.items() if results for row in (heading, *results)]
    bars = [
        (row_index, series_index, name, row.get_speedup(LITERT, column))
        for row_index, row in enumerate(rows)
        if isinstance(row, ModelResult)
        for series_index, (name, column) in enumerate([("nnjit", interface), (OPENVINO, OPENVINO)])
        if column in row.seconds
    ]
    powers = [0, *(math.log2(ratio) for *_, ratio in bars)]
    low, high = math.floor(min(powers) - 0.3), math.ceil(max(powers))
    bottom = TOP + ROW_HEIGHT * len(rows)

    def get_x(ratio):
        return LEFT + PLOT_WIDTH * (math.log2(ratio) - low) / (high - low)

    title = f"Speed as a multiple of LiteRT's, on {threads} thread{'s' * (threads > 1)}"
    title += ", with relaxed precision" * (precision == "relaxed")
    elements = [_render_rectangle(0, 0, "100%", "100%", "white"), _render_text(LEFT, 20, title, size=15)]
    elements.append(_render_text(LEFT, 38, processor_name))
    for series_index, name in enumerate(dict.fromkeys(name for _, _, name, _ in bars)):
        elements += [
            _render_rectangle(LEFT + 80 * series_index, 48, BAR_HEIGHT, BAR_HEIGHT, COLORS[name]),
            _render_text(LEFT + 80 * series_index + 15, 57, name),
        ]
    for power in range(low, high + 1):
        x = get_x(2**power)
        elements.append(_render_rectangle(x, TOP - 5, 1, bottom - TOP + 5, "#ddd" if power else "#333"))
        elements.append(_render_text(x, bottom + 15, f"{2**power:g}x" if power else LITERT, "middle"))
    for row_index, row in enumerate(rows):
        y = TOP + ROW_HEIGHT * row_index + BAR_HEIGHT + 3
        is_heading = isinstance(row, str)
        elements.append(
            _render_text(10, y, row, size=15) if is_heading else _render_text(LEFT - 10, y, row.name, "end")
        )
    for row_index, series_index, name, ratio in bars:
        y, (start, end) = TOP + ROW_HEIGHT * row_index + BAR_HEIGHT * series_index, sorted([get_x(1), get_x(ratio)])
        elements.append(_render_rectangle(start, y, round(end - start, 1), BAR_HEIGHT - 1, COLORS[name]))
        x, anchor = (end + 4, "start") if ratio >= 1 else (start - 4, "end")
        elements.append(_render_text(x, y + BAR_HEIGHT - 2, f"{ratio:.2f}", anchor, size=10))
    size = f'width="{LEFT + PLOT_WIDTH + MARGIN}" height="{bottom + 25}"'
    opening_tag = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" role="img">'
    return "\n".join([opening_tag, f"<title>{escape(title)}</title>", *elements, "</svg>\n"])


def _render_rectangle(x, y, width, height, color):
    return f'<rect x="{x:.1f}" y="{y}" width="{width}" height="{height}" fill="{color}"/>'


def _render_text(x, y, content, anchor="start", size=12):
    return f'<text x="{x:.1f}" y="{y}" text-anchor="{anchor}" font-size="{size}">{escape(content)}</text>'
