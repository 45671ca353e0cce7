"""Generates `NAME_run`."""

from collections.abc import Iterator
from contextlib import contextmanager

from nnjit.artifact.plan import Status
from nnjit.compiler.llvm.builder import Pointer, Vector
from nnjit.compiler.llvm.records import RecordPointer
from nnjit.compiler.runtime_library.interpreter import get_word_address
from nnjit.compiler.runtime_library.module import call, call_external, emit_return
from nnjit.export.codegen.lifecycle import emit_fork_check
from nnjit.export.codegen.module import LibraryContext, LibraryModule, ResultCode, index_table
from nnjit.export.codegen.shapes import emit_prepare
from nnjit.export.layout import StateInputRecord
from nnjit.prims import select


def define_functions(module: LibraryModule) -> None:
    _RunEmitter(module, module.define_method("run", "pp")).emit()


class _RunEmitter:
    def __init__(self, module: LibraryModule, context: LibraryContext) -> None:
        self._library, self._context, self._f = module.library, context, context.f
        self._inputs, self._outputs = context.f.parameters[1:]
        self._signature = signature = context.get_signature()
        self._input_count, self._output_count = signature.input_count.load(), signature.output_count.load()
        signature.has_results.store(context.f.constant(0))
        context.fail_if(self._inputs.is_null() & (self._input_count > 0), ResultCode.UNEXPECTED_NULL, "inputs is NULL")
        is_null = self._outputs.is_null() & (self._output_count > 0)
        context.fail_if(is_null, ResultCode.UNEXPECTED_NULL, "outputs is NULL")
        emit_prepare(context)
        self._run_context = context.get_run_context()

    def emit(self) -> None:
        f, context = self._f, self._context
        self._bind_inputs()
        self._bind_outputs()
        if self._library.variables:
            self._bind_state()
        if self._library.thread_count > 1:
            emit_fork_check(context, context.pool_size.load())
        status = call(f, "nnjit_run_with_timeout", self._run_context.base, context.loop_timeout.load())
        with f.if_then(~status.equal(int(Status.OK))):
            emit_return(f, call(f, "library.report_failure", context.base, status))
        self._copy_outputs()
        if self._library.variables:
            with self._loop_over_state() as (_, state_input, variable):
                variable.is_assigned.store(variable.is_assigned.load() | state_input.is_updated.load())
        self._signature.has_results.store(f.constant(1))
        emit_return(f, ResultCode.NO_ERROR)

    def _set_input_address(self, index: Vector, address: Pointer) -> None:
        tensor = self._run_context.get_input_record(index)
        self._run_context.get_register_address(tensor.address.load()).store(address)

    def _bind_inputs(self) -> None:
        with self._f.loop(self._input_count) as index:
            address = get_word_address(self._inputs, index).load_pointer()
            is_null = address.is_null() & (self._context.get_input(index).nbytes.load() > 0)
            self._context.fail_if(is_null, ResultCode.UNEXPECTED_NULL, "inputs[%ld] is NULL", index)
            self._set_input_address(index, address)

    def _bind_outputs(self) -> None:
        f, context = self._f, self._context
        with f.loop(self._output_count) as index:
            output, address = context.get_output(index), get_word_address(self._outputs, index).load()
            is_data_dependent = output.is_data_dependent.load() > 0
            context.fail_if(
                is_data_dependent & output.is_bounded.load().equal(0) & ~address.equal(0),
                ResultCode.BAD_DATA,
                f"outputs[%ld] must be NULL, since its size has no bound; {self._library.name}_get_output returns it",
                index,
            )
            with f.if_then(~is_data_dependent):
                is_null = address.equal(0) & (output.nbytes.load() > 0)
                context.fail_if(is_null, ResultCode.UNEXPECTED_NULL, "outputs[%ld] is NULL", index)
                self._check_overlaps(index, output, address)
                destination = select(output.is_staged.load() > 0, self._get_staging_address(output), address)
                call(f, "nnjit_set_output", self._run_context.base, index, destination)

    def _check_overlaps(self, index: Vector, output: RecordPointer, address: Vector) -> None:
        """Set `output.is_staged` if the output is in the memory of an input that must outlive its first write."""
        f, context, nbytes = self._f, self._context, output.nbytes.load()

        def overlaps(other_address: Vector, other_bytes: Vector) -> Vector:
            ranges_intersect = (address < other_address + other_bytes) & (other_address < address + nbytes)
            return ranges_intersect & (nbytes > 0) & (other_bytes > 0)

        output.is_staged.store(f.constant(0))
        with f.loop(self._input_count) as other:
            other_address, other_bytes = (
                get_word_address(self._inputs, other).load(),
                context.get_input(other).nbytes.load(),
            )
            with f.if_then(overlaps(other_address, other_bytes)):
                is_partial = ~address.equal(other_address) | ~nbytes.equal(other_bytes)
                message = "outputs[%ld] overlaps inputs[%ld], but has another address or size"
                context.fail_if(is_partial, ResultCode.BAD_DATA, message, index, other)
                with f.if_then(~context.may_alias(other, index)):
                    output.is_staged.store(f.constant(1))
        with f.loop(index) as other:
            is_overlap = overlaps(
                get_word_address(self._outputs, other).load(), context.get_output(other).nbytes.load()
            )
            context.fail_if(is_overlap, ResultCode.BAD_DATA, "outputs[%ld] overlaps outputs[%ld]", index, other)

    def _get_staging_address(self, output: RecordPointer) -> Vector:
        return self._context.staging.load() + output.staging_offset.load()

    @contextmanager
    def _loop_over_state(self) -> Iterator[tuple[Vector, RecordPointer, RecordPointer]]:
        """Yield the index among the plan's inputs, the StateInputRecord and the VariableRecord."""
        context = self._context
        with self._f.loop(self._run_context.header.input_count.load(), self._input_count) as index:
            table = context.locate_data(context.get_variant().state_inputs)
            state_input = index_table(table, StateInputRecord, index - self._input_count)
            yield index, state_input, context.get_variable(state_input.variable_index.load())

    def _bind_state(self) -> None:
        with self._loop_over_state() as (index, state_input, variable):
            is_unassigned = state_input.must_be_assigned.load() > variable.is_assigned.load()
            message = "the signature reads a variable that no signature has assigned yet"
            self._context.fail_if(is_unassigned, ResultCode.BAD_STATE, message)
            self._set_input_address(index, self._context.state.load_pointer() + variable.offset.load())

    def _copy_outputs(self) -> None:
        f = self._f
        with f.loop(self._output_count) as index:
            output, address = self._context.get_output(index), get_word_address(self._outputs, index).load()
            with f.if_then(output.is_staged.load() > 0):
                call_external(f, "memcpy", address, self._get_staging_address(output), output.nbytes.load())
            with f.if_then((output.is_data_dependent.load() > 0) & ~address.equal(0)):
                call(f, "nnjit_set_output", self._run_context.base, index, address)
