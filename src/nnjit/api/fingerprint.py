"""Identifies the contents of a model file in the cache."""

import hashlib
from typing import Any

import xxhash

from nnjit.frontend import overrides
from nnjit.jit.cache import make_key, open_cache
from nnjit.support.snapshot import Snapshot


class Fingerprint:
    """A SHA-256, so that no model can be crafted to share the cache entries of another.

    That takes about a second for each GB. So for a large file, the cache keeps it under the file's inode and change
    time, which a crafted file cannot have, and a checksum, which detects any ordinary change.
    """

    def __init__(self, snapshot: Snapshot) -> None:
        self._key = snapshot.file_version and make_key(
            "digest", snapshot.file_version, _hash_contents(xxhash.xxh3_128(), snapshot)
        )
        stored = open_cache(True).read(self._key) if self._key else None
        self._digest = _hash_contents(hashlib.sha256(), snapshot) if stored is None else stored.tobytes()
        self._is_stored = stored is not None
        self.cache_id = " ".join([self._digest.hex(), *sorted(overrides.CUSTOM_OPERATORS)])

    def store(self) -> None:
        if self._key and not self._is_stored:
            open_cache(True).write(self._key, [self._digest])
            self._is_stored = True


def _hash_contents(hasher: Any, snapshot: Snapshot) -> bytes:
    for chunk in snapshot.iterate_chunks():
        hasher.update(chunk)
    return bytes(hasher.digest())
