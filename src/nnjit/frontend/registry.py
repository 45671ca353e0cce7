"""The operator registry: maps each operator name of a model format to its implementation."""

import importlib
import pkgutil
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from nnjit.frontend.results import Result
from nnjit.ir import Array


@dataclass(frozen=True, kw_only=True)
class BaseOperatorSpec[Node, HostNode]:
    """One registry entry. It has `lower`, `run`, or both if `lower` may raise HostFallbackRequired."""

    name: str
    note: str = ""
    """Text for the operator's row in the manual."""
    has_state: bool = False
    """Whether the function reads or writes the model's state directly."""
    lower: Callable[[Node], Result | Sequence[Result]] | None = None
    """Builds the operator's results from primitives, at trace time."""
    run: Callable[[HostNode], Sequence[Array]] | None = None
    """Computes the operator's results in Python, on each run."""


class OperatorRegistry[Spec: BaseOperatorSpec[Any, Any]](dict[str, Spec]):
    """The operator specs of one model format, by operator name."""

    def add(self, spec: Spec) -> None:
        assert spec.name not in self, f"{spec.name} is registered twice"
        self[spec.name] = spec

    def register_host_fallback[Function: Callable[..., Sequence[Array]]](
        self, name: str
    ) -> Callable[[Function], Function]:
        """Return a decorator that sets the `run` function of the registered operator `name`."""

        def register(function: Function) -> Function:
            self[name] = replace(self[name], run=function)
            return function

        return register


def import_operator_modules(package_name: str, package_path: Iterable[str]) -> None:
    """Import every module of a package, so that their decorators fill a registry."""
    for module in pkgutil.iter_modules(package_path):
        importlib.import_module(f"{package_name}.{module.name}")
