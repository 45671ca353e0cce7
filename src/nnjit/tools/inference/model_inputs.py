"""The inputs of one prediction, which takes several runs if a recording is longer than the model's window."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from PIL import Image

from nnjit import InputError
from nnjit.ir import Array
from nnjit.tools.io.inputs import InputValue


class WindowInputs(NamedTuple):
    arrays: list[Array]
    start: float  # in seconds
    end: float


@dataclass
class ModelInputs:
    values: list[InputValue]  # one for each input of the model
    assumptions: list[str]

    @property
    def arrays(self) -> list[Array]:
        """The arguments of the first run."""
        return [value.array for value in self.values]

    @property
    def image(self) -> Image.Image | None:
        return next((value.image for value in self.values if value.image), None)

    @property
    def has_audio(self) -> bool:
        return any(value.window for value in self.values)

    def read_windows(self) -> Iterator[WindowInputs]:
        """Yield the arguments of each run. Recordings advance together, and the other inputs stay constant."""
        recordings = {
            index: itertools.chain([value.window], value.later_windows)
            for index, value in enumerate(self.values)
            if value.window
        }
        for windows in itertools.zip_longest(*recordings.values()):
            arrays = self.arrays
            for index, window in zip(recordings, windows, strict=True):
                if window is None:
                    raise InputError(f"the recording for input {index} has fewer windows than another input's")
                arrays[index] = window.tensor
            yield WindowInputs(arrays, windows[0].start, windows[0].end)
