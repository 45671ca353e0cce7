"""Random integer expressions, which are evaluated on plain integers and on symbolic dimensions alike."""

import operator

from hypothesis import strategies as st

from nnjit.ir.symbolic import max_dim, min_dim

SYMBOL_NAMES = "abc"
_OPERATIONS = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "min": min_dim,
    "max": max_dim,
    "//": lambda a, b: a // max_dim(b, 1),
    "%": lambda a, b: a % max_dim(b, 1),
}

dim_expressions = st.recursive(
    st.sampled_from([*SYMBOL_NAMES * 4, 1, 2, 3, 4, 6, 16, 0, -1, -5]),
    lambda operands: st.tuples(st.sampled_from(list(_OPERATIONS)), operands, operands),
    max_leaves=8,
)
"""Each is a number, a name, or an operation with its two operands."""


def evaluate_expression(expression, arguments):
    """`arguments` has a Dim for each of SYMBOL_NAMES."""
    match expression:
        case (operation, a, b):
            return _OPERATIONS[operation](evaluate_expression(a, arguments), evaluate_expression(b, arguments))
        case str():
            return arguments[SYMBOL_NAMES.index(expression)]
    return expression
