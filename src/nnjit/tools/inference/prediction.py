"""Runs a model on files and decodes its outputs."""

import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from nnjit import Error, InputError
from nnjit.ir import Array
from nnjit.tools.inference.decoded_outputs import ClassScores, DecodedOutputs
from nnjit.tools.inference.drawing import annotate_image
from nnjit.tools.inference.layers import expose_all_layers
from nnjit.tools.inference.model_context import (
    ModelContext,
    ModelSource,
    NamedSource,
    Sources,
    list_input_paths,
    parse_sources,
)
from nnjit.tools.inference.model_inputs import ModelInputs
from nnjit.tools.inference.postprocessing import OutputDecoder
from nnjit.tools.io.arrays import dequantize
from nnjit.tools.io.files import check_output_paths, get_suffix
from nnjit.tools.io.formatting import make_unique_names
from nnjit.tools.io.inputs import get_source_path
from nnjit.tools.io.outputs import write_outputs
from nnjit.tools.options import FilePath, Options


@dataclass(frozen=True)
class Window:
    """The result for one window of a recording."""

    start: float  # in seconds
    end: float
    findings: DecodedOutputs


@dataclass
class Prediction:
    outputs: dict[str, Array]  # for a recording of several windows, stacked along a new first axis
    findings: DecodedOutputs  # for a recording, the overall result
    assumptions: list[str]
    windows: list[Window]  # empty unless an input is a recording
    image: Image.Image | None = field(repr=False)
    input_paths: Sequence[FilePath] = field(repr=False)

    def to_dict(self) -> dict[str, Any]:
        """Return the decoded results, or else the outputs, as `--json` and a batch's rows show them."""
        result = self.findings.to_dict() or {"outputs": self.outputs}
        windows = [{"start": window.start, "end": window.end, **window.findings.to_dict()} for window in self.windows]
        return result | {"windows": windows} if windows else result

    def save(self, path: FilePath) -> None:
        """Write all outputs as .npz or .json, or the only one as .npy, .txt or .bin."""
        check_output_paths([path], self.input_paths)
        write_outputs(self.outputs, Path(path))

    def draw(self, path: FilePath) -> None:
        """Write the input image, annotated with the decoded results."""
        check_output_paths([path], self.input_paths)
        if self.image is None:
            raise InputError("cannot draw the results: no input is an image")
        if not self.findings.to_dict():
            raise InputError("cannot draw the results: the meaning of the outputs is unknown; pass --task")
        if Image.registered_extensions().get(get_suffix(path)) not in Image.SAVE:
            raise InputError(f"{path}: the suffix names no image format; use .png, for example")
        annotate_image(self.image, self.findings).save(path)


class Predictor:
    """A compiled model that takes files. Each call starts from the model's initial state. It can be pickled."""

    def __init__(self, model: ModelSource, options: Options | None = None) -> None:
        self.context = ModelContext(model, options)
        self.decoder = OutputDecoder(self.context)
        self._model_and_label_paths = list_input_paths(model, (), self.context.options)
        self._compile()

    def _compile(self) -> None:
        model = self.context.model
        self._compiled = self.context.compile(expose_all_layers(model) if self.context.options.layers else model)
        has_state = any(operator.has_state for operator in model.program.operators)
        self._state_lock: AbstractContextManager[Any] = threading.Lock() if has_state else nullcontext()

    def __call__(self, inputs: Sources = ()) -> Prediction:
        sources = parse_sources(inputs)
        model_inputs = self.context.read_inputs(sources)
        with self._state_lock:
            self._compiled.reset()
            if model_inputs.has_audio:
                outputs, decoded, windows = self._run_windows(model_inputs)
            else:
                outputs, decoded = self._decode(self._compiled.run(*model_inputs.arrays), model_inputs.arrays)
                windows = []
        names = make_unique_names([info.name for info in self._compiled.outputs])
        return Prediction(
            outputs=dict(zip(names, outputs, strict=True)),
            findings=decoded,
            assumptions=model_inputs.assumptions + decoded.assumptions,
            windows=windows,
            image=model_inputs.image,
            input_paths=[*self._model_and_label_paths, *filter(None, (get_source_path(x.source) for x in sources))],
        )

    def validate_with_zeros(self, named_sources: Sequence[NamedSource]) -> None:
        """Raise the errors that do not depend on the positional inputs, such as a wrong label count."""
        infos = self._compiled.inputs
        if any(info.shape is None or None in info.shape[1:] for info in infos):
            return  # the output shapes depend on the files
        arrays = self.context.read_inputs([*["zeros"] * (len(infos) - len(named_sources)), *named_sources]).arrays
        try:
            with self._state_lock:
                stored = self._compiled.run(*arrays)
        except Error:
            return  # zeros may be invalid for this model
        self._decode(stored, arrays)

    def _decode(self, stored: Sequence[Array], inputs: Sequence[Array]) -> tuple[Sequence[Array], DecodedOutputs]:
        """Return the outputs of one run as the options ask for them, and their decoded form."""
        options = self.context.options
        real = [dequantize(array, info) for array, info in zip(stored, self._compiled.outputs, strict=True)]
        return stored if options.raw else real, DecodedOutputs() if options.layers else self.decoder.decode(
            real, inputs
        )

    def _run_windows(self, inputs: ModelInputs) -> tuple[Sequence[Array], DecodedOutputs, list[Window]]:
        """Run each window of a recording in order. The model's state carries over between windows."""
        window_outputs, windows = [], []
        for arrays, start, end in inputs.read_windows():
            outputs, decoded = self._decode(self._compiled.run(*arrays), arrays)
            window_outputs.append(outputs)
            windows.append(Window(start, end, decoded))
        if len(windows) == 1:
            return window_outputs[0], windows[0].findings, windows
        return _stack_outputs(window_outputs), _average_classes(windows, self.context.options.top), windows

    def __getstate__(self) -> tuple[Any, ...]:
        return self.context, self.decoder, self._model_and_label_paths

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.context, self.decoder, self._model_and_label_paths = state
        self._compile()


def predict(model: ModelSource, inputs: Sources = (), options: Options | None = None) -> Prediction:
    """Run `model` on one set of `inputs`, as `nnjit run` does."""
    return Predictor(model, options)(inputs)


def _stack_outputs(window_outputs: Sequence[Sequence[Array]]) -> list[Array]:
    stacked = []
    for index, arrays in enumerate(zip(*window_outputs, strict=True)):
        if len(shapes := {array.shape for array in arrays}) > 1:
            raise InputError(f"output {index} cannot be stacked over the windows: it has the shapes {sorted(shapes)}")
        stacked.append(np.stack(arrays))
    return stacked


def _average_classes(windows: Sequence[Window], top: int) -> DecodedOutputs:
    """Rank the classes by their mean score, weighted by duration so that a padded last window counts for less."""
    first = windows[0].findings
    class_scores = [window.findings.class_scores.scores for window in windows if window.findings.class_scores]
    if first.class_scores is None or len(class_scores) < len(windows):
        return DecodedOutputs(assumptions=first.assumptions)
    durations = [window.end - window.start for window in windows]
    mean = ClassScores(np.average(class_scores, axis=0, weights=durations), first.class_scores.labels)
    notes = [*first.assumptions, f"overall scores are the mean of {len(windows):,} windows"]
    return DecodedOutputs(classes=mean.select_top(top), class_scores=mean, assumptions=notes)
