"""The options of `generate`. Each is also a flag of `nnjit generate`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from nnjit import InputError
from nnjit.tools.options import Backend, FilePath, Precision


@dataclass(frozen=True, kw_only=True)
class GenerationOptions:
    # Loading
    member: str | None = None  # the decoder in a bundle; by default its prefill-decode model
    tokenizer: FilePath | None = None  # a tokenizer.json, a SentencePiece model, or a directory with one
    chat_template: FilePath | None = None  # a Jinja template that replaces the model's
    threads: int | None = None
    backend: Backend = "native"
    cache: bool | FilePath = True
    precision: Precision | None = None

    # The prompt
    chat: bool = True  # if False, the model continues the prompt as it is
    system: str | None = None

    # Sampling. None takes the bundle's value.
    temperature: float | None = None  # 0 selects the most probable token
    top_k: int | None = None  # 0 is no limit
    top_p: float | None = None
    seed: int | None = None  # None takes entropy from the system

    # Stopping
    max_tokens: int | None = None
    stop: Sequence[str] = ()  # strings that end the text, besides the model's stop tokens

    def __post_init__(self) -> None:
        for name in ("temperature", "top_k", "seed", "max_tokens"):
            if (value := getattr(self, name)) is not None and not 0 <= value < math.inf:
                raise InputError(f"{name} must be finite and at least 0, not {value}")
        if self.top_p is not None and not 0 <= self.top_p <= 1:
            raise InputError(f"top_p must be between 0 and 1, not {self.top_p}")
        if isinstance(self.stop, str) or not all(self.stop):
            raise InputError(f"stop must be a list of non-empty strings, not {self.stop!r}")
