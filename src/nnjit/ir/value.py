"""Tensor values: the nodes of a graph."""

import itertools
import math
import weakref
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from nnjit.ir.arithmetic import Arithmetic
from nnjit.ir.evaluation import check_constant_size, check_folding, evaluate_constant
from nnjit.ir.expr import Expr, Macro, argument
from nnjit.ir.packed import PackedIntegers
from nnjit.ir.primitive import Constant, Elementwise, Input, Primitive, Sizes
from nnjit.ir.symbolic import SymbolicDim, are_static, find_symbols, max_dim
from nnjit.ir.types import INT64, Array, DType, Shape, TensorType
from nnjit.support import limits
from nnjit.support.memory import get_address

_MAX_BYTES_KEYED_BY_CONTENT = 1 << 16
# Reading a limit from the environment is slow, so values up to these sizes skip it.
_MAX_UNCHECKED_SIZE = 1 << 16
_MAX_UNCHECKED_RANK = 8


take_serial_number = itertools.count().__next__
"""Values are numbered in order of creation, which distinguishes those of a loop's body from outer ones."""


class ConcretizationError(Exception):
    """`Value.read` was called on a value that depends on a run's inputs."""

    def __init__(self, value: Value) -> None:
        self.value = value


class Value(Arithmetic):
    """The result of one primitive on other values.

    A value that depends on no input and no symbol is a constant. It is computed only when read, and its
    `constant_key` is the same in every trace, so results derived from it can be memoized.
    """

    __slots__ = (
        "constant_key",
        "dtype",
        "is_constant",
        "operands",
        "origins",
        "primitive",
        "rank",
        "serial_number",
        "shape",
        "size",
        "type",
    )

    def __init__(self, primitive: Primitive, operands: tuple[Value, ...], type: TensorType) -> None:
        self.primitive, self.operands, self.type = primitive, operands, type
        self.dtype: DType = type.dtype
        self.shape: Shape = type.shape
        self.rank, self.size = len(type.shape), math.prod(type.shape)
        self.serial_number = take_serial_number()
        self.is_constant = False
        self.origins: tuple[int, ...] = ()  # positions of the model's operators that it was lowered from
        self.constant_key: ConstantKey | None = None
        if operands and operands[0].constant_key is not None and not primitive.has_effect:
            keys = [x.constant_key for x in operands]
            if all(keys) and are_static(type.shape) and not find_symbols(primitive):
                self.is_constant, self.constant_key = True, ConstantKey((primitive, *keys))

    @classmethod
    def operate(cls, op: str, *operands: Any, attribute: Hashable = None) -> Self:
        if not are_static(operands):
            typed_operands = operands[1:] if op == "select" else operands
            dtype = next((x.dtype for x in typed_operands if isinstance(x, Value | np.generic)), INT64)
            operands = tuple([constant(x, dtype) if isinstance(x, SymbolicDim) else x for x in operands])
        return trace(_apply_operation, *operands, op=op, attribute=attribute)  # type: ignore[return-value]

    def read(self) -> Array:
        """Return the elements, which the caller must not modify.

        If the value depends on the inputs, the code is compiled again for each distinct content. So read only
        parameters such as axes. For sizes and offsets, use `Tracer.read_sizes`.
        """
        if self.constant_key is None:
            raise ConcretizationError(self)
        if isinstance(self.primitive, Constant):
            return self.primitive.evaluate()
        check_folding([self])
        check_constant_size(self)
        return evaluate_constant(self)

    @property
    def work(self) -> int:
        return self.primitive.estimate_work(self.type, *[x.type for x in self.operands])

    def __repr__(self) -> str:
        return f"<{type(self.primitive).__name__} {self.type}>"


class ConstantKey:
    """Identical keys imply equal contents. Keys are interned, so comparing them never walks a deep graph."""

    __slots__ = ("__weakref__", "_referents")
    _referents: object
    _interned: ClassVar[weakref.WeakValueDictionary[Hashable, ConstantKey]] = weakref.WeakValueDictionary()

    def __new__(cls, parts: tuple[Hashable, ...], keep_alive: object = None) -> ConstantKey:
        key = super().__new__(cls)
        key._referents = parts, keep_alive
        return cls._interned.setdefault(parts, key)


def placeholder(type: TensorType) -> Value:
    return Value(Input(), (), type)


def constant(data: ArrayLike | PackedIntegers, dtype: DTypeLike | None = None) -> Value:
    """Return a value with these elements. A scalar or a flat sequence may hold symbolic dimensions.

    A large array is identified by its memory. So transform weights with primitives, not with NumPy.
    """
    if isinstance(data, SymbolicDim) or (isinstance(data, list | tuple) and not are_static(data)):
        is_scalar = isinstance(data, SymbolicDim)
        dims: Sequence[Any] = [data] if is_scalar else data
        sizes_type = TensorType(INT64, () if is_scalar else (len(dims),))
        return Value(Sizes(tuple(dims), sizes_type), (), sizes_type).cast(dtype or INT64)
    array = data if isinstance(data, PackedIntegers) else np.asarray(data, dtype)
    value = Value(Constant(array), (), TensorType(array.dtype, array.shape))
    value.is_constant = True
    memory, bits = (array.packed, array.bits) if isinstance(array, PackedIntegers) else (array, None)
    if memory.nbytes <= _MAX_BYTES_KEYED_BY_CONTENT:
        value.constant_key = ConstantKey(
            (value.type, bits, memory.tobytes()), keep_alive=memory.dtype.hasobject and memory
        )
    else:
        value.constant_key = ConstantKey((value.type, bits, get_address(memory), memory.strides), keep_alive=memory)
    return value


def apply(primitive: Primitive, *operands: Value) -> Value:
    """Return the result of `primitive`. A result that is known to be empty has no operands."""
    value = Value(primitive, operands, primitive.result_type(*[x.type for x in operands]))
    if value.rank > _MAX_UNCHECKED_RANK:
        limits.RANK.check(value.rank, "a tensor")
    if isinstance(value.size, SymbolicDim):
        return value
    if value.size > _MAX_UNCHECKED_SIZE and value.size > limits.WORK.value:
        # Most smaller values never exist in memory. The memory planner applies the tensor limit to the others.
        check_tensor_limits(value.type)
        limits.WORK.check(value.size, f"a tensor of shape {list(value.shape)}")
    return value if value.size else create_empty_value(value.type)


def create_empty_value(type: TensorType) -> Value:
    if not are_static(type.shape):
        return Value(Sizes((), type), (), type)
    check_tensor_limits(type)
    return constant(np.empty(type.shape, type.dtype))


def check_tensor_limits(tensor: TensorType) -> None:
    limits.RANK.check(len(tensor.shape), "a tensor")
    # NumPy rejects even an empty array if the product of its other sizes overflows.
    nonempty = TensorType(tensor.dtype, tuple([max_dim(size, 1) for size in tensor.shape]))
    limits.TENSOR_BYTES.check(nonempty.nbytes, f"a tensor of shape {list(tensor.shape)}")


def check_work(value: Value) -> Value:
    """Apply the work limit to a primitive whose time is not bounded by the sizes of its tensors."""
    if value.operands:
        limits.WORK.check(value.work, "the computation")
    return value


def trace(function: Callable[..., Any], *operands: Any, **options: Hashable) -> Value:
    """Return one elementwise primitive that computes `function`. Only `Value` operands are traced."""
    values = [x for x in operands if isinstance(x, Value)]
    operands = tuple([int(x) if isinstance(x, SymbolicDim) else x for x in operands])
    signature = tuple([(x.dtype,) if isinstance(x, Value) else (x, _get_discriminator(x)) for x in operands])
    return apply(_trace_expression(function, signature, **options), *values)


def _get_discriminator(x: Hashable) -> object:
    """Return what distinguishes equal cache keys, such as 0.0, -0.0 and 0."""
    return type(x) if isinstance(x, (int, np.dtype, Macro)) else repr(x)


@lru_cache(maxsize=4096)
def _trace_expression(
    function: Callable[..., Expr], signature: tuple[tuple[Any, ...], ...], **options: Hashable
) -> Elementwise:
    indices = iter(range(len(signature)))
    operands = [argument(next(indices), entry[0]) if len(entry) == 1 else entry[0] for entry in signature]
    return Elementwise(function(*operands, **options))


def _apply_operation(*operands: Any, op: str, attribute: Hashable) -> Expr:
    return Expr.operate(op, *operands, attribute=attribute)
