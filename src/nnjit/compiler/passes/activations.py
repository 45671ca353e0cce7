"""Replaces float32 activations by approximations that are shorter than those of their parts."""

from nnjit import prims
from nnjit.compiler.llvm.isa.transcendental import exp_of_non_positive, silu
from nnjit.ir import FLOAT32, Expr


def shorten_activations(expr: Expr, has_fma: bool) -> Expr:
    if not any(node.op in ("exp", "logistic") and node.dtype == FLOAT32 for node in expr.list_nodes()):
        return expr
    return expr.transform(lambda node: _shorten_silu(_shorten_elu(node), has_fma) if node.dtype == FLOAT32 else node)


def _shorten_elu(node: Expr) -> Expr:
    """An ELU selects `exp(x) - 1` only for negative x. That cannot overflow, and the subtraction hides an underflow."""
    if node.op != "select" or node.operands[0] is not ((x := node.operands[2]) < 0):
        return node
    general, short = prims.exp(x) - 1, exp_of_non_positive(x) - 1
    return prims.select(x < 0, node.operands[1].transform(lambda inner: short if inner is general else inner), x)


def _shorten_silu(node: Expr, has_fma: bool) -> Expr:
    for gate, x in (node.operands, node.operands[::-1]) if node.op == "mul" else ():
        if gate.op == "logistic" and gate.operands[0] is x:
            return silu(x, has_fma)
    return node
