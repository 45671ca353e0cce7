"""Selects the labels of each output, from the user's label file or from the model's metadata."""

from collections.abc import Sequence

from nnjit.tools.io.errors import OutputMismatchError
from nnjit.tools.io.files import read_file
from nnjit.tools.io.label_files import parse_label_file
from nnjit.tools.io.labels import Labels, align_labels, count_labels, may_have_header
from nnjit.tools.io.metadata import TensorMetadata
from nnjit.tools.options import FilePath


class OutputLabels:
    def __init__(self, path: FilePath | None, output_metadata: Sequence[TensorMetadata]) -> None:
        self.file = None if path is None else read_file(path)
        self.user_labels = parse_label_file(self.file) if self.file else None
        self._embedded_labels = [metadata.labels for metadata in output_metadata]

    @property
    def default(self) -> Labels | None:
        """The user's labels, or else the first labels in the metadata."""
        return self.user_labels or next(filter(None, self._embedded_labels), None)

    def find_for_axis(self, output_index: int, class_count: int) -> Labels | None:
        """Return the labels for an axis of `class_count` scores, or None if there are none for that count."""
        labels = self.user_labels or self._embedded_labels[output_index]
        return align_labels(labels, class_count) if labels else None

    def get_for_points(self, output_index: int, point_count: int) -> Labels | None:
        labels = self.find_for_axis(output_index, point_count)
        if self.user_labels and not labels:
            raise self.make_mismatch_error(f"do not match the model's {point_count} points")
        return labels

    def get_for_class_indices(self, output_index: int, class_count: int | None = None) -> Labels | None:
        """Return the labels for an output whose values are class indices.

        Such an output fits any label file, so a file with another numbering would go unnoticed. It is checked against
        `class_count`, which excludes any background class, or else against the number of labels in the metadata.
        """
        embedded = self._embedded_labels[output_index] or next(filter(None, self._embedded_labels), None)
        if not self.user_labels:
            return (embedded and class_count and align_labels(embedded, class_count)) or embedded
        expected_count = class_count or (count_labels(embedded) if embedded else None)
        if expected_count is None:
            if may_have_header(self.user_labels):
                raise self.make_mismatch_error(
                    f"start with {self.user_labels[0]!r}, which may be a header or a class; "
                    "delete that line, or number the lines from 0"
                )
            return self.user_labels
        labels = align_labels(self.user_labels, expected_count)
        if labels is None or (class_count and 0 not in labels):  # indices from 1 must end at class_count
            raise self.make_mismatch_error(
                f"do not match the model's {expected_count} classes; "
                "the file needs one entry for each class, including unused ones"
            )
        return labels

    def make_mismatch_error(self, reason: str) -> OutputMismatchError:
        assert self.file and self.user_labels
        return OutputMismatchError(f"the {count_labels(self.user_labels)} labels of {self.file.path} {reason}")

    def describe(self, labels: Labels | None) -> list[str]:
        """Return a note on the origin of `labels`, and on any renumbering."""
        if not labels:
            return []
        is_renumbered = not any(labels is original for original in (self.user_labels, *self._embedded_labels))
        origin = self.file.path if self.file else "the model's metadata"
        return [f"labels from {origin}" + (f", with {labels.get(0, '')!r} as class 0" if is_renumbered else "")]
