"""nnjit demo"""

from nnjit import tools
from nnjit.cli import flags
from nnjit.cli.terminal import print_json, print_line
from nnjit.tools.io.formatting import format_duration

_GREY_RAMP = " .:+#"
_COLUMN_WIDTH = 20


def demo(json: flags.Json = False) -> None:
    """Classify handwritten digits with a model that ships with nnjit."""
    report = tools.demo()
    if json:
        print_json(report)
        return
    columns = [
        [
            "".join(2 * _GREY_RAMP[round(intensity * (len(_GREY_RAMP) - 1))] for intensity in row)
            for row in sample.image[..., 0].tolist()
        ]
        + [f"  {sample.digit}, predicted {sample.prediction}", f"  score {sample.score:.3f}"]
        for sample in report.samples
    ]
    for parts in zip(*columns, strict=True):
        print_line("".join(part.ljust(_COLUMN_WIDTH) for part in parts).rstrip())
    print_line()
    print_line(
        f"accuracy  {report.correct / report.digits:.1%}: {report.correct} of {report.digits} held-out digits", "bold"
    )
    run_time, start_up_time = format_duration(report.seconds_per_digit), format_duration(report.start_up_seconds)
    print_line(f"time      {run_time} per digit, after {start_up_time} of start-up")
    print_line(
        f"exact     {'every byte equals' if report.equals_reference else 'NO: some bytes differ from'} the reference"
    )
    print_line(f"model     {report.model}")
