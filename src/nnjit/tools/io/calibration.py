"""Score calibration as the TFLite metadata schema defines it: a sigmoid for each class."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from nnjit import InputError
from nnjit.ir import Array
from nnjit.tools.io.files import decode_text, split_lines

_MIN_LOG_ARGUMENT = 1e-16  # keeps the transformations finite at scores of 0 and 1


class ScoreTransformation(IntEnum):
    IDENTITY = 0
    LOG = 1
    INVERSE_LOGISTIC = 2

    def apply(self, scores: Array) -> Array:
        if self is ScoreTransformation.IDENTITY:
            return scores
        result: Array = np.log(np.maximum(scores, _MIN_LOG_ARGUMENT))
        if self is ScoreTransformation.INVERSE_LOGISTIC:
            result -= np.log(np.maximum(1 - scores, _MIN_LOG_ARGUMENT))
        return result


@dataclass(frozen=True)
class ScoreCalibration:
    """calibrated = scale * sigmoid(slope * transformation(score) + offset)"""

    parameters: Array  # a row of (scale, slope, offset, min_score) for each class; NaN for a class that has none
    transformation: ScoreTransformation
    default_score: float  # for a class with no parameters, and for a score below its class's min_score

    def apply(self, scores: Array, class_indices: Array) -> Array:
        """Calibrate `scores`. `class_indices` has the class of each, and broadcasts against them."""
        is_listed = (class_indices >= 0) & (class_indices < len(self.parameters))
        scale, slope, offset, min_score = self.parameters[np.where(is_listed, class_indices, 0)].T
        with np.errstate(over="ignore"):
            calibrated = scale / (1 + np.exp(-(slope * self.transformation.apply(scores.astype(np.float64)) + offset)))
        is_default = ~is_listed | np.isnan(scale) | (scores < min_score)
        return np.asarray(np.where(is_default, self.default_score, calibrated))


def parse_calibration_parameters(content: bytes) -> Array:
    """Parse one line for each class: "scale,slope,offset[,min_score]", or nothing."""
    lines = split_lines(decode_text(content))
    parameters = np.full((max(len(lines), 1), 4), np.nan, np.float32)  # float32, as the scores that meet min_score are
    for index, line in enumerate(lines):
        if not line.strip():
            continue
        try:
            scale, slope, offset, *min_score = map(float, line.split(","))
            parameters[index] = scale, slope, offset, *(min_score or [-np.inf])
        except ValueError:
            raise InputError(f"line {index + 1} must have 3 or 4 numbers, but is {line[:40]!r}") from None
    return parameters
