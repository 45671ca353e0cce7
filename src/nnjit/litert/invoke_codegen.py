"""Generates the code that `native_invoke` loads."""

from nnjit.artifact.plan import WORD_BYTES, Status
from nnjit.artifact.runtime_abi import ArrayRecord, Binding, DelegateTable, DelegateTensor, EntrySlot
from nnjit.artifact.target import Target
from nnjit.compiler.llvm.builder import FunctionBuilder, Pointer, Variable, Vector
from nnjit.compiler.llvm.records import RecordPointer, compare_exchange, store_release
from nnjit.compiler.runtime_library import RuntimeModule, link_functions
from nnjit.compiler.runtime_library.contexts import MAX_RANK, ContextPointer
from nnjit.compiler.runtime_library.interpreter import get_word_address
from nnjit.compiler.runtime_library.module import call_external, emit_return, has_failed, return_if
from nnjit.compiler.runtime_library.python_entry import check_contents
from nnjit.ir import INT32, INT64
from nnjit.jit.loader import CodeImage
from nnjit.litert import host
from nnjit.prims import select


def compile_invoke_callback(target: Target) -> CodeImage:
    module = RuntimeModule(target)
    _RunEmitter(module.define("run", "ppp")).emit()
    f = module.define("invoke", "pp")
    host_context, node = f.parameters
    table = RecordPointer((node + host.Node.user_data.offset).load_pointer(), DelegateTable)
    slot = RecordPointer(table.slot.load_pointer(), EntrySlot)
    with f.if_then(~slot.base.is_null()), f.if_then(compare_exchange(slot.lock, 0, 1)):
        table.status.store(status := f.call("run", INT64, 1, host_context, table.base, slot.base))
        store_release(slot.lock, 0)
        return_if(status.equal(int(Status.OK)), host.OK)
        return_if(status < 0, host.FAILED)
    emit_return(f, call_external(f, "invoke_in_python", host_context, node))
    return link_functions(module.functions, module.target)


class _RunEmitter:
    """Emits `run(host_context, table, slot)`. It returns a Status, or -1 if LiteRT fails after the plan has run."""

    def __init__(self, f: FunctionBuilder) -> None:
        self._f, self._host_context = f, f.parameters[0]
        self._table, self._slot = (
            RecordPointer(f.parameters[1], DelegateTable),
            RecordPointer(f.parameters[2], EntrySlot),
        )
        self._binding = RecordPointer(self._slot.binding.load_pointer(), Binding)
        self._require(~self._binding.base.is_null())
        self._context = ContextPointer(self._binding.context.load_pointer())
        self._sizes = f.allocate_stack(MAX_RANK * WORD_BYTES)

    def emit(self) -> None:
        f, context, input_count = self._f, self._context, self._slot.argument_count.load()
        with f.loop(input_count) as index:
            self._set_input(index)
        self._call_runtime("nnjit_prepare")
        output_count = context.header.output_count.load()
        with f.loop(output_count) as index, f.if_then(~self._is_owned_by_plan(index)):
            tensor, staging_buffer = self._get_tensor(input_count + index)
            self._require(self._has_output_shape(tensor, index))
            self._require(~tensor.data.load().equal(0) | tensor.bytes.load().equal(0))
            self._call_runtime(
                "nnjit_set_output", index, select(staging_buffer.equal(0), tensor.data.load(), staging_buffer)
            )
        self._call_runtime("nnjit_run_with_timeout", self._table.loop_timeout.load())
        with f.loop(output_count) as index:
            tensor, staging_buffer = self._get_tensor(input_count + index)
            with f.if_then(self._is_owned_by_plan(index)):
                self._resize_to_output(tensor, index)
                self._call_runtime("nnjit_set_output", index, tensor.data.load())
            with f.if_then(~self._is_owned_by_plan(index) & ~staging_buffer.equal(0)):
                call_external(f, "memmove", tensor.data.load(), staging_buffer, tensor.bytes.load())
        emit_return(f, Status.OK)

    def _require(self, condition: Vector) -> None:
        return_if(~condition, Status.MISMATCH)

    def _call_runtime(self, name: str, *arguments: Vector | Pointer) -> None:
        status = call_external(self._f, name, self._context.base, *arguments)
        return_if(~status.equal(int(Status.OK)), status)

    def _get_tensor(self, position: Vector) -> tuple[RecordPointer, Vector]:
        """Return LiteRT's tensor, and the address of its staging buffer or 0."""
        entry = self._table.get_trailing_record(DelegateTensor, position)
        address = call_external(self._f, "get_tensor", self._host_context, entry.tensor_index.load())
        return RecordPointer(address.to_pointer(), host.Tensor), entry.staging_buffer.load()

    def _is_owned_by_plan(self, index: Vector) -> Vector:
        return self._context.get_output_record(index).is_owned_by_plan.load() > 0

    def _set_input(self, index: Vector) -> None:
        tensor, _ = self._get_tensor(index)
        dims, data = tensor.dims.load_pointer(), tensor.data.load_pointer()
        rank = dims.load(INT32).cast(INT64)
        self._require((rank <= MAX_RANK) & (~data.is_null() | tensor.bytes.load().equal(0)))
        with self._f.loop(rank) as axis:
            get_word_address(self._sizes, axis).store(_get_size_address(dims, axis).load(INT32).cast(INT64))
        self._call_runtime("nnjit_set_input", index, data, rank, self._sizes)
        self._require(check_contents(self._binding.get_trailing_record(ArrayRecord, index), data))

    def _read_output_shape(self, index: Vector) -> Vector:
        """Fill `_sizes`, and return the rank."""
        call_external(self._f, "nnjit_get_output_shape", self._context.base, index, self._sizes)
        return self._context.get_output_record(index).rank.load()

    def _has_output_shape(self, tensor: RecordPointer, index: Vector) -> Vector:
        dims, rank = tensor.dims.load_pointer(), self._read_output_shape(index)
        is_equal = Variable(dims.load(INT32).cast(INT64).equal(rank))
        with self._f.if_then(is_equal.value), self._f.loop(rank) as axis:
            size = _get_size_address(dims, axis).load(INT32).cast(INT64)
            is_equal.value &= size.equal(get_word_address(self._sizes, axis).load())
        result: Vector = is_equal.value
        return result

    def _resize_to_output(self, tensor: RecordPointer, index: Vector) -> None:
        f, rank = self._f, self._read_output_shape(index)
        dims = call_external(f, "create_int_array", rank).to_pointer()
        with f.loop(rank) as axis:
            _get_size_address(dims, axis).store(get_word_address(self._sizes, axis).load().cast(INT32))
        return_if(has_failed(call_external(f, "resize_tensor", self._host_context, tensor.base, dims)), -1)


def _get_size_address(dims: Pointer, axis: Vector) -> Pointer:
    """A TfLiteIntArray starts with its length."""
    return dims + (axis + 1) * INT32.itemsize
