"""Resource variables. LiteRT gives a delegate no access to its own, so the delegate stores them itself."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field

from nnjit.litert import host, host_graph
from nnjit.litert.host_options import read_options
from nnjit.runtime.state import State
from nnjit.support.errors import UnsupportedError
from nnjit.tflite.records import OperatorRecord

VariableName = tuple[str, str]
NodeTable = Mapping[int, tuple[OperatorRecord, int | None]]

VARIABLE_OPERATORS = frozenset(["VAR_HANDLE", "READ_VARIABLE", "ASSIGN_VARIABLE"])
_store_ids = itertools.count(1)


@dataclass
class VariableStore:
    """The values of one subgraph's variables. The first partition to be compiled creates `state`."""

    store_id: int = field(default_factory=lambda: next(_store_ids))
    state: State | None = None


def get_variable_store(context: int, handle: int, stores: dict[int, VariableStore]) -> VariableStore:
    """Return the store of subgraph `context`. It must survive a resize that makes LiteRT reapply its delegates.

    A new interpreter may reuse a freed one's address, so the store's id is kept in an unused field of tensor `handle`.
    """
    tensor = host.get_tensor(context, handle)
    if context not in stores or stores[context].store_id != tensor.allocation:
        stores[context] = VariableStore()
        tensor.allocation = stores[context].store_id
    return stores[context]


def find_handles(nodes: NodeTable) -> dict[int, VariableName]:
    """Return the variable that each VAR_HANDLE output refers to, by tensor index."""
    names = {}
    for record, address in nodes.values():
        if record.name == "VAR_HANDLE" and not record.is_custom:
            options = read_options(record.name, address)
            names.update(dict.fromkeys(record.outputs, (options.container, options.shared_name)))
    return names


def find_initializers(nodes: NodeTable) -> list[int]:
    """Return the indices of the subgraphs that CALL_ONCE runs."""
    calls = [address for record, address in nodes.values() if record.name == "CALL_ONCE" and not record.is_custom]
    return list(dict.fromkeys(read_options("CALL_ONCE", address).init_subgraph_index for address in calls))


def find_exclusive_variables(context: int, subgraphs: Mapping[int, int]) -> list[VariableName]:
    """Return the variables of subgraph `context` and its initializers. Raise if another subgraph can access one."""
    nodes = {other: host_graph.read_nodes(other, include_replaced=True) for other in subgraphs.values()}
    initializers = {subgraphs.get(index, context) for index in find_initializers(nodes[context])}
    if context in initializers:
        raise UnsupportedError("CALL_ONCE: init_subgraph_index is out of range or refers to the calling subgraph")
    names: list[VariableName] = []
    for owner in [other for other in nodes if other == context or other in initializers]:
        handle_names = find_handles(nodes[owner])
        used_handles = [
            record.inputs[:1]
            for record, _ in nodes[owner].values()
            if record.name in VARIABLE_OPERATORS - {"VAR_HANDLE"}
        ]
        if not handle_names.keys() >= set(
            itertools.chain(*used_handles)
        ) or handle_names.keys() & host_graph.read_outputs(owner):
            raise UnsupportedError("a variable handle is passed between subgraphs")
        names += handle_names.values()
    for other in nodes.keys() - initializers - {context}:
        if not set(names).isdisjoint(find_handles(nodes[other]).values()):
            raise UnsupportedError("another subgraph uses the same variables")
    return list(dict.fromkeys(names))
