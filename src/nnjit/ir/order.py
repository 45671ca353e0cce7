"""Ordering of directed acyclic graphs."""

from collections.abc import Callable, Iterable


def topological_sort[T](roots: Iterable[T], get_operands: Callable[[T], Iterable[T]]) -> list[T]:
    """Return the roots and their dependencies, operands first. Iterative, since graphs can be very deep."""
    order: list[T] = []
    visited: set[T] = set()
    for root in roots:
        if root in visited:
            continue
        visited.add(root)
        path = [(root, iter(get_operands(root)))]
        while path:
            node, pending = path[-1]
            for operand in pending:
                if operand not in visited:
                    visited.add(operand)
                    path.append((operand, iter(get_operands(operand))))
                    break
            else:
                order.append(node)
                path.pop()
    return order
