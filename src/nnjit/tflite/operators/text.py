"""Operators on text."""

from collections.abc import Iterator

import numpy as np

from nnjit.ir import Array
from nnjit.support import limits
from nnjit.support.errors import InvalidModelError, LimitError
from nnjit.tflite.node import HostNode
from nnjit.tflite.registry import register_operator

_MAX_NGRAM_COUNT = 1_000_000  # The count grows exponentially with the options.


@register_operator(
    "SKIP_GRAM",
    inputs=1,
    types={0: "string", "output": "string"},
    note="White space before the first word is skipped; LiteRT drops that word.",
    is_host_operator=True,
)
def skip_gram(node: HostNode) -> list[Array]:
    (text,), options = node.inputs, node.options
    if not text.size or options.ngram_size < 0:
        raise InvalidModelError(
            f"input must not be empty and ngram_size must not be negative, but they have {text.size} strings and "
            f"value {options.ngram_size}"
        )
    words = text.item(0).split()
    ngrams: list[bytes] = []
    if 0 < options.ngram_size <= len(words):
        output_bytes = 0
        for visited_count, word_indices in enumerate(
            _iterate_index_sequences(len(words), options.ngram_size, max(options.max_skip_size, -1))
        ):
            if visited_count > _MAX_NGRAM_COUNT:
                raise LimitError(f"n-gram count exceeds the limit of {_MAX_NGRAM_COUNT:,}")
            if options.include_all_ngrams or len(word_indices) == options.ngram_size:
                ngrams.append(b" ".join(words[index] for index in word_indices))
                output_bytes += len(ngrams[-1])
                limits.TENSOR_BYTES.check(output_bytes, "the output")
    return [np.array(ngrams, object)]


def _iterate_index_sequences(count: int, length: int, max_skip: int) -> Iterator[list[int]]:
    """Yield increasing indices below `count`, with gaps of at most `max_skip`, in depth-first post-order."""
    sequence: list[int] = []
    choices = [iter(range(count))]
    while choices:
        index = next(choices[-1], None)
        if index is not None:
            sequence.append(index)
            choices.append(iter(range(index + 1, min(index + max_skip + 2, count)) if len(sequence) < length else ()))
            continue
        choices.pop()
        if sequence:
            yield sequence
            sequence.pop()
