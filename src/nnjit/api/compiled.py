"""A model that is ready to run."""

import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, Protocol

import numpy as np

from nnjit.api.binding import ArrayBinder, InputArrays, OutputArrays, reshape_inputs
from nnjit.artifact.weights import WeightStores
from nnjit.dispatch.aliasing import Destinations
from nnjit.dispatch.backends import Backend, NativeBackend, ReferenceBackend
from nnjit.dispatch.dispatcher import Dispatcher, ProgramSource, create_example
from nnjit.dispatch.staged import StagedRun
from nnjit.ir import Array, Shape
from nnjit.ir.program import Program, TensorInfo
from nnjit.jit.cache import open_cache
from nnjit.runtime.state import State
from nnjit.support.errors import InputError, InvalidModelError, LimitError

if TYPE_CHECKING:
    from nnjit.dispatch.reports import PlanReport, Reporter

type Precision = Literal["full", "relaxed"]


class CompilableModel(Protocol):
    """The part of `Model` that a compiled model uses."""

    cache_id: str | None
    weight_stores: WeightStores

    @property
    def program(self) -> Program: ...
    @property
    def inputs(self) -> tuple[TensorInfo, ...]: ...
    @property
    def outputs(self) -> tuple[TensorInfo, ...]: ...
    @property
    def default_precision(self) -> Precision: ...
    def with_outputs(self, tensors: Sequence[int]) -> CompilableModel: ...


class CompiledModel:
    """Made by `Model.compile`. Many threads may run one at once."""

    run: Callable[..., tuple[Array, ...]]
    """Takes the inputs by position or by name. Returns new arrays, in the order of the model's outputs."""

    def __init__(
        self,
        model: CompilableModel,
        threads: int | None = None,
        backend: str = "native",
        shapes: Mapping[str | int, Sequence[int | None]] | None = None,
        cache: bool | str | os.PathLike[str] = True,
        precision: str | None = None,
        state: State | None = None,
        is_resizable: bool = False,
    ) -> None:
        """Compiled models with the same `state` share their variables. `is_resizable` accepts inputs of any shape."""
        check_options(threads, backend, precision)
        self.model, self.threads, self.backend = model, threads, backend
        self.precision = precision or model.default_precision
        self.inputs, self.outputs = reshape_inputs(model.inputs, shapes or {}), model.outputs
        self._reduce_value = CompiledModel, (model, threads, backend, shapes, cache, precision)
        self._backend: Backend = ReferenceBackend()
        if backend == "native":
            disk_cache, is_relaxed = open_cache(cache), self.precision == "relaxed"
            weights = model.weight_stores.get_store(disk_cache)
            self._backend = NativeBackend(threads and int(threads), is_relaxed, disk_cache, weights)
        source = ProgramSource(lambda: model.program, model.cache_id, [info.shape for info in self.inputs])
        self._dispatcher = dispatcher = Dispatcher(source, self._backend, state)
        self._runner = runner = _Runner(model, dispatcher, ArrayBinder(self.inputs, self.outputs, is_resizable))
        self.state, self._try_run_into = dispatcher.state, dispatcher.entry and dispatcher.entry.try_run_into
        self.try_prepare = dispatcher.entry and dispatcher.entry.try_prepare  # for the Interpreter
        self.runtime_library = dispatcher.entry and dispatcher.entry.library  # likewise
        self.slot_address = dispatcher.entry.slot_address if dispatcher.entry else 0  # for callers in native code
        self.run = dispatcher.entry.create_function(runner.run, self._reduce_value) if dispatcher.entry else runner.run

    def run_into(self, inputs: InputArrays, outputs: OutputArrays) -> None:
        """Write the results to arrays that the caller owns. Both arguments map names or positions to arrays.

        An output may be the same array as an input, which is then updated in place. Any other overlap is an InputError.
        """
        binder = self._runner.binder
        input_arrays, output_arrays = (
            binder.inputs.arrange_collection(inputs),
            binder.outputs.arrange_collection(outputs),
        )
        if not (self._try_run_into and self._try_run_into(input_arrays, output_arrays)):
            self._runner.run_into(input_arrays, output_arrays)

    def prepare(self) -> None:
        """Compile now, not in the first run, if the inputs have fixed shapes."""
        shapes: list[Any] = [info.shape for info in self.inputs]
        if all(shape is not None and None not in shape for shape in shapes):
            self.infer_output_shapes(shapes, should_compile=True)

    def infer_output_shapes(
        self, input_shapes: Sequence[Shape], should_compile: bool = False
    ) -> list[Shape | None] | None:
        """Return each output's shape, or None for one that depends on data.

        The result is None unless a single native plan for these shapes is in memory, in the cache, or may be compiled.
        """
        if (entry := self._dispatcher.entry) and (shapes := entry.infer_output_shapes(input_shapes)) is not None:
            return shapes
        examples = [create_example(info.dtype, shape) for info, shape in zip(self.inputs, input_shapes, strict=True)]
        return self._runner.call(self._dispatcher.prepare, examples, should_compile)

    def reset(self) -> None:
        """Return the state to its initial value."""
        self.state.replace_entries(None)

    def read_state(self) -> dict[Hashable, Any]:
        """Return a copy of the state, under the keys that the model's operators use."""
        return self._dispatcher.read_state()

    def write_state(self, entries: Mapping[Hashable, Any]) -> None:
        """Replace the whole state. An entry that is left out returns to its initial value."""
        self.state.replace_entries(entries)

    def explain(self, /, *arrays: Array | None, **named: Array | None) -> PlanReport:
        """Return the steps of a run on these inputs. The state does not change."""
        return self._report(arrays, named)[0]

    def profile(self, /, *arrays: Array | None, **named: Array | None) -> list[float]:
        """Return the seconds that each step of `explain` takes in one run on one thread. The state does not change."""
        return self._report(arrays, named)[1]

    @cached_property
    def _reporter(self) -> Reporter:
        from nnjit.dispatch.reports import Reporter  # it imports the compiler

        if not isinstance(self._backend, NativeBackend):
            raise InputError("only the native back end has steps to report")
        return Reporter(self._backend)

    def _report(self, arrays: Sequence[object], named: Mapping[str, object]) -> tuple[PlanReport, list[float]]:
        reporter, program = self._reporter, self.model.program
        declared_shapes = {tensor: info.shape for tensor, info in zip(program.inputs, self.inputs, strict=True)}
        host_run = StagedRun(self._dispatcher.programs, self.read_state())
        inputs = self._runner.binder.bind_inputs(arrays, named)
        return self._runner.call(lambda inputs: reporter.run(host_run, program, declared_shapes, inputs), inputs)

    def __repr__(self) -> str:
        return f"<nnjit.CompiledModel of {self.model}, backend={self.backend!r}, threads={self.threads}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduce_value


def check_options(threads: int | None, backend: str, precision: str | None) -> None:
    if threads is not None and (not isinstance(threads, int | np.integer) or threads < 1):
        raise InputError(f"threads must be None or a positive integer, not {threads!r}")
    if backend not in ("native", "reference"):
        raise InputError(f"backend must be 'native' or 'reference', not {backend!r}")
    if precision not in (None, "full", "relaxed"):
        raise InputError(f"precision must be 'full' or 'relaxed', not {precision!r}")


class _Runner:
    """What `CompiledModel.run` refers to. It is a separate object, so that there is no reference cycle."""

    def __init__(self, model: CompilableModel, dispatcher: Dispatcher, binder: ArrayBinder) -> None:
        self._model, self._dispatcher, self.binder = model, dispatcher, binder

    def run(self, /, *arrays: Array | None, **named: Array | None) -> tuple[Array, ...]:
        return self.call(self._dispatcher.run, self.binder.bind_inputs(arrays, named))

    def run_into(self, inputs: Sequence[Any], outputs: Sequence[object]) -> None:
        arrays = self.binder.bind_inputs(inputs, {})
        self.call(self._dispatcher.run, arrays, Destinations(arrays, self.binder.bind_outputs(outputs)))

    def call[T](self, function: Callable[..., T], inputs: Sequence[Array | None], *arguments: object) -> T:
        """Attribute an operator's error to the model if the inputs have their saved shapes, or else to the inputs."""
        try:
            return function(inputs, *arguments)
        except MemoryError as error:
            raise LimitError("the run cannot allocate its memory", code=1) from error
        except InvalidModelError as error:
            shapes = [None if x is None else x.shape for x in inputs]
            if shapes == [info.default_shape or info.shape for info in self._model.inputs]:
                raise
            raise InputError(f"{error} (the inputs have shapes {[s and list(s) for s in shapes]})") from error
