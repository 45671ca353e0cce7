"""Renders a profile as one self-contained HTML page, with no scripts."""

from collections import defaultdict
from importlib import resources

from nnjit.tools.analysis.profiling import Profile
from nnjit.tools.io import formatting

_COLORS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00")
_MAX_CHARTED_KINDS = 10


def to_html(report: Profile) -> str:
    import jinja2  # imported here, because no other tool needs it and it adds to every command's start-up

    seconds_by_kind = defaultdict[str, float](float)
    for timed in report.steps:
        seconds_by_kind[timed.step.kind] += timed.seconds
    kinds = sorted(seconds_by_kind.items(), key=lambda item: -item[1])[:_MAX_CHARTED_KINDS]
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(
        abbreviate=formatting.abbreviate_name,
        counted=formatting.format_count,
        duration=formatting.format_duration,
        percent=formatting.format_percent,
        printable=formatting.escape_unprintable,
        quantity=formatting.format_quantity,
        rate=formatting.format_rate,
    )
    template = resources.files(__package__).joinpath("profile.html.jinja").read_text(encoding="utf-8")
    return environment.from_string(template).render(
        report=report,
        kinds=kinds,
        colors=dict(zip((kind for kind, _ in kinds), _COLORS, strict=False)),
        total_seconds=sum(seconds_by_kind.values()),
        max_step_seconds=max((timed.seconds for timed in report.steps), default=0),
    )
