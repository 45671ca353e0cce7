"""The constants of one artifact: small ones in its own segment, and large ones in the model's WeightStore."""

from collections.abc import Callable, Hashable, Iterable

import numpy as np

from nnjit.artifact.weights import Segment, WeightLocation, WeightStore
from nnjit.compiler.cpu.memref import Buffer, BufferKind, MemRef, make_contiguous_ref
from nnjit.ir import UINT8, Array, TensorType, Value
from nnjit.ir.evaluation import iterate_row_chunks
from nnjit.support.memory import ALIGNMENT, allocate_aligned

_MAX_INLINE_BYTES = 16 << 10


class ConstantPool:
    def __init__(self, weights: WeightStore) -> None:
        self.locations: dict[Buffer, WeightLocation] = {}
        self._weights = weights
        self._artifact_segment, self._artifact_bytes = Segment(np.empty(0, UINT8)), bytearray()
        self._buffers: dict[Hashable, Buffer] = {}
        self._pending: dict[Buffer, tuple[Hashable, Callable[[], Iterable[Array]]]] = {}

    def add_value(self, value: Value) -> MemRef:
        def generate_chunks() -> Iterable[Array]:
            # A single row may be a reduction of a large tensor, which only `read` computes in chunks.
            is_chunked = value.rank and value.shape[0] > 1 and value.type.nbytes > _MAX_INLINE_BYTES
            return iterate_row_chunks(value) if is_chunked else [value.read()]

        return make_contiguous_ref(self.add_chunks(value.constant_key, value.type.nbytes, generate_chunks), value.type)

    def add_array(self, array: Array) -> MemRef:
        buffer = self.add_chunks(array.tobytes(), array.nbytes, lambda: [array])
        return make_contiguous_ref(buffer, TensorType(array.dtype, array.shape))

    def add_chunks(self, key: Hashable, nbytes: int, generate_chunks: Callable[[], Iterable[Array]]) -> Buffer:
        """Return the buffer of the concatenated chunks, about `nbytes` in all. Equal keys must mean equal contents."""
        if key not in self._buffers:
            buffer = self._buffers[key] = Buffer(nbytes, BufferKind.CONSTANT)
            self._pending[buffer] = key, generate_chunks
        return self._buffers[key]

    def _store_pending(self, order: Iterable[Buffer]) -> None:
        for buffer in dict.fromkeys([*filter(self._pending.__contains__, order), *self._pending]):
            key, generate_chunks = self._pending[buffer]
            if buffer.nbytes > _MAX_INLINE_BYTES:
                self.locations[buffer] = self._weights.add(key, generate_chunks)
            else:
                self._artifact_bytes += bytes(-len(self._artifact_bytes) % ALIGNMENT)
                offset = len(self._artifact_bytes)
                self._artifact_bytes += b"".join(chunk.tobytes() for chunk in generate_chunks())
                self.locations[buffer] = WeightLocation(
                    self._artifact_segment, offset, len(self._artifact_bytes) - offset
                )

    def finish(self, order: Iterable[Buffer], isolates_buffers: bool) -> list[Segment]:
        """Compute and store every constant, and return the segments that `locations` refers to.

        This is deferred, so that LLVM compiles the kernels meanwhile. `order` is that of the buffers' first uses, so
        that a prefetch past the end of one layer's weights fetches the next layer's.
        """
        with self._weights.open_transaction():
            self._store_pending(order)
        self._artifact_segment.memory = allocate_aligned(len(self._artifact_bytes))
        self._artifact_segment.memory[:] = np.frombuffer(self._artifact_bytes, UINT8)
        if isolates_buffers:
            for buffer, (segment, offset, nbytes) in self.locations.items():
                self.locations[buffer] = WeightLocation(Segment(segment.memory[offset : offset + nbytes]), 0, nbytes)
        return list(
            dict.fromkeys([self._artifact_segment, *(location.segment for location in self.locations.values())])
        )
