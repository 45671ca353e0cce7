"""`generate` and `TextGenerator`."""

import dataclasses
import time
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np

from nnjit import InputError, InvalidModelError, Model, UnsupportedError
from nnjit.ir import Array
from nnjit.tools.generation.assets import load_assets
from nnjit.tools.generation.chat import Messages, format_chat
from nnjit.tools.generation.decoder import Decoder, Session
from nnjit.tools.generation.metadata import TokenSpelling
from nnjit.tools.generation.options import GenerationOptions
from nnjit.tools.generation.sampling import Sampler
from nnjit.tools.generation.streaming import TextStream
from nnjit.tools.inference.model_context import ModelSource

type StopReason = Literal["stop", "max_tokens", "cache_full"]

_LOADING_OPTIONS = {"member", "tokenizer", "chat_template", "threads", "backend", "cache", "precision"}


@dataclass(frozen=True)
class Generation:
    """The rates leave out compilation, and the time that the caller spends on each piece of text."""

    text: str
    tokens: list[int]  # every sampled token, including the one that stopped the text
    prompt_tokens: list[int]
    stop_reason: StopReason
    prefill_tokens_per_second: float | None  # None if no token was processed
    decode_tokens_per_second: float | None


class TextGenerator:
    """A loaded language model. Each generation has its own KV cache, so several threads may use one at once."""

    def __init__(self, model: ModelSource, options: GenerationOptions | None = None) -> None:
        self.options = options = options or GenerationOptions()
        decoder, embedders, self._tokenizer, self._metadata = load_assets(model, options)
        compile_model = partial(
            Model.compile,
            threads=options.threads,
            backend=options.backend,
            cache=options.cache,
            precision=options.precision,
        )
        self._decoder = Decoder(decoder, embedders, self._metadata.max_token_count, compile_model)
        start_token, tokenizer = self._metadata.start_token, self._tokenizer
        self._start_tokens = tokenizer.start_tokens if start_token is None else self._resolve_tokens(start_token)
        stops = [self._resolve_tokens(spelling) for spelling in self._metadata.stop_tokens]
        self._stop_tokens = [tokens[0] for tokens in stops if len(tokens) == 1] if stops else tokenizer.special_tokens
        self._stop_strings = [
            spelling if isinstance(spelling, str) else tokenizer.decode(tokens)
            for spelling, tokens in zip(self._metadata.stop_tokens, stops, strict=True)
            if len(tokens) > 1
        ]

    def __call__(
        self, prompt: str | Messages, on_text: Callable[[str], object] | None = None, **changes: Any
    ) -> Generation:
        """Generate the whole text, and pass each new piece to `on_text`. `changes` replace fields of the options."""
        pieces = self.stream(prompt, **changes)
        while True:
            try:
                piece = next(pieces)
            except StopIteration as end:
                generation: Generation = end.value
                return generation
            if on_text:
                on_text(piece)

    def stream(self, prompt: str | Messages, **changes: Any) -> Generator[str, None, Generation]:
        """Return a generator of pieces of text, each made of whole characters. It returns the report."""
        if fixed := sorted(_LOADING_OPTIONS.intersection(changes)):
            raise InputError(f"the options {fixed} cannot change after the TextGenerator is created")
        options = dataclasses.replace(self.options, **changes)
        return self._generate_text(self._encode_prompt(prompt, options), options)

    def _generate_text(self, prompt_tokens: list[int], options: GenerationOptions) -> Generator[str, None, Generation]:
        decoder, session = self._decoder, Session(self._decoder)
        logits = self._select_logits(session.prepare(decoder.decode)["logits"], prompt_tokens)
        suppressed_tokens = [token for token in self._metadata.suppressed_tokens if 0 <= token < len(logits)]
        sampler, stop_tokens = self._create_sampler(options), set(self._stop_tokens)
        stream = TextStream(self._tokenizer, [*filter(None, self._stop_strings), *options.stop])
        prefill_rate = self._prefill(session, prompt_tokens[:-1])  # only `decode` always returns logits

        tokens: list[int] = []
        pieces, decode_seconds = [], 0.0
        stop_reason: StopReason = "cache_full"
        for position in range(len(prompt_tokens) - 1, decoder.max_token_count):
            if len(tokens) == options.max_tokens:
                break
            start_time = time.perf_counter()
            session.run(decoder.decode, (tokens or prompt_tokens)[-1:], position)
            if suppressed_tokens:
                logits[suppressed_tokens] = -np.inf
            tokens.append(token := sampler.sample_token(logits.astype(np.float32, copy=False)))
            piece = "" if token in stop_tokens else stream.add_token(token)
            decode_seconds += time.perf_counter() - start_time
            if piece:
                pieces.append(piece)
                yield piece
            if token in stop_tokens or stream.has_stopped:
                stop_reason = "stop"
                break
        if stop_reason != "stop" and len(tokens) == options.max_tokens:
            stop_reason = "max_tokens"
        if piece := stream.finish():
            pieces.append(piece)
            yield piece
        decode_rate = len(tokens) / decode_seconds if tokens else None
        return Generation("".join(pieces), tokens, prompt_tokens, stop_reason, prefill_rate, decode_rate)

    def _prefill(self, session: Session, tokens: list[int]) -> float | None:
        """Put `tokens` in the session's cache, and return the tokens per second."""
        runs = self._decoder.plan_prefill(len(tokens))
        for signature, _ in runs:
            session.prepare(signature)
        start_time = time.perf_counter()
        for signature, start in runs:
            session.run(signature, tokens[start : start + signature.length], start)
        return len(tokens) / (time.perf_counter() - start_time) if tokens else None

    def _select_logits(self, output: Array, prompt_tokens: list[int]) -> Array:
        """Return a view of the logits without those that only pad the vocabulary."""
        if output.dtype.kind != "f" or not output.size or output.shape[-1:] != (output.size,):
            raise UnsupportedError(f"'logits' must be floats for one token, not {output.dtype}{list(output.shape)}")
        if max(prompt_tokens) >= output.size:
            raise InputError(
                f"the tokenizer does not match the model: the prompt has token {max(prompt_tokens)}, "
                f"but the model has {output.size} logits"
            )
        return output.reshape(-1)[: self._tokenizer.vocabulary_size]

    def _create_sampler(self, options: GenerationOptions) -> Sampler:
        """With no temperature from anywhere, sampling is greedy unless another option asks for randomness."""
        metadata = self._metadata
        is_random = any(value is not None for value in (options.top_k, options.top_p, options.seed))
        return Sampler(
            next(x for x in (options.temperature, metadata.temperature, float(is_random)) if x is not None),
            next(x for x in (options.top_k, metadata.top_k, 0) if x is not None),
            next(x for x in (options.top_p, metadata.top_p, 1) if x is not None),
            options.seed,
        )

    def _encode_prompt(self, prompt: str | Messages, options: GenerationOptions) -> list[int]:
        tokens = self._tokenizer.encode(self._format_prompt(prompt, options))
        if tokens[: len(self._start_tokens)] != self._start_tokens:  # many templates write the start token themselves
            tokens = self._start_tokens + tokens
        if not tokens:
            raise InputError("the prompt is empty, and the model has no start token")
        if len(tokens) > (limit := self._decoder.max_token_count):
            raise InputError(f"the prompt has {len(tokens):,} tokens, but the model's KV cache holds {limit:,}")
        return tokens

    def _format_prompt(self, prompt: str | Messages, options: GenerationOptions) -> str:
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        _check_messages(messages)
        if options.system is not None:
            _check_messages(messages := [{"role": "system", "content": options.system}, *messages])
        if options.chat:
            texts = (self._tokenizer.decode(tokens) for tokens in (self._start_tokens, self._stop_tokens[:1]))
            return format_chat(messages, self._metadata, *texts)
        if not isinstance(prompt, str) or options.system is not None:
            raise InputError("with chat=False (--no-chat), the prompt must be a string, with no system message")
        return prompt

    def _resolve_tokens(self, spelling: TokenSpelling) -> list[int]:
        if isinstance(spelling, str):
            token = self._tokenizer.find_token(spelling) if spelling else None
            return self._tokenizer.encode(spelling) if token is None else [token]
        if not all(0 <= token < self._tokenizer.vocabulary_size for token in spelling):
            raise InvalidModelError(
                f"the metadata has tokens {list(spelling)}, but the tokenizer has {self._tokenizer.vocabulary_size}"
            )
        return list(spelling)


def generate(
    model: ModelSource,
    prompt: str | Messages,
    options: GenerationOptions | None = None,
    on_text: Callable[[str], object] | None = None,
) -> Generation:
    """Generate a reply to `prompt`, which is a user's message or a chat. `on_text` gets each piece as it is ready."""
    return TextGenerator(model, options)(prompt, on_text)


def _check_messages(messages: Any) -> None:
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError(f"the prompt must be a string or a non-empty list of messages, not {messages!r:.80}")
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping) or not all(
            isinstance(message.get(key), str) for key in ("role", "content")
        ):
            raise InputError(f"message {index} must map 'role' and 'content' to strings, but is {message!r:.80}")
        try:
            message["content"].encode()
        except UnicodeEncodeError as error:
            raise InputError(f"the {message['role']} message is not valid UTF-8 at character {error.start}") from None
