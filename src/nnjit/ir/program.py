"""The importers' output: a model's tensors and operators, before they are lowered to primitives."""

from collections.abc import Callable, Hashable, Mapping, MutableMapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Protocol

from nnjit.ir.packed import PackedIntegers
from nnjit.ir.symbolic import Dim
from nnjit.ir.types import Array, DType, Shape
from nnjit.ir.value import Value, constant
from nnjit.support.errors import InvalidModelError

RANDOM_SEEDS = "random seeds"
"""Starts the key of a state variable whose first two uint64 were drawn at random. An exported library draws its own."""


@dataclass(frozen=True)
class Quantization:
    """real = (stored - zero_point) * scale. Scales are exact float32 values. With several, they run along `axis`."""

    scales: tuple[float, ...]
    zero_points: tuple[int, ...]
    axis: int = 0

    @property
    def scale(self) -> float:
        return self.scales[0]

    @property
    def zero_point(self) -> int:
        return self.zero_points[0]

    @property
    def per_channel(self) -> bool:
        return len(self.scales) > 1


@dataclass(frozen=True, eq=False)
class TensorInfo:
    """A tensor as the model declares it. Strings have dtype object, and only host operators may access them."""

    name: str
    dtype: DType
    shape: tuple[int | None, ...] | None  # None is a dynamic size, or an unknown rank
    quantization: Quantization | None = None
    default_shape: Shape | None = field(default=None, repr=False)  # the sizes that the model was saved with
    data: Array | PackedIntegers | None = field(default=None, repr=False)  # of a constant
    alias: str | None = field(default=None, repr=False)  # its name in the subgraph, if `name` is a signature's

    @cached_property
    def value(self) -> Value | None:
        """The value of a constant. Every trace shares it, so that its contents are hashed only once."""
        return None if self.data is None else constant(self.data)


class BoundedDynamicResult(NamedTuple):
    """A result whose length depends on the data: the first `length` (an integer scalar) rows of `rows`."""

    rows: Value
    length: Value


class HostFallbackRequired(Exception):
    """Raised by `Operator.lower` if these inputs need `Operator.run` instead."""


class Tracer(Protocol):
    """The services that an operator can use while it is lowered."""

    def require(self, condition: Value, message: str, invalid_value: Value | None = None) -> None:
        """Fail the run with an InputError unless every element of `condition` is true.

        `{}` in `message` is replaced by an element of `invalid_value` at which `condition` is false.
        """

    def read_sizes(self, value: Value) -> list[Dim]:
        """Return the elements of a small integer tensor, flattened, for use as sizes or offsets.

        Unlike `value.read()`, this does not specialise the code on the contents: elements may be symbolic.
        """

    def depends_only_on_shapes(self, value: Value) -> bool:
        """Return whether `read_sizes` can compute `value` from constants and the sizes of tensors."""

    def get_state(self, key: Hashable, initial: Array | None = None, dynamic_axes: Sequence[int] = ()) -> Value:
        """Return the value last stored under `key`, in this run or an earlier one.

        If no value of the type of `initial` was stored, return `initial`. Without `initial`, that is an error.
        The sizes of `dynamic_axes` are symbolic, as are those that the program changes.
        """

    def set_state(self, key: Hashable, value: Value) -> None: ...

    def fall_back_on_error(self) -> AbstractContextManager[None]:
        """Turn a failure into HostFallbackRequired, since a run may never reach the invalid code."""

    def inline(self, program: Program, inputs: Sequence[Value | None]) -> list[Value]:
        """Lower another program in place. It must have no host operators."""

    def trace_if(self, condition: Value, if_true: Program, if_false: Program, inputs: Sequence[Value]) -> list[Value]:
        """Lower both branches. Raises HostFallbackRequired if their results differ in rank."""

    def trace_while(
        self, condition: Program, body: Program, inputs: Sequence[Value], has_loop_timeout: bool = False
    ) -> list[Value]:
        """Lower a while loop. Both programs take all the values, and the body's results replace the first ones.

        `has_loop_timeout` subjects it to NNAPI's loop timeout. Raises HostFallbackRequired if a rank changes.
        """


class Host(Protocol):
    """The services that a host operator can use."""

    @property
    def state(self) -> MutableMapping[Hashable, Any]:
        """Replace an entry, never change it in place: a failed run must leave the state as it was."""

    def call(self, program: Program, inputs: Sequence[Array | None]) -> list[Array]:
        """Run another program, which shares this one's back end and state."""


@dataclass(frozen=True, eq=False)
class Operator:
    """Has `lower`, `run`, or both if `lower` may raise HostFallbackRequired. An input that is None is omitted.

    `run` makes a host operator: a step in Python, for control flow, strings and custom operators.
    The runtime puts the operator's name and index before the message of any nnjit.Error that either raises.
    """

    name: str
    index: int
    inputs: tuple[int | None, ...]
    outputs: tuple[int, ...]
    lower: Callable[[Tracer, list[Value | None]], Sequence[Value | BoundedDynamicResult]] | None = None
    run: Callable[[Host, list[Array | None]], Sequence[Array]] | None = None
    has_state: bool = False  # it, or a program that it calls, reads or writes state

    def __str__(self) -> str:
        return f"{self.name} (operator {self.index})"

    def check_result_count(self, results: Sequence[object]) -> None:
        if len(results) != len(self.outputs):
            raise InvalidModelError(
                f"the operator has {len(results)} result(s), but the model expects {len(self.outputs)}"
            )


@dataclass(frozen=True, eq=False)
class Program:
    """The operators are in topological order: each reads only inputs, constants and earlier results."""

    tensors: Sequence[TensorInfo]
    operators: Sequence[Operator]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    setup: tuple[Program, ...] = ()  # run before the first run, and after a reset, to fill the state
    signatures: Mapping[str, Signature] = field(default_factory=dict)
    metadata: Mapping[str, bytes] = field(default_factory=dict)
    is_repeatable: bool = True  # false if lowering generates a random seed, which must not be cached
    is_relaxed: bool = False  # the model allows float32 arithmetic with the precision of float16


class Signature(NamedTuple):
    """A named entry point. `inputs` and `outputs` map its own names to tensors of its program."""

    program: Program
    inputs: Mapping[str, int]
    outputs: Mapping[str, int]
