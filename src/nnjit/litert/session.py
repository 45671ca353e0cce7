"""The state of one Interpreter: the parsed model, its subgraphs, and their compilation."""

import weakref
from typing import Any, SupportsIndex

import numpy as np

from nnjit.api.compiled import CompiledModel
from nnjit.api.fingerprint import Fingerprint
from nnjit.api.model import Model
from nnjit.artifact.weights import WeightStores
from nnjit.ir import Array, Shape
from nnjit.ir.program import Program
from nnjit.litert.arguments import check_index
from nnjit.litert.errors import add_exception_base, make_runtime_error
from nnjit.litert.subgraph import Subgraph
from nnjit.runtime.state import State
from nnjit.support.errors import Error
from nnjit.support.snapshot import Snapshot
from nnjit.tflite import build_program, read_model


class InterpreterSession:
    """Everything that involves more than one subgraph: the program, the shared model state and the live views."""

    def __init__(self, snapshot: Snapshot, options: dict[str, Any], preserve_all_tensors: bool) -> None:
        """`options` are arguments of `CompiledModel`."""
        self.live_views: set[weakref.ref[_ViewOwner]] = set()
        (fingerprint := Fingerprint(snapshot)).store()
        self._options, self._file_id = options, fingerprint.cache_id
        self._weight_stores = WeightStores(self._file_id, snapshot.evict_pages)
        self._compiled_programs: dict[int, Program] = {}  # by subgraph: the main program when it was compiled
        self._preserve_all_tensors = preserve_all_tensors
        self._program: Program | None = None
        self._is_model_modified = False  # if True, the file no longer identifies it in the cache
        self._state: State | None = None  # created with the first compiled subgraph, and shared by the others
        try:
            self.model = read_model(snapshot.data)
            # LiteRT reports an unknown custom operator only on allocation, so that the model can be inspected.
            if not any(operator.is_custom for graph in self.model.subgraphs for operator in graph.operators):
                self._get_program()
        except Error as error:
            raise add_exception_base(error, ValueError) from error.__cause__
        self.subgraphs = [Subgraph(index, record) for index, record in enumerate(self.model.subgraphs)]
        self.main = self.subgraphs[0]

    def get_subgraph(self, subgraph_index: SupportsIndex) -> Subgraph:
        return self.subgraphs[check_index(subgraph_index, len(self.subgraphs), "subgraph_index")]

    def create_view(self, tensor_index: SupportsIndex) -> Any:
        """Return a view of a tensor of the main subgraph, and track it in `live_views` until it is freed."""
        owner = _ViewOwner(self.main.get_buffer(self.main.check_index(tensor_index)))
        self.live_views.add(weakref.ref(owner, self.live_views.discard))
        view = np.asarray(owner)
        return view if view.ndim else view[()]

    def check_no_live_views(self) -> None:
        if self.live_views:
            raise make_runtime_error(
                f"{len(self.live_views)} view(s) from tensor() are still referenced;"
                " keep the function that tensor() returns, not the array"
            )

    def set_tensor(self, tensor_index: SupportsIndex, value: object) -> None:
        tensor_index = self.main.check_index(tensor_index)
        if self.main.is_constant(tensor_index):
            self.main.write_constant(tensor_index, value)
            self._invalidate_program()
        else:
            self.main.write_tensor(tensor_index, value)

    def resize_tensor(self, tensor_index: int, shape: Shape, strict: bool) -> None:
        if (
            self.main.resize(tensor_index, shape, strict)
            and self.main.variable_keys
            and self.main.is_variable(tensor_index)
        ):
            self.main.record.tensors[tensor_index].shape = shape  # the program initializes the variable in this shape
            self._invalidate_program()

    def allocate(self, subgraph: Subgraph) -> None:
        if not subgraph.is_allocated:
            try:
                subgraph.allocate(self._compile_subgraph(subgraph))
            except Error as error:
                raise add_exception_base(error, RuntimeError) from error.__cause__

    def invoke(self, subgraph: Subgraph) -> None:
        if self._is_model_modified and subgraph.is_allocated and subgraph.fast_path is None:
            subgraph.set_compiled_model(self._compile_subgraph(subgraph))
        subgraph.invoke()

    def _get_program(self) -> Program:
        if self._program is None:
            self._program = build_program(self.model)
        return self._program

    def _invalidate_program(self) -> None:
        self._program, self._is_model_modified = None, True

    def _compile_subgraph(self, subgraph: Subgraph) -> CompiledModel:
        """Return the subgraph's compiled model, or a new one if the program has changed."""
        if subgraph.compiled and self._compiled_programs.get(subgraph.index) is self._get_program():
            return subgraph.compiled
        model = self._build_subgraph_model(subgraph.index)
        self._compiled_programs[subgraph.index] = self._get_program()
        self._state = self._state or State()
        return CompiledModel(model, **self._options, state=self._state, is_resizable=True)

    def _build_subgraph_model(self, index: int) -> Model:
        """Return subgraph `index` as a model that outputs every tensor that must be readable after a run."""
        main = self._get_program()
        signatures = [main.signatures[key] for key, record in self.model.signatures.items() if record.subgraph == index]
        program = signatures[0].program if index else main
        outputs = [*program.outputs, *(tensor for signature in signatures for tensor in signature.outputs.values())]
        if self._preserve_all_tensors:
            tensor_count = len(self.model.subgraphs[index].tensors)
            outputs += [
                tensor for operator in program.operators for tensor in operator.outputs if tensor < tensor_count
            ]
        outputs = [tensor for tensor in dict.fromkeys(outputs) if tensor not in program.inputs]
        cache_id = None if self._is_model_modified else f"{self._file_id} subgraph {index}"
        return Model(program, None, cache_id, self._weight_stores).with_outputs(outputs)


class _ViewOwner:
    """The base object of a view and of all its slices, so it is freed exactly when the last of them is."""

    def __init__(self, array: Array) -> None:
        self._array = array
        self.__array_interface__ = array.__array_interface__
