"""Formats the messages of a chat as one prompt, which ends where the model's reply begins."""

import json
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from nnjit import DeadlineError, InputError
from nnjit.support import limits
from nnjit.tools.generation.metadata import Affixes, LlmMetadata

type Messages = Sequence[Mapping[str, str]]
"""Each has a `role`, which is "system", "user" or "assistant", and a `content`."""


def format_chat(messages: Messages, metadata: LlmMetadata, start_text: str, stop_text: str) -> str:
    """A template may use `start_text` as `bos_token`, and `stop_text` as `eos_token`."""
    if metadata.chat_template:
        variables = {"messages": list(map(dict, messages)), "bos_token": start_text, "eos_token": stop_text}
        return _render_template(metadata.chat_template, variables | {"add_generation_prompt": True})
    parts = [metadata.session_prefix]
    for message in messages:
        default = Affixes("", "\n\n" if message["role"] == "system" else "")
        prefix, suffix = metadata.affixes.get(message["role"], default)
        parts += [prefix, message["content"], suffix]
    return "".join(parts) + metadata.affixes.get("assistant", Affixes()).prefix


def _render_template(source: str, variables: Mapping[str, object]) -> str:
    seconds = limits.LOOP_SECONDS.value
    request = {
        "source": source,
        "variables": variables,
        "import_paths": list(map(str, sys.path)),
        "seconds": seconds + 1,
    }
    command = [sys.executable, "-I", "-S", str(Path(__file__).with_name("template_process.py"))]
    try:
        process = subprocess.run(
            command, input=json.dumps(request).encode(), capture_output=True, timeout=min(seconds, 10**6)
        )
    except subprocess.TimeoutExpired:
        raise DeadlineError(
            f"the chat template ran for over {limits.LOOP_SECONDS.variable}={seconds} seconds"
        ) from None
    if process.returncode:
        cause = process.stderr.decode(errors="replace").strip() or f"exit status {process.returncode}"
        raise InputError(f"the chat template failed: {cause}")
    return process.stdout.decode()
