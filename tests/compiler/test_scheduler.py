"""Which rows the scheduler computes where, and in what memory. A stencil without code is the only lowering."""

import itertools
from collections import Counter

import pytest

from nnjit.compiler.cpu import plan_ir, tiling
from nnjit.compiler.cpu.kernels.indexing.memcpy import MoveUpKernel
from nnjit.compiler.cpu.lowering import OpLowering, Step
from nnjit.compiler.cpu.memref import Buffer, BufferKind, allocate_temporary, make_contiguous_ref
from nnjit.compiler.cpu.scheduling import Scheduler
from nnjit.ir import UINT8, TensorType, placeholder
from nnjit.ir.symbolic import SymbolKind, SymbolScope, max_dim
from support.symbolic import evaluate_dim

ROW_BYTES = 16 << 10


class Stencil(OpLowering, plan_ir.Kernel):
    """Row i of the result is computed from `extent` rows of the operand, from row `stride * i`."""

    def __init__(self, shape, extent, stride, alignment):
        super().__init__(placeholder(TensorType(UINT8, shape)), None)
        self.split_axes, self.extent, self.stride, self.alignment = (0, 1), extent, stride, alignment

    def get_slice_alignment(self, axis):
        return self.alignment if axis == 1 else 1

    def slice_operands(self, operands, axis, start, count):
        stride, extent = (self.stride, self.extent) if axis else (1, 1)
        return [operands[0].slice(axis, start * stride, (count - 1) * stride + extent)]

    def emit(self, plan, result, operands):
        plan.call(self, [result, *operands])


class Pipeline:
    """A scheduled chain of stencils. A size of None is symbolic."""

    def __init__(self, stencils, batch_size=1, height=None, thread_count=1, row_bytes=ROW_BYTES):
        self.plan, self.row_bytes = plan_ir.PlanBuilder(scope := SymbolScope()), row_bytes
        scope.is_tracing = False
        self.symbol = scope.create_symbol(SymbolKind.INPUT, 256 if height is None else 1)
        batch_size, height = (self.symbol.dim if size is None else size for size in (batch_size, height))
        self.input = ref = self._create_external_ref((batch_size, height, 1, row_bytes))
        self.stencils = []
        for index, (extent, stride, alignment) in enumerate(stencils, 1):
            shape = batch_size, max_dim((ref.shape[1] - extent) // stride + 1, 0), 1, row_bytes
            self.stencils.append(Stencil(shape, extent, stride, alignment))
            is_last = index == len(stencils)
            result = self._create_external_ref(shape) if is_last else allocate_temporary(TensorType(UINT8, shape))
            self.plan.append(Step(self.stencils[-1], result, [ref], (), "stencil"))
            ref = result
        self.output = ref
        Scheduler(self.plan, thread_count).schedule(self.plan.nodes)

    def _create_external_ref(self, shape):
        type = TensorType(UINT8, shape)
        return make_contiguous_ref(Buffer(type.nbytes, BufferKind.EXTERNAL), type)

    def list_nodes(self, node_class):
        return [node for node in plan_ir.walk_nodes(self.plan.nodes) if isinstance(node, node_class)]


class Simulation:
    """Runs a pipeline on rows that hold their own identity: the number of stencils applied, an image and a row."""

    def __init__(self, pipeline, size=0, weights=(1, 1, 1)):
        self._weights = weights
        self._pipeline, self._values, self._task = pipeline, {pipeline.symbol: size}, None
        self.rows = {(pipeline.input.buffer, n): (0, *row) for n, row in enumerate(self.list_rows(pipeline.input))}
        self.output_writers, self.computed_rows, self.buffer_bytes = [], Counter(), {}
        self._run(pipeline.plan.nodes)

    def list_rows(self, ref):
        return list(itertools.product(*(range(self._evaluate(size)) for size in ref.shape[:2])))

    def _evaluate(self, dim):
        return evaluate_dim(dim, self._values)

    def _locate_row(self, ref, image, row):
        offset, nbytes = self._evaluate(ref.offset + image * ref.strides[0] + row * ref.strides[1]), ref.buffer.nbytes
        assert 0 <= offset <= self._evaluate(nbytes) - self._pipeline.row_bytes
        if ref.buffer.is_temporary:
            self.buffer_bytes[ref.buffer] = self._evaluate(nbytes)
        return ref.buffer, offset // self._pipeline.row_bytes

    def _run(self, nodes):
        for node in nodes:
            match node:
                case plan_ir.Assign(symbol, value):
                    self._values[symbol] = self._evaluate(value)
                case plan_ir.Split(symbol, size, task_index, task_count):
                    part, total = (sum(self._weights[: self._evaluate(x)]) for x in (task_index, task_count))
                    self._values[symbol] = (self._evaluate(size) * part + total // 2) // total
                case plan_ir.If(condition, if_true, if_false):
                    self._run(if_true if self._evaluate(condition) >= 0 else if_false)
                case plan_ir.Loop([phi], condition, body):
                    self._values[phi.symbol] = self._evaluate(phi.first)
                    while self._evaluate(condition) >= 0:
                        self._run(body)
                        self._values[phi.symbol] = self._evaluate(phi.second)
                case plan_ir.ParallelRegion(symbol, task_count, body):
                    before, written = self.rows, {}
                    for task in range(self._evaluate(task_count)):  # no task sees what another writes
                        self._values[symbol], self._task, self.rows = task, task, dict(before)
                        self._run(body)
                        written |= dict(self.rows.items() - before.items())
                    self.rows, self._task = before | written, None
                case plan_ir.Call(MoveUpKernel(), [top, distance, nbytes]):
                    distance, count = (self._evaluate(x) // self._pipeline.row_bytes for x in (distance, nbytes))
                    self.rows |= {(top.buffer, n): self.rows.get((top.buffer, n + distance)) for n in range(count)}
                case plan_ir.Call(stencil, [result, operand]):
                    self._apply_stencil(stencil, result, operand)

    def _apply_stencil(self, stencil, result, operand):
        for image, row in self.list_rows(result):
            window = [
                self.rows[self._locate_row(operand, image, row * stencil.stride + n)] for n in range(stencil.extent)
            ]
            depth, first_image, first_row = window[0]
            assert window == [(depth, first_image, first_row + n) for n in range(stencil.extent)]
            assert depth == self._pipeline.stencils.index(stencil) and first_row % stencil.stride == 0
            identity = depth + 1, first_image, first_row // stencil.stride
            assert row or identity[2] % stencil.alignment == 0
            self.rows[self._locate_row(result, image, row)] = identity
            self.computed_rows[identity] += 1
            self.output_writers += [self._task] * (result.buffer is self._pipeline.output.buffer)

    def check_output(self):
        output, depth = self._pipeline.output, len(self._pipeline.stencils)
        expected = [(depth, *row) for row in self.list_rows(output)]
        assert [self.rows[output.buffer, n] for n in range(len(expected))] == expected
        assert len(self.output_writers) == len(expected)
        return self


CHAINS = [
    [(1, 1, 1), (3, 1, 1), (1, 1, 1)],
    [(3, 1, 1), (3, 2, 1), (5, 1, 1)],
    [(3, 1, 2), (2, 2, 1), (3, 1, 2)],
    [(1, 1, 1), (1, 3, 2), (4, 3, 1)],
]


@pytest.mark.parametrize("thread_count", [1, 2, 3])
@pytest.mark.parametrize("chain", CHAINS)
def test_one_schedule_computes_every_row_from_the_right_rows(chain, thread_count):
    pipeline = Pipeline(chain, thread_count=thread_count)
    assert pipeline.list_nodes(plan_ir.Loop)
    for height in [*range(20), 63, 64, 150]:
        for weights in [(1, 1, 1), (2, 1, 1), (2, 1, 2)][:thread_count]:
            Simulation(pipeline, height, weights).check_output()


@pytest.mark.parametrize("chain", CHAINS)
def test_line_buffers_stay_small_and_one_thread_computes_no_row_twice(chain):
    for height in (200, 1000):
        simulation = Simulation(Pipeline(chain, height=height)).check_output()
        assert sum(simulation.buffer_bytes.values()) < 2 * tiling.TILE_BYTES
        assert set(simulation.computed_rows.values()) == {1}


@pytest.mark.parametrize("thread_count", [2, 3])
def test_threads_get_equal_shares_in_one_region(thread_count):
    pipeline = Pipeline(CHAINS[0], height=302, thread_count=thread_count)
    assert len(pipeline.list_nodes(plan_ir.ParallelRegion)) == 1
    shares = Counter(Simulation(pipeline).check_output().output_writers)
    assert shares == dict.fromkeys(range(thread_count), 300 // thread_count)


def test_threads_synchronise_only_where_one_reads_the_rows_of_another(monkeypatch):
    monkeypatch.setattr(tiling, "LARGE_BYTES", 2**40)
    pipeline = Pipeline([(1, 1, 1), (1, 1, 1), (3, 1, 1), (1, 1, 1)], height=20, thread_count=2)
    assert len(pipeline.list_nodes(plan_ir.ParallelRegion)) == 2
    Simulation(pipeline).check_output()


@pytest.mark.parametrize(("height", "is_tiled"), [(24, False), (300, True)])
def test_threads_compute_rows_twice_only_if_that_saves_enough_memory_traffic(height, is_tiled):
    simulation = Simulation(Pipeline([(1, 1, 1), (7, 1, 1)], height=height, thread_count=3)).check_output()
    assert max(simulation.computed_rows.values()) == 1 + is_tiled


@pytest.mark.parametrize(("step_count", "row_bytes", "expected"), [(60, 2048, 8), (4, 32768, 16)])
def test_many_short_steps_use_fewer_threads_than_a_few_long_ones(step_count, row_bytes, expected):
    pipeline = Pipeline([(1, 1, 1)] * step_count, height=64, thread_count=16, row_bytes=row_bytes)
    assert max(region.task_count for region in pipeline.list_nodes(plan_ir.ParallelRegion)) == expected


def test_little_work_stays_on_one_thread():
    assert not Pipeline(CHAINS[0], height=9, thread_count=3, row_bytes=64).list_nodes(plan_ir.ParallelRegion)
    dynamic = Pipeline(CHAINS[0], thread_count=3, row_bytes=64)
    assert [len(set(Simulation(dynamic, height).check_output().output_writers)) for height in (9, 999)] == [1, 3]


@pytest.mark.parametrize("batch_size", [0, 1, 7, 50])
def test_a_batch_runs_a_few_images_at_a_time(batch_size):
    simulation = Simulation(Pipeline(CHAINS[0], batch_size=None, height=5), batch_size).check_output()
    assert sum(simulation.buffer_bytes.values()) <= tiling.TILE_BYTES
