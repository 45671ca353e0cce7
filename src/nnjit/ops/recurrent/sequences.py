"""Running a recurrent layer over a sequence, in one direction or in both."""

from typing import NamedTuple, Protocol

from nnjit import prims
from nnjit.ir import Value
from nnjit.ops.quantization import Tensor
from nnjit.ops.validation import check_rank
from nnjit.support.errors import InvalidModelError


class RecurrentResults(NamedTuple):
    outputs: list[Value]
    states: list[Value]  # After the last time step, in the order and the shapes of the state inputs.


class RecurrentLayer(Protocol):
    @property
    def has_aux_weights(self) -> bool: ...

    def run(self, x: Tensor, aux: Tensor | None, reverse: bool) -> tuple[Value, list[Value]]:
        """Return the output of every time step, and the final states. Sequences are [time, batch, features]."""


def run_step(layer: RecurrentLayer, x: Tensor) -> RecurrentResults:
    """Run one time step on `x`, which is [batch, features]."""
    check_rank(x, "input", 2)
    output, states = layer.run(x._replace(value=prims.reshape(x.value, (1, *x.shape))), None, reverse=False)
    return RecurrentResults([prims.reshape(output, output.shape[1:])], states)


def run_unidirectional(layer: RecurrentLayer, x: Tensor, time_major: bool) -> RecurrentResults:
    output, states = layer.run(_to_time_major(x, time_major), None, reverse=False)
    return RecurrentResults([_transpose_if_batch_major(time_major, output)], states)


def run_bidirectional(
    forward: RecurrentLayer,
    backward: RecurrentLayer,
    x: Tensor,
    aux: Tensor | None,
    time_major: bool,
    merge_outputs: bool,
) -> RecurrentResults:
    """Run both directions. With auxiliary weights both read `aux` and `x`; without, `backward` reads only `aux`."""
    if forward.has_aux_weights != backward.has_aux_weights or (forward.has_aux_weights and aux is None):
        raise InvalidModelError("auxiliary weights must be present for both directions, and with an auxiliary input")
    if aux is not None and aux.shape[:-1] != x.shape[:-1]:
        raise InvalidModelError(f"aux_input shape {list(aux.shape)} is incompatible with input shape {list(x.shape)}")
    forward_input = backward_input = _to_time_major(x, time_major)
    aux = None if aux is None else _to_time_major(aux, time_major)
    if aux is not None and not forward.has_aux_weights:
        backward_input, aux = aux, None
    forward_output, forward_states = forward.run(forward_input, aux, reverse=False)
    backward_output, backward_states = backward.run(backward_input, aux, reverse=True)
    outputs = [_transpose_if_batch_major(time_major, output) for output in (forward_output, backward_output)]
    return RecurrentResults(
        [prims.concatenate(outputs, 2)] if merge_outputs else outputs, forward_states + backward_states
    )


def _to_time_major(x: Tensor, time_major: bool) -> Tensor:
    if x.rank != 3:
        raise InvalidModelError(f"input sequence must have rank 3, not shape {list(x.shape)}")
    return x._replace(value=_transpose_if_batch_major(time_major, x.value))


def _transpose_if_batch_major(time_major: bool, x: Value) -> Value:
    return x if time_major else prims.transpose(x, (1, 0, 2))
