"""Selects the nodes of LiteRT's graph that the delegate runs."""

import dataclasses
import hashlib
import pickle
from collections.abc import Mapping, Sequence

import numpy as np

from nnjit.api.model import Model
from nnjit.ir import INT32
from nnjit.ir.program import Operator, Program, TensorInfo
from nnjit.litert import host, host_graph, variables
from nnjit.litert.host_options import read_options
from nnjit.litert.report import Decision
from nnjit.litert.shapes import ShapeTracer
from nnjit.support.errors import Error, UnsupportedError
from nnjit.tflite import binding, constants, schema
from nnjit.tflite.builder import is_repeatable
from nnjit.tflite.node import OperatorContext
from nnjit.tflite.records import OMITTED, BlockwiseRecord, OperatorRecord, TensorRecord
from nnjit.tflite.tensors import TensorReader

_CALLS_SUBGRAPHS = "LiteRT calls the operator's subgraphs, whose nodes are delegated separately"
_NEVER_DELEGATED = {
    "DELEGATE": "the node belongs to another delegate",
    **{name: "nnjit does not read LiteRT's StableHLO options" for name in schema.OPTIONS if "STABLEHLO" in name},
    **dict.fromkeys(["IF", "WHILE", "STABLEHLO_COMPOSITE"], _CALLS_SUBGRAPHS),
}
_OPAQUE_TENSOR_TYPES = {"string", "resource", "bfloat16", *constants.PACKED_BITS, *constants.FLOAT8_FORMATS}


def select_nodes(context: int) -> NodeSelection:
    """Select nodes. Resource variables are delegated only with the whole subgraph, so LiteRT never accesses one."""
    if not variables.find_handles(host_graph.read_nodes(context)):
        return NodeSelection(context, "the subgraph has no VAR_HANDLE")
    try:
        with host_graph.acquire_subgraphs(context) as subgraphs:
            variable_ids = {
                name: variable_id
                for variable_id, name in enumerate(variables.find_exclusive_variables(context, subgraphs))
            }
            indices = variables.find_initializers(host_graph.read_nodes(context))
            initializers = [
                NodeSelection(subgraphs[index], variable_ids=variable_ids).require_all_nodes() for index in indices
            ]
        selection = NodeSelection(context, variable_ids=variable_ids, initializers=initializers).require_all_nodes()
    except Error as error:
        return NodeSelection(context, str(error))
    for index in filter(None, indices):
        host.load_api().OpaqueContextMarkSubgraphAsDelegationSkippable(context, index)
    return selection


class NodeSelection:
    """A node is selected only if it lowers for the current shapes, because a delegate cannot reject it later."""

    digest: str | None

    def __init__(
        self,
        context: int,
        variable_error: str = "",
        variable_ids: Mapping[variables.VariableName, int] | None = None,
        initializers: Sequence[NodeSelection] = (),
    ) -> None:
        """Pass either `variable_error`, the reason why resource variables stay in LiteRT, or their `variable_ids`."""
        self._variable_error, self._variable_ids = variable_error, variable_ids or {}
        self._records, nodes = host_graph.read_tensors(context), host_graph.read_nodes(context)
        self.handles = {} if variable_error else variables.find_handles(nodes)
        reader = TensorReader()
        self.tensors = [self._describe_tensor(reader, index, record) for index, record in enumerate(self._records)]
        self.variables = frozenset(index for index, record in enumerate(self._records) if record.is_variable)
        self.setup = tuple(
            Program(initializer.tensors, list(initializer.operators.values()), (), ()) for initializer in initializers
        )
        self.operators: dict[int, Operator] = {}
        self.variables_used: dict[int, frozenset[int]] = {}
        self.decisions: list[Decision] = []
        initial_state = Model(Program((), (), (), (), self.setup)).compile(backend="reference").read_state()
        self._tracer = ShapeTracer(self.tensors, initial_state)
        subgraph_name = host_graph.read_name(context)
        for index, (record, options) in nodes.items():
            try:
                self.operators[index] = self._bind_node(index, record, options)
                self.variables_used[index] = self.variables.intersection(record.inputs)
                reason = None
            except Error as error:
                reason = str(error)
            self.decisions.append(Decision(subgraph_name, index, record.name, reason))
        selected = {index: nodes[index][0] for index in self.operators}
        digests = [initializer.digest for initializer in initializers]
        is_cacheable = is_repeatable(selected.values()) and all(digests)
        self.digest = _hash_records((self._records, selected, self._variable_ids, digests)) if is_cacheable else None

    def require_all_nodes(self) -> NodeSelection:
        for decision in self.decisions:
            if decision.reason is not None:
                raise UnsupportedError(f"LiteRT also runs {decision}")
        return self

    def _describe_tensor(self, reader: TensorReader, index: int, record: TensorRecord) -> TensorInfo:
        blocks, tensor_count = record.quantization, len(self._records)
        if index in self.handles:  # a constant, so that the handle is never passed between partitions
            variable_id = np.array(self._variable_ids[self.handles[index]], INT32)
            return dataclasses.replace(reader.describe(index, record), data=variable_id)
        if isinstance(blocks, BlockwiseRecord) and not (
            0 <= blocks.scales < tensor_count and -1 <= blocks.zero_points < tensor_count
        ):
            record.unsupported = "blockwise quantisation with an invalid scale or zero point tensor"
        elif record.data is None and record.type in _OPAQUE_TENSOR_TYPES:
            record.unsupported = f"{record.type} tensors in LiteRT's internal representation"
        try:
            return reader.describe(index, record)
        except Error as error:
            record.unsupported = str(error)
            return reader.describe(index, record)

    def _bind_node(self, index: int, record: OperatorRecord, options: int | None) -> Operator:
        if not record.is_custom:
            if record.name in _NEVER_DELEGATED:
                raise UnsupportedError(_NEVER_DELEGATED[record.name])
            if record.name == "CALL_ONCE" and not self.setup and not self._variable_error:
                raise UnsupportedError(_CALLS_SUBGRAPHS)
            if self._variable_error and record.name in variables.VARIABLE_OPERATORS | {"CALL_ONCE"}:
                raise UnsupportedError(f"resource variables stay in LiteRT because {self._variable_error}")
            record.options = read_options(record.name, options)
        if reason := binding.get_unsupported_reason(record, self._records):
            raise UnsupportedError(f"nnjit does not support {reason}")
        if OMITTED in record.outputs + record.intermediates:
            raise UnsupportedError(
                f"an output is omitted: outputs {list(record.outputs)}, intermediates {list(record.intermediates)}"
            )
        if record.name == "FULLY_CONNECTED" and any(self._records[tensor].type == "int2" for tensor in record.inputs):
            raise UnsupportedError("LiteRT does not expose quant_spec, which int2 weights need")
        operator_context = OperatorContext(
            record, 0, self._records, self.tensors, self.variables, {}, self._variable_ids
        )
        operator = binding.bind_operator(operator_context, index)
        for tensor in operator.inputs:
            if tensor is not None and not self._tracer.is_known(tensor):
                self._tracer.add_input(tensor, self._records[tensor].shape)
        self._tracer.add_operator(operator)
        return operator


def _hash_records(records: object) -> str:
    """Return the subgraph's cache key. LiteRT does not expose the model file."""
    digest = hashlib.sha256()
    digest.update(pickle.dumps(records, protocol=5, buffer_callback=digest.update))
    return digest.hexdigest()
