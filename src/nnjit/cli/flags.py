"""The arguments and flags that several commands share."""

import functools
import inspect
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from nnjit import InputError
from nnjit.tools.options import Backend, Options, Precision, Task

Command = Callable[..., None]

Model = Annotated[
    Path, typer.Argument(metavar="MODEL", help="A .tflite file, or a .litertlm or .task bundle.", show_default=False)
]
Inputs = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="INPUT",
        help="By position, or as NAME=INPUT: an image, an audio file, .npy, .npz, .bin, .txt, .csv, .json, numbers "
        "such as 1,2,3, 'zeros' or 'random'. With none, all are random.",
        show_default=False,
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Seconds = Annotated[float, typer.Option(min=0, metavar="S", help="The measurement time in seconds.")]
Member = Annotated[str | None, typer.Option(metavar="NAME", help="The model to use, if a bundle has several.")]
Threads = Annotated[int | None, typer.Option(min=1, metavar="N", help="Threads for one run.")]
BackendName = Annotated[Backend, typer.Option(help="Machine code, or NumPy.")]
PrecisionName = Annotated[
    Precision | None,
    typer.Option(help="relaxed makes float layers faster, with at most the error of float16 operands."),
]
Cache = Annotated[bool, typer.Option("--cache/--no-cache", help="Cache compiled code on disk.")]

# The flag for each field of Options. The defaults come from Options.
_FLAGS: dict[str, Any] = {
    "labels": Annotated[Path | None, typer.Option(metavar="FILE", help="Class names: text, CSV, JSON or .pbtxt.")],
    "top": Annotated[int, typer.Option(min=1, metavar="N", help="The number of classes to show.")],
    "task": Annotated[Task, typer.Option(help="How to decode the outputs.")],
    "threshold": Annotated[
        float | None, typer.Option(metavar="SCORE", help="The minimum score of a box, a keypoint or a mask pixel.")
    ],
    "landmark_values": Annotated[int, typer.Option(min=2, metavar="N", help="Values per landmark.")],
    "layers": Annotated[bool, typer.Option("--layers", help="Output every layer's result.")],
    "raw": Annotated[bool, typer.Option("--raw", help="Do not dequantise the outputs.")],
    "threads": Threads,
    "backend": BackendName,
    "precision": PrecisionName,
    "cache": Cache,
    "member": Member,
    "signature": Annotated[str | None, typer.Option(metavar="KEY", help="The model's signature to use.")],
    "shapes": Annotated[
        list[str] | None,
        typer.Option(
            "--shape",
            metavar="[NAME=]1,224,224,3",
            help="An input's shape. Without names, the nth flag is for the nth input.",
        ),
    ],
    "mean": Annotated[
        str | None, typer.Option(metavar="M[,M,M]", help="A pixel from 0 to 255 becomes (pixel - M) / S.")
    ],
    "std": Annotated[str | None, typer.Option(metavar="S[,S,S]", help="See --mean.")],
    "sample_rate": Annotated[int | None, typer.Option(min=1, metavar="HZ", help="The model's audio sample rate.")],
    "quantize": Annotated[
        bool, typer.Option("--quantize", help="Numbers in text are real values, not stored integers.")
    ],
    "seed": Annotated[int, typer.Option(min=0, metavar="N", help="The seed for random inputs.")],
}
_INPUT_FLAGS = ("member", "signature", "shapes", "mean", "std", "sample_rate", "quantize", "seed")


def add_option_flags(*fields: str) -> Callable[[Command], Command]:
    """Add the preprocessing flags and the flags for `fields` to a command, which receives them as `options`."""
    names = (*fields, *_INPUT_FLAGS)

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run_with_flags(**arguments: Any) -> None:
            options = _make_options({name: arguments.pop(name) for name in names})
            command(options=options, **arguments)

        parameters = [x for x in inspect.signature(command).parameters.values() if x.name != "options"]
        parameters += map(_make_parameter, names)
        # Typer reads a command's flags from these two attributes.
        run_with_flags.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        vars(run_with_flags)["__signature__"] = inspect.Signature(parameters)
        return run_with_flags

    return decorate


def _make_parameter(name: str) -> inspect.Parameter:
    default = getattr(Options, name, None)
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=_FLAGS[name])


def _make_options(flags: dict[str, Any]) -> Options:
    flags["shapes"] = dict(parse_shape(index, text) for index, text in enumerate(flags["shapes"] or ()))
    for name in ("mean", "std"):
        flags[name] = _parse_numbers(name, flags[name])
    return Options(**flags)


def parse_shape(index: int, text: str, allows_dynamic_sizes: bool = False) -> tuple[str | int, tuple[int, ...]]:
    """Return the input's name, or else `index`, and the sizes. A dynamic size is written as -1 or ?, and becomes -1."""
    name, _, sizes = text.rpartition("=")
    size_pattern = r"(?:\d+|-1|\?)" if allows_dynamic_sizes else r"\d+"
    if not re.fullmatch(rf" ?[\[(]?({size_pattern}([,x] ?{size_pattern})*)?,?[\])]?", sizes):
        raise InputError(f"--shape takes sizes such as 1,224,224,3, not {sizes!r}")
    return name or index, tuple(-1 if size == "?" else int(size) for size in re.findall(size_pattern, sizes))


def _parse_numbers(flag: str, text: str | None) -> tuple[float, ...] | None:
    try:
        return None if text is None else tuple(float(token) for token in text.split(","))
    except ValueError:
        raise InputError(f"--{flag} takes one number, or one for each channel, not {text!r}") from None
