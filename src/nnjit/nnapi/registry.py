"""The registry of NNAPI operations. `validation.signatures` declares which operands each one accepts."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from nnjit.frontend.registry import BaseOperatorSpec, OperatorRegistry
from nnjit.nnapi.node import HostNode, Node


@dataclass(frozen=True, kw_only=True)
class OperatorSpec(BaseOperatorSpec[Node, HostNode]):
    keeps_float16: bool = False


OPERATOR_REGISTRY = OperatorRegistry[OperatorSpec]()
register_host_fallback = OPERATOR_REGISTRY.register_host_fallback


def register_operator[Function: Callable[..., Any]](
    *names: str, note: str = "", keeps_float16: bool = False, has_state: bool = False
) -> Callable[[Function], Function]:
    """Return a decorator that registers a function from a `Node` to its results for each operation in `names`.

    The function sees float16 inputs and outputs as float32, and its results are rounded once. `keeps_float16` turns
    that off, for operations that only move data. A result of rank 0 gets shape `[1]` if the output is a tensor.
    `note` goes into docs/nnapi.md.
    """

    def register(function: Function) -> Function:
        for name in names:
            OPERATOR_REGISTRY.add(
                OperatorSpec(name=name, note=note, keeps_float16=keeps_float16, has_state=has_state, lower=function)
            )
        return function

    return register
