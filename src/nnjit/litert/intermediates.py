"""Intermediate tensors, which a compiled model does not keep."""

from collections.abc import Sequence

from nnjit.api.compiled import CompiledModel
from nnjit.ir import Array
from nnjit.support.errors import InputError

_ADVICE = "pass experimental_preserve_all_tensors=True"


class IntermediateTensors:
    """Recomputes all intermediate tensors on demand with a second compiled model, so that normal runs stay fused."""

    def __init__(self, compiled: CompiledModel) -> None:
        program = compiled.model.program
        if not program.is_repeatable or any(operator.has_state for operator in program.operators):
            raise InputError(f"cannot recompute the intermediate tensors of a stateful or random model; {_ADVICE}")
        self._tensors = [tensor for operator in program.operators for tensor in operator.outputs]
        model = compiled.model.with_outputs(self._tensors)
        self._run = CompiledModel(
            model, compiled.threads, compiled.backend, precision=compiled.precision, is_resizable=True
        ).run
        self._results: Sequence[Array] | None = None
        self._arrays: dict[int, Array] = {}

    def get_tensor(self, tensor: int, inputs: Sequence[Array] | None, results: Sequence[Array]) -> Array:
        """Return the value of `tensor` in the run that produced `results`.

        `inputs` are the inputs of that run, or None if they have been overwritten since.
        """
        if tensor not in self._tensors:
            raise InputError(f"tensor {tensor} has no data: no operator writes it")
        if results is not self._results:
            if inputs is None:
                raise InputError(
                    f"cannot recompute intermediate tensor {tensor}: an input has changed since invoke();"
                    f" read the tensor before setting the next input, or {_ADVICE}"
                )
            self._arrays, self._results = dict(zip(self._tensors, self._run(*inputs), strict=True)), results
        return self._arrays[tensor]
