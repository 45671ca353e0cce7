"""The owner of a model's packed weights. Signatures, shapes, compiled models and processes share them."""

import contextlib
import json
import mmap
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from nnjit.jit.cache import Cache, EntryWriter, make_key
from nnjit.support.memory import ALIGNMENT

type Bytes = NDArray[np.uint8]


@dataclass(eq=False)
class Segment:
    """Immutable bytes. `key` names the cache entry that holds them, if there is one."""

    memory: Bytes
    key: str | None = None


class WeightLocation(NamedTuple):
    segment: Segment
    offset: int
    nbytes: int


class WeightStore:
    """Stores each distinct array once. Each compilation that adds arrays writes them as one segment.

    Hold COMPILE_LOCK for all but `open_segment`.
    """

    def __init__(self, cache: Cache, model_digest: str, evict_source: Callable[[], None] = lambda: None) -> None:
        """`evict_source` takes the model's file out of the resident set, so that packing holds no second copy."""
        self._cache, self._model_digest, self._evict_source = cache, model_digest, evict_source
        self._segments: dict[str, Segment] = {}
        self._memo: dict[Hashable, Any] = {}
        self._locations_by_key: dict[Hashable, WeightLocation] = {}
        self._locations_by_hash: dict[str, WeightLocation] = {}
        self._disk_index: dict[str, tuple[str, int, int]] = {}  # by hash: a segment's key, an offset and a size
        self._writer: _SegmentWriter | None = None

    def get_or_compute[T](self, key: Hashable, compute: Callable[[], T]) -> T:
        """Memoize a small result that is derived from weights."""
        if key not in self._memo:
            self._memo[key] = compute()
        result: T = self._memo[key]
        return result

    def open_segment(self, key: str) -> Segment | None:
        if key not in self._segments and (memory := self._cache.read(key)) is not None:
            self._segments.setdefault(key, Segment(memory, key))
        return self._segments.get(key)

    @contextlib.contextmanager
    def open_transaction(self) -> Iterator[None]:
        """Allow calls of `add`. Their locations have memory once the block has ended."""
        index_key = make_key("weight index", self._model_digest)
        if (stored_index := self._cache.read(index_key)) is not None:
            self._disk_index |= json.loads(stored_index.tobytes())
        self._writer = writer = _SegmentWriter(self._cache)
        try:
            yield
            writer.finish(self._model_digest)
        except BaseException:
            for locations in (self._locations_by_key, self._locations_by_hash):
                for key in [key for key, location in locations.items() if location.segment is writer.segment]:
                    del locations[key]  # type: ignore[arg-type]
            raise
        finally:
            writer.close()
            self._writer = None
            self._evict_source()
        if segment_key := writer.segment.key:
            self._segments[segment_key] = writer.segment
            self._disk_index |= {
                digest: (segment_key, offset, nbytes)
                for digest, (segment, offset, nbytes) in self._locations_by_hash.items()
                if segment is writer.segment
            }
            self._cache.write(index_key, [json.dumps(self._disk_index).encode()])

    def add(self, key: Hashable, generate_chunks: Callable[[], Iterable[NDArray[Any]]]) -> WeightLocation:
        """Return the location of the concatenated chunks. Equal keys must mean equal contents."""
        if key not in self._locations_by_key:
            assert self._writer is not None, "weights are added inside a transaction"
            location, digest = self._writer.append(self._evict_after_each(generate_chunks()))
            self._evict_source()  # a small array may be derived from large weights
            if existing := self._find_by_hash(digest):
                self._writer.undo_append()
            self._locations_by_key[key] = self._locations_by_hash[digest] = existing or location
        return self._locations_by_key[key]

    def _evict_after_each(self, chunks: Iterable[NDArray[Any]]) -> Iterator[Bytes]:
        for chunk in chunks:
            yield np.ascontiguousarray(chunk).reshape(-1).view(np.uint8)
            if chunk.nbytes > mmap.PAGESIZE * 64:
                self._evict_source()

    def _find_by_hash(self, digest: str) -> WeightLocation | None:
        if digest not in self._locations_by_hash and digest in self._disk_index:
            segment_key, offset, nbytes = self._disk_index[digest]
            if segment := self.open_segment(segment_key):
                return WeightLocation(segment, offset, nbytes)
        return self._locations_by_hash.get(digest)


class WeightStores:
    """A model's store for each cache directory. Its signatures and its variants with other outputs share this."""

    def __init__(self, model_digest: str, evict_source: Callable[[], None] = lambda: None) -> None:
        self._model_digest, self._evict_source = model_digest, evict_source
        self._stores: dict[object, WeightStore] = {}

    def get_store(self, cache: Cache) -> WeightStore:
        return self._stores.setdefault(cache.directory, self.create_store(cache))

    def create_store(self, cache: Cache) -> WeightStore:
        return WeightStore(cache, self._model_digest, self._evict_source)


class _SegmentWriter:
    """Writes to the cache, and to memory if there is no cache or a write fails."""

    def __init__(self, cache: Cache) -> None:
        self.segment = Segment(np.empty(0, np.uint8))
        self._cache = cache
        self._entry: EntryWriter | None = None
        self._chunks: list[Bytes] = []
        self._is_in_memory = False
        self._nbytes = 0
        self._undo_state: tuple[int, xxhash.xxh3_128 | None] = 0, None

    def append(self, chunks: Iterable[Bytes]) -> tuple[WeightLocation, str]:
        """Return the new array's location and hash."""
        self._write(np.zeros(-self._nbytes % ALIGNMENT, np.uint8))
        start, digest = self._nbytes, xxhash.xxh3_128()
        self._undo_state = start, self._entry.checksum.copy() if self._entry else None
        for chunk in chunks:
            digest.update(chunk.data)
            self._write(chunk)
        return WeightLocation(self.segment, start, self._nbytes - start), digest.hexdigest()

    def undo_append(self) -> None:
        start, checksum = self._undo_state
        if self._entry and checksum:
            self._entry.nbytes, self._entry.checksum, self._nbytes = start, checksum, start
        while self._nbytes > start:
            last = self._chunks.pop()
            self._nbytes -= len(last)
            if self._nbytes < start:
                self._write(last[: start - self._nbytes])

    def finish(self, model_digest: str) -> None:
        if not self._nbytes:
            return
        if self._entry:
            key = make_key("weights", model_digest, self._entry.checksum.hexdigest())
            with open(self._entry.path, "rb") as reader:  # keeps the bytes reachable if the entry cannot be opened
                with contextlib.suppress(OSError):
                    self._entry.commit(key)
                self._entry.close()  # a lease is granted only on a file that has no writer
                if (memory := self._cache.read(key)) is not None:
                    self.segment.memory, self.segment.key = memory, key
                    return
                self._chunks = [np.fromfile(reader, np.uint8, self._nbytes)]
        self.segment.memory = np.frombuffer(mmap.mmap(-1, self._nbytes, flags=mmap.MAP_PRIVATE), np.uint8)
        position = self._nbytes
        while self._chunks:
            chunk = self._chunks.pop()
            position -= len(chunk)
            self.segment.memory[position : position + len(chunk)] = chunk

    def close(self) -> None:
        if self._entry:
            self._entry.close()
            self._entry = None

    def _write(self, chunk: Bytes) -> None:
        if not self._is_in_memory:
            try:
                self._entry = self._entry or EntryWriter(self._cache)
                self._entry.append(chunk.data)
            except OSError:
                self._is_in_memory = True
                if self._entry:
                    self._entry.file.seek(0)
                    self._chunks = [np.fromfile(self._entry.file, np.uint8, self._nbytes)]
                self.close()
        if self._is_in_memory:
            self._chunks.append(chunk)
        self._nbytes += len(chunk)
