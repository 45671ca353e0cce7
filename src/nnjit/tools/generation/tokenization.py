"""One interface to the tokenizers of Hugging Face and of SentencePiece."""

import itertools
import re
from collections.abc import Sequence
from typing import Protocol

from nnjit import InvalidModelError
from nnjit.tools.io.extras import import_extra


class Tokenizer(Protocol):
    vocabulary_size: int
    start_tokens: list[int]  # those that the tokenizer itself would put before a text
    special_tokens: list[int]

    def encode(self, text: str) -> list[int]:
        """The text of a special token becomes that token. No token is added."""

    def decode(self, tokens: Sequence[int]) -> str:
        """A special token becomes its text, and an incomplete UTF-8 sequence becomes U+FFFD."""

    def find_token(self, text: str) -> int | None:
        """Return the ID of the vocabulary entry `text`, if there is one."""


class HuggingFaceTokenizer:
    def __init__(self, content: bytes) -> None:
        tokenizers = import_extra("tokenizers", "generate", "a tokenizer.json")
        try:
            definition = tokenizers.Tokenizer.from_str(content.decode("utf-8-sig"))
            definition.padding = definition.truncation = None
            self._tokenizer = definition.compile()
            example, first_tokens = self._tokenizer.encode("a").ids, self.encode("a")[:1]
        except ValueError as error:
            raise InvalidModelError(f"the tokenizer is not a valid tokenizer.json: {error}") from None
        self.vocabulary_size = self._tokenizer.get_vocab_size()
        self.special_tokens = [token for token, entry in self._tokenizer.added_tokens.items() if entry.special]
        self.start_tokens = list(itertools.takewhile(lambda token: token not in first_tokens, example))

    def encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False).ids)

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(tokens), skip_special_tokens=False))

    def find_token(self, text: str) -> int | None:
        token: int | None = self._tokenizer.token_to_id(text)
        return token


class SentencePieceTokenizer:
    """SentencePiece neither encodes nor decodes control tokens such as `<s>`, which chat templates contain."""

    def __init__(self, content: bytes, maps_bytes_to_unicode: bool = False) -> None:
        self._processor = import_extra("sentencepiece", "generate", "a SentencePiece model").SentencePieceProcessor()
        try:
            self._processor.LoadFromSerializedProto(content)
        except (RuntimeError, OSError, ValueError) as error:
            raise InvalidModelError(f"the tokenizer is not a valid SentencePiece model: {error}") from None
        self.vocabulary_size = self._processor.get_piece_size()
        self.special_tokens = list(filter(self._processor.is_control, range(self.vocabulary_size)))
        self.start_tokens = [self._processor.bos_id()] if self._processor.bos_id() >= 0 else []
        self._control_texts = {token: self._processor.id_to_piece(token) for token in self.special_tokens}
        alternatives = sorted(self._control_texts.values(), key=len, reverse=True)
        self._control_pattern = re.compile(f"({'|'.join(map(re.escape, alternatives)) or '(?!)'})")
        self._characters = _map_bytes_to_unicode() if maps_bytes_to_unicode else None
        self._bytes = {character: bytes([byte]) for byte, character in enumerate(self._characters or ())}

    def encode(self, text: str) -> list[int]:
        tokens = []
        for index, part in enumerate(self._control_pattern.split(text)):
            if index % 2:
                tokens.append(self._processor.piece_to_id(part))
            elif self._characters:
                tokens += self._processor.encode("".join(self._characters[byte] for byte in part.encode()))
            else:
                tokens += self._processor.encode(part)
        return tokens

    def decode(self, tokens: Sequence[int]) -> str:
        text = "".join(
            "".join(map(self._control_texts.__getitem__, group)) if is_control else self._processor.decode(list(group))
            for is_control, group in itertools.groupby(tokens, self._control_texts.__contains__)
        )
        if not self._characters:
            return text
        return b"".join(self._bytes.get(character) or character.encode() for character in text).decode(errors="replace")

    def find_token(self, text: str) -> int | None:
        token: int = self._processor.piece_to_id(text)
        return token if self._processor.id_to_piece(token) == text else None


def _map_bytes_to_unicode() -> list[str]:
    """Return GPT-2's character for each byte: itself if it is visible in Latin-1, or else one from U+0100 on."""
    substitutes = map(chr, itertools.count(256))
    return [x if x.isprintable() and x != " " else next(substitutes) for x in map(chr, range(256))]
