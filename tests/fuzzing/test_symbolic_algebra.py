"""Symbolic dimensions behave as integers do, for every value of the symbols that passes the guards."""

import itertools
import operator

import numpy as np
from hypothesis import strategies as st

from fuzzing.dims import dim_expressions, evaluate_expression
from fuzzing.harness import fuzz
from nnjit.compiler.cpu.memory_planning import maximize_dim
from nnjit.ir import INT64, constant
from nnjit.ir.symbolic import (
    SymbolKind,
    SymbolScope,
    divide_exactly,
    floor_divide_provably,
    get_lower_bound,
    get_min_nonzero,
    get_upper_bound,
    is_provably_equal,
    max_dim,
)
from support.native import create_model
from support.symbolic import evaluate_dim

SIZES = [0, 1, 2, 3, 5, 16, 37]
hint_sets = st.tuples(*[st.sampled_from(SIZES)] * 3)
comparisons = st.tuples(st.sampled_from([operator.eq, operator.ge, operator.lt]), dim_expressions, dim_expressions)


class Symbols:
    def __init__(self, hints=(0, 0, 0)):
        self.scope = SymbolScope()
        self.symbols = [self.scope.create_symbol(SymbolKind.INPUT, 7 + 2 * n, hint) for n, hint in enumerate(hints)]

    def evaluate(self, expression):
        return evaluate_expression(expression, [symbol.dim for symbol in self.symbols])

    def iterate_valid_sizes(self):
        """Yield each combination of sizes that passes the guards, with a function that evaluates a Dim for it."""
        for sizes in itertools.product(SIZES, repeat=3):
            values = dict(zip(self.symbols, sizes, strict=True))
            if all(evaluate_dim(guard, values) >= 0 for guard in self.scope.guards):
                yield sizes, lambda dim, values=values: evaluate_dim(dim, values)


@fuzz(150, False, expression=dim_expressions)
def test_arithmetic_is_exact_and_bounds_are_sound(expression):
    symbols = Symbols()
    dim = symbols.evaluate(expression)
    low, high, min_nonzero = get_lower_bound(dim), get_upper_bound(dim), get_min_nonzero(max_dim(dim, 0))
    assert not symbols.scope.guards
    for sizes, evaluate in symbols.iterate_valid_sizes():
        expected = evaluate_expression(expression, sizes)
        assert low <= evaluate(dim) == expected <= high
        assert expected <= 0 or expected >= min_nonzero


@fuzz(150, False, hints=hint_sets, decisions=st.lists(comparisons, min_size=1, max_size=4), expression=dim_expressions)
def test_guards_admit_the_hints_and_only_sizes_with_the_same_decisions(hints, decisions, expression):
    symbols = Symbols(hints)
    outcomes = [compare(symbols.evaluate(a), symbols.evaluate(b)) for compare, a, b in decisions]
    dim = symbols.evaluate(expression)
    simplified, low, high = symbols.scope.simplify(dim), get_lower_bound(dim), get_upper_bound(dim)
    valid_sizes = dict(symbols.iterate_valid_sizes())
    assert hints in valid_sizes
    for sizes, evaluate in valid_sizes.items():
        assert outcomes == [f(evaluate_expression(a, sizes), evaluate_expression(b, sizes)) for f, a, b in decisions]
        assert low <= evaluate(dim) == evaluate(simplified) == evaluate_expression(expression, sizes) <= high


@fuzz(100, False, first=dim_expressions, second=dim_expressions, third=dim_expressions)
def test_proved_quotients_and_equalities_hold(first, second, third):
    symbols = Symbols()
    a, divisor, remainder = symbols.evaluate(first), max_dim(symbols.evaluate(second), 1), symbols.evaluate(third)
    dividend = a * divisor + remainder
    exact, floor = divide_exactly(dividend, divisor), floor_divide_provably(dividend, divisor)
    are_equal = is_provably_equal(a, remainder)
    for _, evaluate in symbols.iterate_valid_sizes():
        assert exact is None or evaluate(exact) * evaluate(divisor) == evaluate(dividend)
        assert floor is None or evaluate(floor) == evaluate(dividend) // evaluate(divisor)
        assert not are_equal or evaluate(a) == evaluate(remainder)


@fuzz(100, False, expression=dim_expressions)
def test_the_maximum_over_a_loop_index_bounds_every_iteration(expression):
    scope = SymbolScope()
    a, b = (scope.create_symbol(SymbolKind.INPUT, 9) for _ in range(2))
    index = scope.create_symbol(SymbolKind.PLAN, 0, low=0, high=b.dim)
    size = evaluate_expression(expression, [a.dim, b.dim, index.dim])
    if all(get_lower_bound(atom.dim) >= 0 for atom in scope.atoms):  # as `maximize_dim` requires
        maximum = maximize_dim(scope, size)
        for x, y, z in itertools.product(SIZES, repeat=3):
            assert z > y or evaluate_dim(size, {a: x, b: y, index: z}) <= evaluate_dim(maximum, {a: x, b: y})


@fuzz(25, False, expressions=st.lists(dim_expressions, min_size=1, max_size=8))
def test_a_plan_computes_dimensions_as_python_does(expressions):
    def list_values(sizes):
        return [evaluate_expression(expression, sizes) for expression in expressions]

    example = np.zeros((2, 3, 5), np.int8)
    model = create_model(lambda x: [constant(list_values(x.shape), INT64)], example, dynamic_axes=range(3))
    compiled = model.compile(threads=1)
    for sizes in itertools.product([3, 0, 1, 37], repeat=3):
        assert compiled.run(np.zeros(sizes, np.int8))[0].tolist() == list_values(sizes)
