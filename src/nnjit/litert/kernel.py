"""The delegate kernel: one partition of LiteRT's graph, run as a compiled model on LiteRT's tensors."""

import ctypes
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from nnjit.api.compiled import CompiledModel
from nnjit.api.model import Model
from nnjit.artifact.plan import Status
from nnjit.ir import Array, DType, Shape, Value
from nnjit.ir.program import Operator, Program, Tracer
from nnjit.litert import host
from nnjit.litert.native_invoke import Table
from nnjit.litert.shapes import ShapeInference, trace_shapes
from nnjit.litert.variables import VariableStore
from nnjit.support.deadlines import check_deadlines
from nnjit.support.errors import Error
from nnjit.tflite.node import get_variable_key


class _TensorView:
    """A view of a LiteRT tensor, recreated only when LiteRT moves or resizes the tensor."""

    def __init__(self, context: int, index: int, dtype: DType) -> None:
        self.index, self.tensor = index, host.get_tensor(context, index)
        self._dtype = dtype
        self._location: tuple[int | None, int] | None = None
        self._array: Array

    def get_array(self) -> Array:
        tensor = self.tensor
        if (tensor.data, tensor.bytes) != self._location:
            self.refresh()
        return self._array

    def refresh(self) -> None:
        tensor = self.tensor
        self._array = (
            host.view_memory(tensor.data, tensor.bytes).view(self._dtype).reshape(host.read_int_array(tensor.dims))
        )
        self._location = (tensor.data, tensor.bytes)


class ResourceVariables(NamedTuple):
    """A subgraph's resource variables. They have several users only if LiteRT makes each node a partition."""

    store: VariableStore
    is_only_user: bool


class DelegateKernel:
    def __init__(
        self,
        program: Program,
        variables: Sequence[int],
        resources: ResourceVariables | None,
        digest: str | None,
        options: dict[str, Any],
        dump_path: Path | None,
    ) -> None:
        self._model = Model(_expose_variables(program, variables), cache_id=digest)
        store = resources.store if resources else VariableStore()
        self._compiled = CompiledModel(self._model, state=store.state, is_resizable=True, **options)
        store.state = self._compiled.state
        self._outputs, self._variables = program.outputs, variables
        self._resources, self._dump_path = resources, dump_path
        self._table = Table(program.inputs + tuple(variables), program.outputs, variables)
        self.address = self._table.address
        self._input_shapes: list[Shape] | None = None
        self._shape_inference = ShapeInference(self._model.program)
        self._known_shapes: Mapping[int, Shape] = {}
        self._get_tensor_address = host.load_api().OpaqueContextGetOpaqueTensor
        self._tensors_address: int | None = None
        self._input_views: list[_TensorView] = []
        self._output_views: list[_TensorView] = []

    def prepare(self, context: int) -> None:
        """Set the outputs' shapes. LiteRT calls this again whenever an input's shape changes."""
        shapes = [host.read_int_array(host.get_tensor(context, tensor).dims) for tensor in self._model.program.inputs]
        if shapes != self._input_shapes:
            self._known_shapes, self._input_shapes = self._infer_output_shapes(shapes), shapes
        self._table.connect(context, self._compiled.slot_address)
        for tensor in self._outputs:
            if tensor in self._known_shapes:
                host.resize_tensor(context, tensor, self._known_shapes[tensor])
            else:
                host.load_api().OpaqueTensorSetAllocationTypeToDynamic(
                    ctypes.addressof(host.get_tensor(context, tensor))
                )
        self._tensors_address = None

    def invoke(self, context: int) -> None:
        """Run the partition. This is the slow path of `native_invoke`, taken for example on a new shape."""
        if self._table.fields.status == Status.TIMED_OUT:
            self._table.fields.status = Status.OK
            check_deadlines(native_seconds=math.inf)
        if self._get_tensor_address(context, 0) != self._tensors_address:
            self._create_views(context)
        inputs = [view.get_array() for view in self._input_views]
        if all(view.index in self._known_shapes for view in self._output_views):
            self._compiled.run_into(inputs, [view.get_array() for view in self._output_views])
            return
        results = self._compiled.run(*inputs)
        for view, result in zip(self._output_views, results, strict=True):
            if view.index not in self._known_shapes:
                host.resize_tensor(context, view.index, result.shape)
                view.refresh()
            buffer = view.get_array()
            if buffer.shape != result.shape:
                raise Error(f"tensor {view.index} has shape {list(buffer.shape)} in LiteRT, not {list(result.shape)}")
            buffer[...] = result

    def _infer_output_shapes(self, shapes: list[Shape]) -> Mapping[int, Shape]:
        program = self._model.program
        if self._resources and not self._resources.is_only_user and any(x.has_state for x in program.operators):
            return {}
        if self._dump_path:
            graph = trace_shapes(program, shapes, self._compiled.read_state()).build_graph(program.outputs)
            self._dump_path.write_text(f"{graph}\n")
        if (output_shapes := self._compiled.infer_output_shapes(shapes)) is not None:
            return {t: shape for t, shape in zip(program.outputs, output_shapes, strict=True) if shape is not None}
        inferred = self._shape_inference.infer(shapes, self._compiled.read_state())
        return inferred.by_tensor if inferred.are_stable else {}

    def _create_views(self, context: int) -> None:
        program = self._model.program
        self._input_views, self._output_views = (
            [_TensorView(context, tensor, program.tensors[tensor].dtype) for tensor in tensors]
            for tensors in (program.inputs, [*self._outputs, *self._variables])
        )
        self._tensors_address = self._get_tensor_address(context, 0)


def _expose_variables(program: Program, variables: Sequence[int]) -> Program:
    """Return `program` with its variable tensors as additional inputs and outputs.

    They then stay in LiteRT's memory between runs, so its `reset_all_variables` and `get_tensor` work on them.
    """
    if not variables:
        return program
    keys = [get_variable_key(0, tensor) for tensor in variables]
    results = tuple(range(len(program.tensors), len(program.tensors) + len(variables)))

    def store_variables(tracer: Tracer, values: list[Any]) -> list[Value]:
        for key, value in zip(keys, values, strict=True):
            tracer.set_state(key, value)
        return []

    def load_variables(tracer: Tracer, _: list[Any]) -> list[Value]:
        return [tracer.get_state(key) for key in keys]

    first_index, last_index = program.operators[0].index, program.operators[-1].index
    return Program(
        [*program.tensors, *(program.tensors[tensor] for tensor in variables)],
        [
            Operator("ASSIGN_VARIABLE", first_index, tuple(variables), (), lower=store_variables, has_state=True),
            *program.operators,
            Operator("READ_VARIABLE", last_index, (), results, lower=load_variables, has_state=True),
        ],
        (*program.inputs, *variables),
        program.outputs + results,
        program.setup,
    )
