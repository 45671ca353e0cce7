"""Random programs whose operators are functions of values, so that one program can be traced for any sizes."""

import contextlib
from dataclasses import dataclass

import numpy as np

import nnjit
from nnjit.compiler.tracing import Trace, TraceContext
from nnjit.ir import FLOAT32, INT32, Graph, TensorType, Value, constant, placeholder
from nnjit.ir.program import Operator, Program, TensorInfo
from nnjit.ir.symbolic import SymbolKind, is_static
from support import assert_same

CONTROL_LENGTH = 4


@dataclass(frozen=True)
class ProgramCase:
    program: Program
    input_sets: list  # the arguments of each run
    graph: Graph  # only to print the case

    def __str__(self):
        runs = [[x.shape if x.ndim != 1 else x[:CONTROL_LENGTH].tolist() for x in xs] for xs in self.input_sets]
        return f"{self.graph}\non inputs like {runs}"

    def _repr_pretty_(self, printer, _):
        printer.text(str(self))

    def compile(self, thread_count=1, backend="native"):
        return nnjit.Model(self.program).compile(thread_count, backend)

    def check(self, thread_count=1):
        """Run one compiled model on each set of inputs. Results must equal the reference's, and so must failures."""
        native, reference = self.compile(thread_count), self.compile(backend="reference")
        for inputs in self.input_sets:
            expected, results = (try_run(compiled, inputs) for compiled in (reference, native))
            assert (results is None) == (expected is None), f"the reference gives {expected}"
            assert_same(results or (), expected or (), tolerance=0)


def try_run(compiled, inputs):
    """Return None if the model rejects the inputs."""
    with contextlib.suppress(nnjit.InputError):
        return compiled.run(*inputs)


class ProgramBuilder:
    """Lowers each operator as it is added, so that later choices can depend on the types of its results."""

    def __init__(self, sampler, parent=None):
        self.sampler, self.depth = sampler, parent.depth + 1 if parent else 0
        self.context = parent.context if parent else TraceContext({}, predicts_sizes=True)
        self.earlier_values = []  # values that a later layer may read again
        self.control = None  # a few small int32, which differ in each run: conditions, trip counts and indices
        self._trace, self._tensors, self._operators = Trace(self.context), [], []
        self._indices, self._inputs, self._input_generators = {}, {}, []
        self._sizes_by_dim = {}

    def create_dynamic_size(self, sizes):
        """Return a size of an input that has one of `sizes` in each run."""
        dim = self.context.scope.create_symbol(SymbolKind.INPUT, max(sizes), max(*sizes, 2)).dim
        self._sizes_by_dim[dim] = sizes
        return dim

    def is_input_size(self, dim):
        return is_static(dim) or dim in self._sizes_by_dim

    def add_parameter(self, dtype, shape):
        value = placeholder(TensorType(np.dtype(dtype), tuple(shape)))
        self._inputs[value] = self._add_tensor(value)
        return value

    def add_input(self, dtype, shape, generate=None):
        """`generate` takes a shape, and returns the array for one run."""
        self._input_generators.append(generate or (lambda shape: self.generate_data(shape, dtype)))
        return self.add_parameter(dtype, shape)

    def add_control_input(self):
        self.control = self.add_input(
            INT32, [CONTROL_LENGTH], lambda shape: self.sampler.generate_integers(shape, INT32, 0, 3)
        )

    def add_operand(self, array):
        """Return a constant, or sometimes an input that has the same contents in each run."""
        if self.depth or not self.sampler.draw_flag(0.25):
            return constant(array)
        return self.add_input(array.dtype, array.shape, lambda _: array)

    def generate_data(self, shape, dtype):
        """Floats are small whole numbers, so that their sums are exact in any order."""
        sampler = self.sampler
        if dtype == FLOAT32:
            return sampler.generate_integers(shape, "int8", -8, 8).astype(FLOAT32)
        has_edge_cases = sampler.generate_reals(0, 1) < 0.2
        return sampler.generate_edge_cases(shape, dtype) if has_edge_cases else sampler.generate_integers(shape, dtype)

    def apply(self, function, *arguments):
        """Add an operator that returns `function(*arguments)`. It must capture no symbolic size and no variable."""
        return self.add_operator(lambda _, *operands: [function(*operands)], arguments)[0]

    def add_operator(self, function, arguments, result_count=1, run=None, has_state=False):
        """`function` takes a tracer and the arguments, and returns a list. `run` is the operator's host fallback."""
        positions = [n for n, x in enumerate(arguments) if isinstance(x, Value) and x in self._indices]

        def lower(tracer, inputs):
            replacements = dict(zip(positions, inputs, strict=True))
            return function(tracer, *(replacements.get(n, x) for n, x in enumerate(arguments)))

        inputs = tuple(self._indices[arguments[n]] for n in positions)
        outputs = tuple(range(len(self._tensors), len(self._tensors) + result_count))
        self._operators.append(
            operator := Operator("TEST", len(self._operators), inputs, outputs, lower, run, has_state)
        )
        results = self._trace.lower(operator, [arguments[n] for n in positions])
        for result in results:
            self._add_tensor(result)
        return results

    def get_tensor(self, value):
        """Return `value` as a tensor of the program, which a constant is not yet."""
        return value if value in self._indices else self.apply(lambda: value)

    def finish_program(self, outputs):
        indices = tuple(self._indices[self.get_tensor(x)] for x in outputs)
        return Program(self._tensors, self._operators, tuple(self._inputs.values()), indices)

    def finish_case(self, outputs, run_count=1):
        input_sets = [
            [
                generate(tuple(size if is_static(size) else self._sizes_by_dim[size][run] for size in value.shape))
                for value, generate in zip(self._inputs, self._input_generators, strict=True)
            ]
            for run in range(run_count)
        ]
        self.context.scope.is_tracing = False
        graph = Graph((*self._inputs, *self.context.state_inputs.values()), tuple(outputs), tuple(self._trace.effects))
        return ProgramCase(self.finish_program(outputs), input_sets, graph)

    def _add_tensor(self, value):
        shape = tuple(size if is_static(size) else None for size in value.shape)
        self._tensors.append(TensorInfo(f"t{len(self._tensors)}", value.dtype, shape))
        self._indices[value] = len(self._tensors) - 1
        return self._indices[value]
