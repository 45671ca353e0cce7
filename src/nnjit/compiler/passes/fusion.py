"""Merges chains of elementwise primitives into one, and that into its *anchor*: a contraction or pool that feeds it.

A short one may instead merge into a reduction that reads it.
"""

from collections.abc import Sequence
from functools import lru_cache

from nnjit.compiler.passes.manager import PassContext
from nnjit.compiler.passes.specialize import specialize
from nnjit.compiler.passes.sum_bounds import SumBounds
from nnjit.compiler.passes.value_bounds import ValueBounds
from nnjit.ir import FLOAT32, INT32, Elementwise, Expr, Graph, Value, argument, broadcast_shapes
from nnjit.prims.contractions import Contraction
from nnjit.prims.lowered import Fused, FusedReduce, IndexMap, count_moved_operands
from nnjit.prims.reductions import Reduce, WindowReduce
from nnjit.prims.views import are_same_shape, reshape_to_rank_4

_MAX_OPERANDS = 24
_MAX_MEMBERS = 96
_MAX_REMATERIALIZED = 4
_MAX_PROLOGUE_OPERANDS, _MAX_PROLOGUE_NODES = 2, 6
_PROLOGUE_OPS = frozenset(["argument", "literal", "add", "sub", "mul", "neg", "abs"])


def rematerialize_widening(graph: Graph, context: PassContext) -> Graph:
    """Copy a short widening computation for each elementwise reader, so that only the narrow tensor is stored."""

    def rule(value: Value, operands: tuple[Value, ...]) -> Value | None:
        if not isinstance(value.primitive, Elementwise):
            return None
        shared = [new for old, new in zip(value.operands, operands, strict=True) if graph.use_counts[old] > 1]
        copies_by_operand = {
            x: copy
            for x in shared
            if x.dtype.itemsize >= 4 and (copy := _copy_widening(x, _MAX_REMATERIALIZED)) is not None
        }
        copies = tuple([copies_by_operand.get(x, x) for x in operands])
        return None if copies == operands else Value(value.primitive, copies, value.type)

    return graph.rewrite(rule)


def _copy_widening(value: Value, max_length: int) -> Value | None:
    """Copy a chain of unary primitives that starts from an 8-bit tensor."""
    if value.is_constant or not isinstance(value.primitive, Elementwise) or len(value.operands) != 1 or not max_length:
        return None
    (x,) = value.operands
    source = x if x.dtype.itemsize == 1 else _copy_widening(x, max_length - 1)
    if source is None:
        return None
    copy = Value(value.primitive, (source,), value.type)
    copy.origins = value.origins
    return copy


def fuse_elementwise(graph: Graph, context: PassContext) -> Graph:
    groups, bounds = find_fusion_groups(graph), ValueBounds()
    replacements: dict[Value, Value] = {}
    for value in graph.values:
        if members := groups.get(value):
            result = _merge_group(members, replacements, bounds, context)
        elif members is None:
            result = Value(value.primitive, tuple([replacements.get(x, x) for x in value.operands]), value.type)
            bounds.infer(result)
        else:
            continue
        if not result.origins:
            result.origins = tuple(sorted({n for member in members or [value] for n in member.origins}))
        replacements[value] = result
    return graph.replace_roots(replacements)


def fuse_reduction_prologues(graph: Graph, context: PassContext) -> Graph:
    """Compute short float arithmetic inside the reduction that reads it, as in a variance or a dot product."""

    def rule(value: Value, operands: tuple[Value, ...]) -> Value | None:
        if not isinstance(reduce := value.primitive, Reduce):
            return None
        (terms,) = operands
        is_along_rows = value.rank == 4 and 3 in reduce.axes and are_same_shape(value.shape[:3], terms.shape[:3])
        is_along_columns = (len(reduce.axes) == 1 or reduce.axes == (1, 2)) and reduce.axes[-1] < value.rank - 1
        is_along_columns = is_along_columns and all(are_same_shape(x.shape, terms.shape) for x in terms.operands)
        if not is_along_rows and not is_along_columns:
            return None
        if not isinstance(terms.primitive, Elementwise) or graph.use_counts[value.operands[0]] > 1:
            return None
        expr, sources = terms.primitive.expr, terms.operands
        if len(sources) > _MAX_PROLOGUE_OPERANDS or any(x.dtype != FLOAT32 for x in (*sources, expr)):
            return None
        is_short = len(nodes := expr.list_nodes()) <= _MAX_PROLOGUE_NODES and {x.op for x in nodes} <= _PROLOGUE_OPS
        have_rows = all(are_same_shape(x.shape[:-1], terms.shape[:3]) or set(x.shape[:-1]) <= {1} for x in sources)
        if not is_short or (is_along_rows and not have_rows) or any(isinstance(x.primitive, IndexMap) for x in sources):
            return None
        result = Value(
            FusedReduce(reduce, expr), tuple(map(reshape_to_rank_4, sources)) if is_along_rows else sources, value.type
        )
        result.origins = tuple(sorted({*terms.origins, *value.origins}))
        return result

    return graph.rewrite(rule) if any(isinstance(value.primitive, Reduce) for value in graph.values) else graph


def _is_anchor(value: Value) -> bool:
    return isinstance(value.primitive, Contraction | WindowReduce)


def _is_interpolation(value: Value) -> bool:
    """An epilogue would need a copy of each operand that has an index map, so it is cheaper to store the result."""
    return sum(isinstance(x.primitive, IndexMap) for x in value.operands) > 1


def _find_rescaled_addends(graph: Graph) -> set[Value]:
    """Return the steps that rescale the 8-bit operands of a broadcast sum. As a whole, it has a cheaper linear form."""
    addends: set[Value] = set()
    for value in graph.values:
        is_sum = isinstance(value.primitive, Elementwise) and value.primitive.expr.op in ("add", "sub")
        if (
            is_sum
            and value.dtype == INT32
            and len(value.operands) == 2
            and any(x.shape != value.shape for x in value.operands)
        ):
            chains = list(map(_list_rescaling_steps, value.operands))
            addends.update(*chains if all(chains) else ())
    return addends


def _list_rescaling_steps(value: Value) -> list[Value]:
    """Return the int32 operations, with scalar constants, that compute `value` from an 8-bit tensor. Empty if none."""
    steps: list[Value] = []
    while value.dtype == INT32 and isinstance(value.primitive, Elementwise) and len(steps) < _MAX_REMATERIALIZED:
        variables = [x for x in value.operands if not (x.is_constant and x.size == 1)]
        if len(variables) != 1 or variables[0].is_constant:
            break
        steps.append(value)
        value = variables[0]
    return steps if value.dtype.itemsize == 1 else []


def find_fusion_groups(graph: Graph) -> dict[Value, list[Value]]:
    """Map the last value of each group to the members in order, and every other member to an empty list.

    A value joins the group of its users if they are all in one group, and none of them broadcasts it, unless it is one
    of `_find_rescaled_addends`.
    """
    groups: dict[Value, list[Value]] = {}
    user_groups: dict[Value, Value | None] = dict.fromkeys(graph.outputs)  # the one group of all users, or None
    operands: dict[Value, set[Value]] = {}
    anchored: set[Value] = set()
    epilogue_candidates: set[Value] = set()
    uses, rescaled_addends = graph.use_counts, _find_rescaled_addends(graph)
    for value in graph.values:
        is_elementwise = isinstance(value.primitive, Elementwise)
        if _is_anchor(value) or (
            is_elementwise and any(uses[x] == 1 for x in epilogue_candidates.intersection(value.operands))
        ):
            epilogue_candidates.add(value)
    for value in reversed(graph.values):
        root, is_anchor = user_groups.get(value), _is_anchor(value)
        if is_anchor or isinstance(value.primitive, Elementwise):
            if (
                root is None
                or (root.shape != value.shape and value not in rescaled_addends)
                or (value in epilogue_candidates and root in anchored)
                or (root in epilogue_candidates and _is_interpolation(value))
                or (
                    not is_anchor
                    and (len(groups[root]) >= _MAX_MEMBERS or len(operands[root].union(value.operands)) > _MAX_OPERANDS)
                )
            ):
                root = value
            groups.setdefault(value, [])
            groups[root].append(value)
            if is_anchor:
                anchored.add(root)
            else:
                operands[root] = operands.get(root, set()).union(value.operands) - {value}
        group = root if isinstance(value.primitive, Elementwise) else None
        for operand in value.operands:
            user_groups[operand] = group if user_groups.get(operand, group) is group else None
    return {root: members[::-1] for root, members in groups.items()}


def _merge_group(
    members: Sequence[Value], replacements: dict[Value, Value], bounds: ValueBounds, context: PassContext
) -> Value:
    anchor, root = next(filter(_is_anchor, members), None), members[-1]
    argument_indices: dict[Value, int] = {} if anchor is None else {anchor: 0}
    entry_indices: dict[Value, int] = {}
    entries: list[tuple[Expr, tuple[int, ...]]] = []
    for member in members:
        if isinstance(member.primitive, Elementwise):
            slots = [
                ~entry_indices[x] if x in entry_indices else argument_indices.setdefault(x, len(argument_indices))
                for x in member.operands
            ]
            entry_indices[member] = len(entries)
            entries.append((member.primitive.expr, tuple(slots)))
    expr = _compose(tuple(entries)) if entries else argument(0, root.dtype)
    inputs = [replacements.get(x, x) for x in argument_indices]
    anchor_inputs = tuple([replacements.get(x, x) for x in anchor.operands]) if anchor is not None else ()
    sums = None if anchor is None else SumBounds(anchor, list(map(bounds.get, anchor_inputs)))
    input_bounds = [None if x.is_constant else bounds.get(x) for x in inputs]
    expr, operands, result_bounds = specialize(expr, root.shape, inputs, input_bounds, sums, context)
    if anchor is not None:
        result = Value(Fused(anchor.primitive, len(anchor_inputs), expr), (*anchor_inputs, *operands[1:]), root.type)
    else:
        if not are_same_shape(broadcast_shapes(*[x.shape for x in operands]), root.shape):
            operands += [x for x in inputs if x not in operands]  # an unused operand determines the shape
        result = Value(Elementwise(expr), tuple(operands), root.type)
    is_max_pool = anchor is not None and not entries and count_moved_operands(anchor)
    bounds.set(result, bounds.get(anchor_inputs[0]) if is_max_pool else result_bounds)
    return result


@lru_cache(maxsize=2048)
def _compose(entries: tuple[tuple[Expr, tuple[int, ...]], ...]) -> Expr:
    """Each entry is an expression with a slot for each argument: an argument index of the result, or ~n for entry n."""
    results: list[Expr] = []
    for expr, slots in entries:
        arguments = {
            node.attribute: results[~slot] if (slot := slots[node.attribute]) < 0 else argument(slot, node.dtype)
            for node in expr.list_nodes()
            if node.op == "argument"
        }
        results.append(expr.substitute(arguments))
    return results[-1]
