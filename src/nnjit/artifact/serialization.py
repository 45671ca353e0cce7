"""Artifacts as cache entries: the length of a JSON header, the header, and the aligned arrays that it lists."""

import json
from collections.abc import Buffer
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nnjit.artifact.artifact import Artifact, Assertion, LoopInfo, TensorUse
from nnjit.artifact.target import Target
from nnjit.artifact.weights import Segment, WeightStore
from nnjit.jit.loader import CodeImage
from nnjit.support.memory import ALIGNMENT, round_up

_LENGTH_BYTES = 8

type Json = Any


class ArchiveWriter:
    def __init__(self) -> None:
        self._pieces: list[Buffer] = []
        self._nbytes = 0

    def add_array(self, array: NDArray[Any]) -> Json:
        """Return the reference to put in the header."""
        offset, self._nbytes = self._nbytes, self._nbytes + round_up(array.nbytes)
        self._pieces += [array.ravel().view(np.uint8).data, bytes(-array.nbytes % ALIGNMENT)]
        return [offset, array.dtype.str, array.shape]

    def add_code(self, image: CodeImage) -> Json:
        return [self.add_array(np.frombuffer(image.content, np.uint8)), image.exports, image.imports]

    def add_artifact(self, artifact: Artifact) -> Json:
        """Every segment but the first must be in the cache."""
        own_segment, *shared_segments = artifact.segments
        return {
            "code": self.add_code(artifact.code),
            "plan": self.add_array(artifact.plan),
            "constants": self.add_array(own_segment.memory),
            "segments": [segment.key for segment in shared_segments],
            "tensors": [[(x.dtype.str, *x[1:]) for x in side] for side in (artifact.inputs, artifact.outputs)],
            "assertions": artifact.assertions,
            "loops": artifact.loops,
        }

    def finish(self, header: Json) -> list[Buffer]:
        text = json.dumps(header).encode()
        text = text.ljust(round_up(_LENGTH_BYTES + len(text)) - _LENGTH_BYTES)
        return [len(text).to_bytes(_LENGTH_BYTES, "little"), text, *self._pieces]


class ArchiveReader:
    def __init__(self, content: NDArray[np.uint8]) -> None:
        end = _LENGTH_BYTES + int.from_bytes(content[:_LENGTH_BYTES].tobytes(), "little")
        self.header: Json = json.loads(content[_LENGTH_BYTES:end].tobytes())
        self._data = content[end:]

    def read_array(self, reference: Json) -> NDArray[Any]:
        offset, dtype, shape = reference
        return np.ndarray(shape, dtype, self._data, offset)

    def read_code(self, reference: Json) -> CodeImage:
        content, exports, imports = reference
        return CodeImage(self.read_array(content).tobytes(), exports, imports)

    def read_artifact(self, fields: Json, target: Target, weights: WeightStore) -> Artifact | None:
        """Return None if a segment is missing or damaged."""
        segments = [segment for key in fields["segments"] if (segment := weights.open_segment(key))]
        if len(segments) != len(fields["segments"]):
            return None
        inputs, outputs = ([TensorUse(np.dtype(x[0]), *x[1:]) for x in side] for side in fields["tensors"])
        return Artifact(
            target,
            self.read_code(fields["code"]),
            self.read_array(fields["plan"]),
            [Segment(self.read_array(fields["constants"])), *segments],
            inputs,
            outputs,
            [Assertion(*assertion) for assertion in fields["assertions"]],
            [LoopInfo(*loop) for loop in fields["loops"]],
        )
