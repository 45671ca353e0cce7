"""Compares each layer of a model with a baseline: another runtime, another form of the network, or saved results."""

import dataclasses
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from nnjit import InputError, TensorInfo
from nnjit.bundles import open_bundle
from nnjit.ir import Array
from nnjit.tools.analysis.litert_runner import LiteRTRunner, MissingOperatorError
from nnjit.tools.inference.layers import find_layers, match_layers, run_all_layers, run_layers_in_isolation
from nnjit.tools.inference.model_context import (
    ModelContext,
    ModelSource,
    Sources,
    add_model_path_to_errors,
    get_model_name,
    open_model_source,
)
from nnjit.tools.io.arrays import cast_exactly, dequantize, is_quantized, quantize
from nnjit.tools.io.files import add_error_context, get_suffix, read_arrays, read_file
from nnjit.tools.io.formatting import format_count, make_unique_names
from nnjit.tools.options import FilePath, Options

DEFAULT_TOLERANCE = 1e-4
_RUNTIMES = ("reference", "litert", "litert-reference")


@dataclass(frozen=True)
class Difference:
    """The difference between a tensor and its baseline. Errors are in real (dequantised) units."""

    differs: bool  # integers: any element is unequal; floats: an error exceeds tolerance * the largest magnitude
    max_error: float
    max_steps: int | None  # the largest error in LSBs, if both are integers with the same quantisation
    share_unequal: float
    sqnr_db: float


@dataclass(frozen=True)
class LayerComparison:
    index: int
    operator: str
    tensor: str
    accumulated: Difference
    isolated: Difference  # when the layer reads the baseline's inputs


@dataclass(frozen=True)
class Comparison:
    model: str
    against: str
    first_difference: LayerComparison | None
    layers: list[LayerComparison]
    unmatched_layers: int
    outputs: dict[str, Difference]  # from the unmodified models, in which layers may be fused
    assumptions: list[str]


class _Tensor(NamedTuple):
    array: Array
    info: TensorInfo

    def has_encoding_of(self, info: TensorInfo) -> bool:
        return (self.info.dtype, self.info.quantization) == (info.dtype, info.quantization)

    def convert_to(self, info: TensorInfo) -> Array:
        return self.array if self.has_encoding_of(info) else quantize(dequantize(*self), info)


class _Baseline(NamedTuple):
    layers: dict[int, _Tensor]  # by the tensor's index in the model under test
    outputs: Sequence[_Tensor | None]
    assumptions: Sequence[str] = ()


def compare(
    model: ModelSource,
    inputs: Sources = (),
    options: Options | None = None,
    *,
    against: ModelSource = "reference",
    tolerance: float = DEFAULT_TOLERANCE,
) -> Comparison:
    """Compare `model` with `against`: "reference" (nnjit's), "litert", "litert-reference", a model or saved outputs."""
    if isinstance(against, str) and against not in _RUNTIMES and not os.path.exists(against):
        raise InputError(f"--against must be a file or one of {', '.join(_RUNTIMES)}, not {against!r}")
    context = ModelContext(model, options)
    program, model_inputs = context.model.program, context.read_single_run_inputs(inputs)
    arrays = model_inputs.arrays
    outputs = _make_tensors(context.compile().run(*arrays), context.model.outputs)
    accumulated = run_all_layers(context, arrays)
    if against in ("litert", "litert-reference"):
        baseline = _run_litert(context, arrays, use_reference_kernels=against == "litert-reference")
    elif against == "reference":
        baseline = _run_reference(
            ModelContext(model, dataclasses.replace(context.options, backend="reference")), arrays
        )
    elif get_suffix(against) in (".npy", ".npz") and isinstance(against, str | os.PathLike):
        baseline = _load_saved_results(context, against)
    else:
        baseline = _run_other_model(context, arrays, accumulated, against)
    substitutes = {
        tensor: expected.convert_to(program.tensors[tensor])
        for tensor, expected in baseline.layers.items()
        if expected.array.shape == accumulated[tensor].shape
    }
    isolated = run_layers_in_isolation(context, arrays, accumulated | substitutes)
    layers = []
    for tensor, operator in find_layers(program).items():
        if expected := baseline.layers.get(tensor):
            info = program.tensors[tensor]
            results = (_Tensor(values[tensor], info) for values in (accumulated, isolated))
            differences = (_compute_difference(actual, expected, tolerance) for actual in results)
            layers.append(LayerComparison(operator.index, operator.name, info.name, *differences))
    output_pairs = zip(_get_output_names(context), outputs, baseline.outputs, strict=False)
    return Comparison(
        context.name,
        get_model_name(against),
        next((layer for layer in layers if layer.accumulated.differs), None),
        layers,
        len(accumulated) - len(layers),
        {name: _compute_difference(actual, expected, tolerance) for name, actual, expected in output_pairs if expected},
        [*model_inputs.assumptions, *baseline.assumptions],
    )


def _get_output_names(context: ModelContext) -> list[str]:
    return make_unique_names([info.name for info in context.model.outputs])


def _make_tensors(arrays: Sequence[Array], infos: Sequence[TensorInfo]) -> list[_Tensor]:
    return [_Tensor(array, info) for array, info in zip(arrays, infos, strict=True)]


def _make_layer_tensors(context: ModelContext, arrays: dict[int, Array]) -> dict[int, _Tensor]:
    return {tensor: _Tensor(array, context.model.program.tensors[tensor]) for tensor, array in arrays.items()}


def _run_reference(context: ModelContext, inputs: list[Array]) -> _Baseline:
    layers = _make_layer_tensors(context, run_all_layers(context, inputs))
    return _Baseline(layers, _make_tensors(context.compile().run(*inputs), context.model.outputs))


def _run_litert(context: ModelContext, inputs: list[Array], use_reference_kernels: bool) -> _Baseline:
    """If LiteRT lacks a custom operator, the baseline has only the layers before it."""
    program = context.model.program
    make_runner = partial(LiteRTRunner, context, inputs, use_reference_kernels=use_reference_kernels)

    def run_layers(tensors: list[int], operator_count: int | None = None) -> dict[int, _Tensor]:
        arrays = make_runner(output_tensors=tensors, operator_count=operator_count).run(*inputs)
        return _make_layer_tensors(context, dict(zip(tensors, arrays, strict=True)))

    try:
        outputs = make_runner().run(*inputs)
    except MissingOperatorError as error:
        name = error.operator_name
        missing_index = next((operator.index for operator in program.operators if operator.name == name), 0)
        tensors = [tensor for tensor, operator in find_layers(program).items() if operator.index < missing_index]
        if not tensors:
            raise
        layers, kernels = run_layers(tensors, missing_index), "reference" if use_reference_kernels else "default"
        note = f"LiteRT's {kernels} kernels lack {name} (operator {missing_index}), so only earlier layers are compared"
        return _Baseline(layers, [layers.get(tensor) for tensor in program.outputs], [note])
    return _Baseline(run_layers(list(find_layers(program))), _make_tensors(outputs, context.model.outputs))


def _run_other_model(
    context: ModelContext, inputs: list[Array], layer_values: dict[int, Array], other_model: ModelSource
) -> _Baseline:
    with add_model_path_to_errors(other_model):
        member = context.options.member if open_bundle(open_model_source(other_model)) else None
    other = ModelContext(other_model, dataclasses.replace(context.options, shapes=context.shapes, member=member))
    if len(other.model.inputs) != len(inputs):
        input_count = format_count(len(inputs), "input")
        raise InputError(f"{context.name} has {input_count}, but {other.name} has {len(other.model.inputs)}")
    input_tensors = _make_tensors(inputs, context.model.inputs)
    other_inputs = [tensor.convert_to(info) for tensor, info in zip(input_tensors, other.model.inputs, strict=True)]
    other_values = run_all_layers(other, other_inputs)
    matches = match_layers(context.model.program, layer_values, other.model.program, other_values)
    if not matches:
        raise InputError(f"no layer of {context.name} has the operator and the shape of one in {other.name}")
    other_layers = _make_layer_tensors(other, other_values)
    outputs = _make_tensors(other.compile().run(*other_inputs), other.model.outputs)
    return _Baseline({tensor: other_layers[match] for tensor, match in matches.items()}, outputs)


def _load_saved_results(context: ModelContext, path: FilePath) -> _Baseline:
    """Load real or stored values that are keyed by tensor name, or a single array for the only output."""
    program, file = context.model.program, read_file(path)
    with add_error_context(file.path):
        arrays = dict(read_arrays(file))
    layer_tensors = list(find_layers(program))
    if list(arrays) == ["arr_0"] and len(program.outputs) == 1:
        arrays = {_get_output_names(context)[0]: arrays["arr_0"]}
    # `run --output` numbers tensors whose names are empty or duplicated, among the outputs or among all layers.
    layer_names = make_unique_names([program.tensors[tensor].name for tensor in layer_tensors])
    tensors_by_name = {program.tensors[tensor].name: tensor for tensor in layer_tensors}
    if arrays.keys() == set(layer_names):
        tensors_by_name = dict(zip(layer_names, layer_tensors, strict=True))
    else:
        tensors_by_name |= dict(zip(_get_output_names(context), program.outputs, strict=True))
    layers = {}
    for name, array in arrays.items():
        if (tensor := tensors_by_name.get(name, -1)) in layer_tensors:
            info = program.tensors[tensor]
            is_real = is_quantized(info) and array.dtype.kind == "f"
            layers[tensor] = _Tensor(quantize(array, info) if is_real else cast_exactly(array, info), info)
    if not layers:
        raise InputError(f"{file.path}: none of the arrays {list(arrays)} has the name of an output or a layer")
    return _Baseline(layers, [layers.get(tensor) for tensor in program.outputs])


def _compute_difference(actual: _Tensor, expected: _Tensor, tolerance: float) -> Difference:
    if actual.array.shape != expected.array.shape:
        return Difference(True, math.inf, None, 1.0, -math.inf)
    if actual.info.dtype.kind == "O":
        fraction = float(np.mean(actual.array != expected.array)) if actual.array.size else 0.0
        return Difference(
            fraction > 0, math.inf if fraction else 0.0, None, fraction, -math.inf if fraction else math.inf
        )
    is_exact = actual.info.dtype.kind in "biu" and actual.has_encoding_of(expected.info)
    a, b = (np.ravel(dequantize(*x)).astype(np.result_type(x.info.dtype, np.float64)) for x in (actual, expected))
    with np.errstate(all="ignore"):
        is_equal = np.ravel(actual.array == expected.array) if is_exact else (a == b) | (np.isnan(a) & np.isnan(b))
        errors = np.where(is_equal, 0, np.nan_to_num(np.abs(a - b), nan=np.inf, posinf=np.inf))
        signal = np.abs(b[np.isfinite(b)])
        sqnr = 10 * np.log10(np.sum(signal**2) / np.sum(errors**2)) if errors.any() else math.inf
    max_error = float(errors.max(initial=0))
    max_lsb_error = int(np.abs(actual.array.astype(np.int64) - expected.array).max(initial=0)) if is_exact else None
    differs = not is_equal.all() if is_exact else max_error > tolerance * signal.max(initial=0)
    return Difference(bool(differs), max_error, max_lsb_error, float(np.sum(~is_equal) / max(a.size, 1)), float(sqnr))
