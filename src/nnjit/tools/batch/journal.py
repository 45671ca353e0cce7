"""The JSON Lines output of a batch, which also records the files that are done."""

import json
import os
import shutil
import tempfile
from array import array
from collections.abc import Iterator
from typing import IO, Any

from nnjit import InputError
from nnjit.tools.batch.file_queue import PendingFiles
from nnjit.tools.batch.fingerprints import matches_fingerprint
from nnjit.tools.batch.job import Job
from nnjit.tools.batch.legacy_rows import LegacyRowValidator
from nnjit.tools.options import FilePath

_ROW_PREFIX = b'{"file": '


class Journal:
    """Holds an exclusive lock on the file until it is closed."""

    def __init__(self, path: FilePath) -> None:
        self._path = os.fspath(path)
        self._file: IO[bytes] = open(path, "a+b")  # noqa: SIM115
        # Another job may have replaced the file, in `_remove_lines`, since it was opened here.
        if not _try_lock(self._file) or not os.path.samestat(os.fstat(self._file.fileno()), os.stat(path)):
            self.close()
            raise InputError(f"{self._path} is being written by another job")

    def resume(self, job: Job, pending: PendingFiles) -> int:
        """Remove the files with valid rows from `pending`, and return how many of those rows are errors.

        Rows of pending files that have changed are deleted, as is an incomplete last row. Other rows are kept.
        """
        legacy = LegacyRowValidator(job, os.fstat(self._file.fileno()).st_mtime_ns)
        stale_line_numbers, error_count = array("q"), 0
        for line_number, row in self._read_rows():
            if row["job"] != job.id and row["job"] not in legacy.job_ids:
                raise InputError(
                    f"{self._path} has rows of another model, other options, other labels or other shared inputs; "
                    "choose another output path"
                )
            if (path := row["file"]) not in pending:
                continue
            if matches_fingerprint(path, row["fingerprint"]) if "fingerprint" in row else legacy.is_row_valid(path):
                pending.discard(path)
                error_count += "error" in row
            else:
                stale_line_numbers.append(line_number)
        if stale_line_numbers:
            self._remove_lines(iter(stale_line_numbers))
        return error_count

    def append(self, row_json: str) -> None:
        self._file.write(row_json.encode() + b"\n")
        self._file.flush()

    def close(self) -> None:
        self._file.close()

    def _read_rows(self) -> Iterator[tuple[int, dict[str, Any]]]:
        """Yield each row with its line number, and truncate an incomplete last row."""
        self._file.seek(0)
        for line_number, line in enumerate(iter(self._file.readline, b""), start=1):
            if not line.endswith(b"\n") and _ROW_PREFIX.startswith(line[: len(_ROW_PREFIX)]):
                self._file.truncate(self._file.tell() - len(line))
            elif not line.isspace():  # a user may leave a blank line when deleting a row
                yield line_number, self._parse_row(line, line_number)

    def _parse_row(self, line: bytes, line_number: int) -> dict[str, Any]:
        try:
            row = json.loads(line)
        except ValueError, RecursionError:
            row = None
        match row:
            case {"file": str(), "job": str()} if isinstance(row.get("fingerprint"), str | None):
                return dict(row)
        raise InputError(f"{self._path}: line {line_number} is not a row of a batch; choose another output path")

    def _remove_lines(self, line_numbers: Iterator[int]) -> None:
        """Replace the file atomically with a copy that lacks `line_numbers`, which are in ascending order."""
        real_path = os.path.realpath(self._path)
        descriptor, temporary_path = tempfile.mkstemp(prefix=".nnjit-", dir=os.path.dirname(real_path))
        replacement = open(descriptor, "w+b")  # noqa: SIM115
        try:
            _try_lock(replacement)
            self._file.seek(0)
            next_removed = next(line_numbers)
            for line_number, line in enumerate(self._file, start=1):
                if line_number == next_removed:
                    next_removed = next(line_numbers, 0)
                else:
                    replacement.write(line)
            replacement.flush()
            os.fsync(descriptor)
            shutil.copymode(real_path, temporary_path)
            os.replace(temporary_path, real_path)
        except BaseException:
            os.unlink(temporary_path)
            replacement.close()
            raise
        self._file.close()
        self._file = replacement


def _try_lock(file: IO[bytes]) -> bool:
    file.seek(0)  # lockf locks from the current offset onwards
    try:
        os.lockf(file.fileno(), os.F_TLOCK, 0)
    except BlockingIOError, PermissionError:
        return False
    return True
