"""Detects whether a file has changed since its row was written.

A fingerprint is "STATUS-CONTENT": a hash of the file's size and timestamps, and a hash of its bytes. The first lets a
resumed batch skip reading unchanged files. The second keeps the row of a file that was only touched or restored.
"""

import os
import stat

import xxhash

_CHUNK_BYTES = 2**18


def compute_fingerprint(path: str) -> str | None:
    """Return None if `path` is not a readable regular file."""
    try:
        status = os.stat(path)
        return f"{_hash_status(status)}-{_hash_content(path)}" if stat.S_ISREG(status.st_mode) else None
    except OSError:
        return None


def matches_fingerprint(path: str, fingerprint: str | None) -> bool:
    if fingerprint is None:
        return compute_fingerprint(path) is None
    status_hash, _, content_hash = fingerprint.partition("-")
    try:
        status = os.stat(path)
        return status_hash == _hash_status(status) or (
            stat.S_ISREG(status.st_mode) and content_hash == _hash_content(path)
        )
    except OSError:
        return False


def _hash_status(status: os.stat_result) -> str:
    # `cp -p` and `mv` preserve the modification time, but not the status change time.
    return xxhash.xxh3_64_hexdigest(f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}".encode())


def _hash_content(path: str) -> str:
    digest = xxhash.xxh3_64()
    with open(path, "rb", buffering=0) as file:
        while chunk := file.read(_CHUNK_BYTES):
            digest.update(chunk)
    return digest.hexdigest()
