"""Decides which rows written by nnjit 0.1.0 are still valid. They have no fingerprint, and may have other job IDs."""

import dataclasses
import os

from nnjit.tools.batch.job import Job, compute_job_id, describe_shared_source
from nnjit.tools.io.audio import AUDIO_SUFFIXES
from nnjit.tools.io.files import decode_text, get_suffix
from nnjit.tools.io.image_tensors import convert_to_floats, requires_explicit_normalization
from nnjit.tools.io.inputs import get_source_path
from nnjit.tools.io.labels import Labels, is_background, is_header, match_indexed_lines, split_label_lines

_LEGACY_BACKGROUND_NAMES = ("background", "dummy", "???")


class LegacyRowValidator:
    def __init__(self, job: Job, output_mtime_ns: int) -> None:
        """`output_mtime_ns` is the batch file's modification time, which no row is newer than."""
        context, labels = job.predictor.context, _parse_legacy_labels(job)
        self._output_mtime_ns = output_mtime_ns
        shared = [describe_shared_source(source) for source in job.shared_sources]
        variants = [context.options]
        if _has_legacy_default_normalization(job):
            variants.append(dataclasses.replace(context.options, mean=None, std=None))
        # The sample rate may have become mandatory. It affects only rows that are recomputed anyway.
        variants += [dataclasses.replace(options, sample_rate=None) for options in variants]
        self.job_ids = {compute_job_id(context, options, labels, shared) for options in variants}
        shared_paths = filter(None, (get_source_path(source) for _, source in job.shared_sources))
        self._is_job_unchanged = _has_same_decoding(job, labels) and all(map(self._is_file_unchanged, shared_paths))

    def is_row_valid(self, path: str) -> bool:
        return self._is_job_unchanged and self._is_file_unchanged(path)

    def _is_file_unchanged(self, path: str) -> bool:
        if get_suffix(path) in AUDIO_SUFFIXES:  # 0.1.0 read only the first window
            return False
        try:
            status = os.stat(path)
        except OSError:
            return False
        return max(status.st_mtime_ns, status.st_ctime_ns) <= self._output_mtime_ns


def _parse_legacy_labels(job: Job) -> Labels | None:
    """0.1.0 read every label file as lines with optional indices, including those in the metadata."""
    labels = job.predictor.decoder.labels
    if not labels.default:
        return None
    lines = split_label_lines(decode_text(labels.file.content)) if labels.file else list(labels.default.values())
    return {int(match["index"]): match["name"] for match in match_indexed_lines(lines)} or dict(enumerate(lines))


def _has_legacy_default_normalization(job: Job) -> bool:
    """Return whether the options spell out the `pixel / 255` that 0.1.0 applied by default to this model."""
    context = job.predictor.context
    mean, std = convert_to_floats(context.options.mean), convert_to_floats(context.options.std)
    had_default = any(requires_explicit_normalization(x.info, x.metadata) for x in context.input_readers)
    return had_default and set(mean) <= {0} and set(std) == {255}


def _has_same_decoding(job: Job, legacy_labels: Labels | None) -> bool:
    """0.1.0 ignored score calibration, and for a detector it took most surplus first labels for class 0."""
    labels = job.predictor.decoder.labels
    if any(metadata.calibration for metadata in job.predictor.context.metadata.outputs):
        return False
    first = (legacy_labels or {}).get(0)
    if first is not None and (is_header(first) or is_background(first)):
        # It removed these names from a user's file, and nothing from a detector's metadata.
        is_recognized = first.strip("_").lower() in _LEGACY_BACKGROUND_NAMES
        if job.predictor.decoder.detector_class_count and not (is_recognized and labels.file):
            return False
    return legacy_labels == labels.default
