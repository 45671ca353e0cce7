"""A script that renders a chat template. It reads a JSON request, and writes the text or an error message.

A template is a program from the model's file. Jinja's sandbox isolates it from Python, but bounds neither its time
nor its memory, so it runs in this separate process. The script imports nothing from nnjit, to start quickly.
"""

import contextlib
import json
import re
import resource
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

_MAX_ADDRESS_SPACE_BYTES = 1 << 30
_PROBE = "7253901846"  # text that filters such as trim, upper and tojson preserve


def render_template(source: str, variables: dict[str, Any]) -> str:
    """Use the settings and the functions that Hugging Face's templates assume."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = partial(json.dumps, ensure_ascii=False)  # Jinja's own escapes HTML
    environment.globals.update(raise_exception=_raise_exception, strftime_now=time.strftime)
    source = re.sub(r"(\{%[-+]?\s*)(end)?generation(?=\s*[-+]?%\})", r"\1\2with", source)  # it marks text for training
    template = environment.from_string(source)

    def render(convert_content: Callable[[str], object]) -> str:
        messages = [message | {"content": convert_content(message["content"])} for message in variables["messages"]]
        return template.render(variables | {"messages": messages})

    def renders_content(content: object) -> bool:
        with contextlib.suppress(Exception):
            return _PROBE in render(lambda _: content)
        return False

    # LiteRT-LM's own templates take each content as a list of parts, and silently drop a string.
    takes_parts = not renders_content(_PROBE) and renders_content(_convert_to_parts(_PROBE))
    return render(_convert_to_parts if takes_parts else str)


def _convert_to_parts(text: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text}]


def _raise_exception(message: str) -> NoReturn:
    raise ValueError(message)


def main() -> None:
    request = json.load(sys.stdin)
    sys.path[:] = request["import_paths"]
    # The limit on processor time ends this process if its parent is killed.
    for limit, value in {resource.RLIMIT_AS: _MAX_ADDRESS_SPACE_BYTES, resource.RLIMIT_CPU: request["seconds"]}.items():
        with contextlib.suppress(OSError, OverflowError, ValueError):  # the inherited limit is lower
            resource.setrlimit(limit, (value, value))
    try:
        sys.stdout.buffer.write(render_template(request["source"], request["variables"]).encode())
    except Exception as error:
        sys.exit(f"{type(error).__name__}: {error}"[:500])


if __name__ == "__main__":
    main()
