"""Describes a .tflite file: its tensors and operators and, if it compiles, its execution plan."""

import dataclasses
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from nnjit import Error, InputError
from nnjit.ir import Array, Shape
from nnjit.tflite import binding, read_model
from nnjit.tflite.records import OMITTED, AffineRecord, BlockwiseRecord, ModelRecord, SubgraphRecord, TensorRecord
from nnjit.tools.analysis.macs import count_macs
from nnjit.tools.analysis.steps import Plan, build_plan
from nnjit.tools.inference.layers import run_all_layers
from nnjit.tools.inference.model_context import (
    ModelContext,
    Sources,
    add_model_path_to_errors,
    get_model_name,
    read_model_file,
)
from nnjit.tools.options import FilePath, Options


@dataclass(frozen=True)
class TensorSummary:
    index: int
    name: str
    type: str
    shape: list[int | None]
    quantization: str
    scale: float | None  # for per-tensor quantisation only
    zero_point: int | None


@dataclass(frozen=True)
class OperatorSummary:
    subgraph: int
    index: int
    name: str
    inputs: list[int]  # the tensors that are not constants
    outputs: list[TensorSummary]
    weights: list[TensorSummary]
    macs: int
    unsupported: str | None


@dataclass
class Inspection:
    """`inputs`, `outputs`, `macs` and `plan` are those of one subgraph: the main one, or the signature's."""

    model: str
    description: str
    file_bytes: int
    weight_bytes: int
    subgraph: int
    inputs: list[TensorSummary]
    outputs: list[TensorSummary]
    signatures: dict[str, dict[str, dict[str, str]]]
    metadata: list[str]
    operator_counts: dict[str, int]
    operators: list[OperatorSummary]
    macs: int
    plan: Plan | None = None
    error: str | None = None  # the compilation error, if there is no plan
    assumptions: list[str] = field(default_factory=list)


def inspect(model: FilePath | bytes, inputs: Sources = (), options: Options | None = None) -> Inspection:
    """Describe `model`, which need not compile. `inputs` matter only if they determine dynamic shapes."""
    options = options or Options()
    with add_model_path_to_errors(model):
        snapshot = read_model_file(model, options.member)
        record = read_model(snapshot.data)
    plan, error, shapes, assumptions = None, None, {}, []
    try:
        context = ModelContext(snapshot, dataclasses.replace(options, backend="native", member=None))
        model_inputs = context.read_single_run_inputs(inputs)
        plan = build_plan(context.compile(), model_inputs.arrays)
        shapes = _compute_resized_shapes(context, model_inputs.arrays)
        assumptions = [note for note in model_inputs.assumptions if "--shape" in note]
    except Error as exception:
        if isinstance(exception, InputError) and (inputs or options.shapes or options.signature):
            raise
        error = str(exception)
    signature = record.signatures.get(options.signature or "")
    subgraph_index = signature.subgraph if signature else 0
    graph = record.subgraphs[subgraph_index]
    operators = [
        operator
        for index, subgraph in enumerate(record.subgraphs)
        for operator in _summarize_operators(index, subgraph, shapes if index == subgraph_index else {})
    ]
    return Inspection(
        model=get_model_name(model),
        description=record.description,
        file_bytes=len(snapshot.data),
        weight_bytes=_count_weight_bytes(record),
        subgraph=subgraph_index,
        inputs=[_summarize_tensor(index, graph.tensors[index], shapes) for index in graph.inputs],
        outputs=[_summarize_tensor(index, graph.tensors[index], shapes) for index in graph.outputs],
        signatures=_summarize_signatures(record),
        metadata=list(record.metadata),
        operator_counts=dict(Counter(operator.name for operator in operators).most_common()),
        operators=operators,
        macs=sum(operator.macs for operator in operators if operator.subgraph == subgraph_index),
        plan=plan,
        error=error,
        assumptions=assumptions,
    )


def _compute_resized_shapes(context: ModelContext, inputs: list[Array]) -> dict[int, Shape]:
    """Return the tensors' actual shapes if the input shapes differ from those that the model was saved with."""
    if [array.shape for array in inputs] == [info.default_shape for info in context.model.inputs]:
        return {}
    arrays = dict(zip(context.model.program.inputs, inputs, strict=True)) | run_all_layers(context, inputs)
    return {tensor: array.shape for tensor, array in arrays.items()}


def _summarize_operators(
    index: int, subgraph: SubgraphRecord, shapes: Mapping[int, Shape]
) -> Iterable[OperatorSummary]:
    tensors = subgraph.tensors

    def get_shape(tensor: int) -> Shape:
        return () if tensor == OMITTED or tensors[tensor].is_variable else shapes.get(tensor, tensors[tensor].shape)

    for operator_index, operator in enumerate(subgraph.operators):
        inputs = [tensor for tensor in operator.inputs if tensor != OMITTED]
        yield OperatorSummary(
            index,
            operator_index,
            operator.name,
            [tensor for tensor in inputs if tensors[tensor].data is None],
            [_summarize_tensor(tensor, tensors[tensor], shapes) for tensor in operator.outputs],
            [
                _summarize_tensor(tensor, tensors[tensor], shapes)
                for tensor in inputs
                if tensors[tensor].data is not None
            ],
            count_macs(operator, [*map(get_shape, operator.inputs)], [*map(get_shape, operator.outputs)]),
            binding.get_unsupported_reason(operator, tensors) or None,
        )


def _summarize_tensor(index: int, record: TensorRecord, shapes: Mapping[int, Shape]) -> TensorSummary:
    shape = [None if size < 0 else size for size in shapes.get(index, record.shape_signature or record.shape)]
    quantization, scale, zero_point = "", None, None
    match record.quantization:
        case BlockwiseRecord(block_size=size):
            quantization = f"in blocks of {size}"
        case AffineRecord(scales=scales, axis=axis) if scales.size > 1:
            quantization = f"per channel, along axis {axis}"
        case AffineRecord(scales=scales, zero_points=zero_points) if scales[0]:
            scale, zero_point = float(scales[0]), int(zero_points[0])
            quantization = f"scale {scale:.6g}, zero point {zero_point}"
    return TensorSummary(index, record.name, record.type, shape, quantization, scale, zero_point)


def _count_weight_bytes(record: ModelRecord) -> int:
    buffers = {id(x.data): x.data.size for graph in record.subgraphs for x in graph.tensors if x.data is not None}
    return sum(buffers.values())


def _summarize_signatures(record: ModelRecord) -> dict[str, dict[str, dict[str, str]]]:
    return {
        key: {
            side: {name: record.subgraphs[signature.subgraph].tensors[tensor].name for name, tensor in names.items()}
            for side, names in (("inputs", signature.inputs), ("outputs", signature.outputs))
        }
        for key, signature in record.signatures.items()
    }
