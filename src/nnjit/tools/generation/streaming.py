"""Decodes tokens to text as they arrive."""

from collections.abc import Sequence

from nnjit.tools.generation.tokenization import Tokenizer

_MAX_PENDING_TOKENS = 64  # bounds the work on a model that emits invalid UTF-8


class TextStream:
    """Holds back an incomplete UTF-8 character, and text that may be the start of a stop string."""

    def __init__(self, tokenizer: Tokenizer, stop_strings: Sequence[str]) -> None:
        self.has_stopped = False
        self._tokenizer, self._stop_strings = tokenizer, stop_strings
        # Tokenizers drop a space at the start of a text, so tokens are decoded after these.
        self._context = tokenizer.encode("a")
        self._context_length = len(tokenizer.decode(self._context))
        self._pending_tokens: list[int] = []
        self._pending_text = ""

    def add_token(self, token: int) -> str:
        """Return the text that is now final."""
        self._pending_tokens.append(token)
        decoded = self._decode_pending_tokens()
        if decoded.endswith("\ufffd") and len(self._pending_tokens) < _MAX_PENDING_TOKENS:
            self._stop_at_first_match(self._pending_text + decoded.rstrip("\ufffd"))
            return ""
        self._pending_tokens = []
        self._pending_text = text = self._pending_text + decoded
        if self._stop_at_first_match(text):
            return ""
        starts = range(max(len(text) - max(map(len, self._stop_strings), default=0), 0), len(text))
        end = next((n for n in starts if any(x.startswith(text[n:]) for x in self._stop_strings)), len(text))
        self._pending_text = text[end:]
        return text[:end]

    def finish(self) -> str:
        """Return the text that was held back, without a character that the model did not complete."""
        return self._pending_text + self._decode_pending_tokens().rstrip("\ufffd")

    def _decode_pending_tokens(self) -> str:
        return self._tokenizer.decode([*self._context, *self._pending_tokens])[self._context_length :]

    def _stop_at_first_match(self, text: str) -> bool:
        if positions := [text.index(x) for x in self._stop_strings if x in text]:
            self.has_stopped, self._pending_tokens, self._pending_text = True, [], text[: min(positions)]
        return self.has_stopped
