"""From a graph to an artifact."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from nnjit.artifact.artifact import Artifact, TensorUse
from nnjit.artifact.target import Target
from nnjit.artifact.weights import WeightStore
from nnjit.compiler.cpu import kernels  # noqa: F401 - registers the lowerings
from nnjit.compiler.cpu.bufferization import Bufferizer
from nnjit.compiler.cpu.constants import ConstantPool
from nnjit.compiler.cpu.encoding import PlanEncoder
from nnjit.compiler.cpu.lowering import LoweringContext, Step
from nnjit.compiler.cpu.memory_planning import MemoryPlanner, require_within_limit
from nnjit.compiler.cpu.memref import Buffer, BufferKind, MemRef, make_contiguous_ref
from nnjit.compiler.cpu.plan_ir import Kernel, PlanBuilder, Reserve, walk_nodes
from nnjit.compiler.cpu.profiling import StepProfiler
from nnjit.compiler.cpu.scheduling import Scheduler
from nnjit.compiler.llvm.isa import select_isa
from nnjit.compiler.llvm.kernel_cache import KernelCompiler
from nnjit.compiler.options import DEFAULT_OPTIONS, CompileOptions
from nnjit.compiler.passes import PassContext, optimize_graph
from nnjit.ir import Dim, Graph, Value
from nnjit.ir.symbolic import Symbol, SymbolKind, SymbolScope, estimate_dim, find_symbols, get_hint
from nnjit.jit.cache import Cache
from nnjit.support import limits
from nnjit.support.errors import LimitError
from nnjit.support.locks import COMPILE_LOCK


@dataclass
class CompileRequest:
    """A graph with what it is compiled in the context of. The defaults suit a graph without symbols or state."""

    graph: Graph
    scope: SymbolScope = field(default_factory=SymbolScope)
    updated_inputs: Sequence[int] = ()  # the graph's last outputs are the new contents of these inputs
    weights: WeightStore = field(default_factory=lambda: WeightStore(Cache(None), ""))
    cache: Cache = field(default_factory=lambda: Cache(None))
    describe_origin: Callable[[int], str] = "operator {}".format


def compile_graph(graph: Graph | CompileRequest, target: Target, options: CompileOptions = DEFAULT_OPTIONS) -> Artifact:
    """Compile for any target, on any host."""
    return Compilation(graph if isinstance(graph, CompileRequest) else CompileRequest(graph), target, options).artifact


class Compilation:
    """Runs the stages of the compiler, and keeps their results for reports."""

    def __init__(self, request: CompileRequest, target: Target, options: CompileOptions) -> None:
        self._request, self._scope, self._options = request, request.scope, options
        self._scope.is_tracing = False
        isa, constants = select_isa(target), ConstantPool(request.weights)
        weight_count = sum(estimate_dim(x.size) for x in request.graph.use_counts if x.is_constant)
        self._context = LoweringContext(isa, constants, request.weights, options.is_relaxed, weight_count)
        self.profiler = StepProfiler() if options.is_profiled else None
        with COMPILE_LOCK, KernelCompiler[Kernel](target, request.cache) as kernel_compiler:
            self._plan = PlanBuilder(self._scope, kernel_compiler.request)
            self.graph = optimize_graph(request.graph, PassContext(isa, request.weights, options.is_relaxed))
            inputs, outputs, in_place_outputs = self._bufferize()
            self._check_tensor_limits(inputs)
            scheduler = Scheduler(self._plan, 1 if options.is_profiled else options.thread_count, self.profiler)
            scheduler.schedule(self._plan.nodes)
            planner = MemoryPlanner(self._scope, scheduler.use_counts, options.isolates_buffers)
            self.arenas = planner.plan(self._plan.nodes, [ref for ref, is_owned_by_plan in outputs if is_owned_by_plan])
            segments = constants.finish(planner.timeline.lifetimes, options.isolates_buffers)
            segment_symbols = {segment: self._plan.create_symbol() for segment in segments}
            for buffer, (segment, offset, _) in constants.locations.items():
                buffer.address = segment_symbols[segment].dim + offset
            self.encoder = PlanEncoder(self._scope, list(segment_symbols.values()), self.arenas)
            self.encoder.encode(self._plan.nodes, inputs, outputs, self._address_symbols)
            if self.profiler:
                self.step_shapes = {
                    x: list(map(self.encoder.encode_dim, x.shape)) for x in self.profiler.counters.values()
                }
                self.arena_sizes = [self.encoder.encode_dim(arena.nbytes) for arena in self.arenas]
            code, kernel_offsets = kernel_compiler.link()
        words = self.encoder.finish(kernel_offsets, scheduler.thread_count)
        input_uses, output_uses = self._describe_uses(planner, inputs, [ref for ref, _ in outputs], in_place_outputs)
        self.artifact = Artifact(
            target, code, words, segments, input_uses, output_uses, self.encoder.assertions, self.encoder.loops
        )

    def _bufferize(self) -> tuple[list[MemRef], list[tuple[MemRef, bool]], dict[Buffer, Buffer]]:
        """Return the inputs, the outputs with whether the plan owns each, and `Bufferizer.in_place_outputs`."""
        graph, updated_inputs = self.graph, self._request.updated_inputs
        self._address_symbols: list[Symbol] = []

        def create_external_ref(value: Value) -> MemRef:
            self._address_symbols.append(address := self._plan.create_symbol())
            return make_contiguous_ref(Buffer(value.type.nbytes, BufferKind.EXTERNAL, address.dim), value.type)

        inputs = list(map(create_external_ref, graph.inputs))
        results = graph.outputs[: len(graph.outputs) - len(updated_inputs)]
        destinations = [
            None
            if any(symbol.kind is SymbolKind.DATA for symbol in find_symbols(value.shape))
            else create_external_ref(value)
            for value in results
        ]
        all_destinations = [*destinations, *[None] * len(updated_inputs)]
        donated_inputs = [graph.inputs[index] for index in updated_inputs]
        bufferizer = Bufferizer(graph, self._context, self._plan, inputs, all_destinations, donated_inputs)
        outputs = []
        for value, destination in zip(results, destinations, strict=True):
            if destination:
                bufferizer.move(value, destination)
            outputs.append((destination or bufferizer.get_temporary_ref(value), destination is None))
        bufferizer.overwrite_all(graph.outputs[len(results) :], [inputs[index] for index in updated_inputs])
        return inputs, outputs, bufferizer.in_place_outputs

    def _check_tensor_limits(self, inputs: Sequence[MemRef]) -> None:
        """Only a tensor that exists in memory counts."""
        checked_sizes: set[Dim] = set()

        def check_size(nbytes: Dim, shape: Sequence[Dim]) -> None:
            if nbytes not in checked_sizes:
                checked_sizes.add(nbytes)
                require_within_limit(
                    self._scope, limits.TENSOR_BYTES, nbytes, f"a tensor of shape {list(map(get_hint, shape))}"
                )

        for ref in inputs:
            check_size(ref.buffer.nbytes, ref.shape)
        for node in walk_nodes(self._plan.nodes):
            if isinstance(node, Reserve):
                check_size(node.nbytes, [node.nbytes])
            elif isinstance(node, Step):
                try:
                    for ref in (node.result, *node.further_results):
                        check_size(ref.buffer.nbytes, ref.shape)
                except LimitError as error:
                    raise (
                        error.add_context(self._request.describe_origin(node.origins[-1])) if node.origins else error
                    ) from None

    def _describe_uses(
        self,
        planner: MemoryPlanner,
        inputs: Sequence[MemRef],
        outputs: Sequence[MemRef],
        in_place_outputs: dict[Buffer, Buffer],
    ) -> tuple[list[TensorUse], list[TensorUse]]:
        lifetimes, input_indices = planner.timeline.lifetimes, {ref.buffer: index for index, ref in enumerate(inputs)}
        input_uses = [
            TensorUse(ref.dtype, lifetimes[ref.buffer].last if ref.buffer in lifetimes else -1) for ref in inputs
        ]
        output_uses = []
        for ref in outputs:
            first_write = lifetimes[ref.buffer].first if ref.buffer in lifetimes and not ref.buffer.is_temporary else -1
            # A failed run must not have overwritten an input.
            time = first_write if first_write > planner.last_failure_time else -1
            updated_input = input_indices.get(in_place_outputs.get(ref.buffer, ref.buffer))
            output_uses.append(TensorUse(ref.dtype, time, updated_input))
        return input_uses, output_uses
