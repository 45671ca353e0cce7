"""Converts the status of a failed run to a result code and a message."""

import ctypes

from nnjit.artifact.plan import Status
from nnjit.compiler.llvm.builder import Variable
from nnjit.compiler.llvm.records import RecordPointer
from nnjit.compiler.runtime_library.interpreter import get_word_address
from nnjit.compiler.runtime_library.module import emit_return, return_if
from nnjit.export.codegen.module import LibraryContext, LibraryModule, ResultCode, add_text, format_text
from nnjit.export.layout import ERROR_BYTES, MessagePart, ValueKind
from nnjit.ir import FLOAT32, FLOAT64, UINT32

OUT_OF_MEMORY_MESSAGE = "cannot allocate the working memory for these shapes"


def define_functions(module: LibraryModule) -> None:
    f = module.define_public("get_error", "p")
    return_if(f.parameters[0].is_null(), add_text(f, "context is NULL"))
    emit_return(f, LibraryContext(module, f.parameters[0]).error_message)
    _define_report_failure(module)


def _define_report_failure(module: LibraryModule) -> None:
    """`library.report_failure(context, status)` returns the result code."""
    f = module.define("library.report_failure", "pi")
    context, status = LibraryContext(module, f.parameters[0]), f.parameters[1]
    context.fail_if(status.equal(int(Status.OUT_OF_MEMORY)), ResultCode.OUT_OF_MEMORY, OUT_OF_MEMORY_MESSAGE)
    if any(variant.artifact.loops for variant in module.library.variants):
        with f.if_then(status.equal(int(Status.TIMED_OUT))):
            names, index = context.locate_data(context.get_variant().loops), context.get_run_context().loop_index.load()
            context.fail(
                ResultCode.MISSED_DEADLINE_TRANSIENT,
                "%s: loops ran for over %ld ns, which is the loop timeout",
                context.locate_data(get_word_address(names, index)),
                context.loop_timeout.load(),
            )
    if any(variant.artifact.assertions for variant in module.library.variants):
        with f.if_then(status.equal(int(Status.ASSERTION_FAILED))):
            _emit_assertion_message(context)
            emit_return(f, ResultCode.BAD_DATA)
    conditions = context.locate_data(context.get_signature().data_conditions)
    context.fail(ResultCode.BAD_DATA, "a size that depends on the inputs' contents must meet %s", conditions)


def _emit_assertion_message(context: LibraryContext) -> None:
    f, run_context = context.f, context.get_run_context()
    messages = context.locate_data(context.get_variant().assertions)
    position = Variable(context.locate_data(get_word_address(messages, run_context.failure_index.load())))
    length = Variable(f.constant(0))
    with f.infinite_loop() as done:
        part = RecordPointer(position.value, MessagePart)
        kind, bits, text = part.kind.load(), run_context.evaluate(part.operand.load()), context.locate_data(part.text)
        formats = {
            ValueKind.NONE: ("", bits),
            ValueKind.SIGNED: ("%ld", bits),
            ValueKind.UNSIGNED: ("%lu", bits & part.mask.load()),
            ValueKind.FLOAT32: ("%g", bits.cast(UINT32).bitcast(FLOAT32).cast(FLOAT64)),
            ValueKind.FLOAT64: ("%g", bits.bitcast(FLOAT64)),
        }
        for value_kind, (conversion, value) in formats.items():
            with f.if_then(kind.equal(int(value_kind))):
                end, capacity = context.error_message + length.value, ERROR_BYTES - length.value
                length.value += format_text(end, capacity, f"%s{conversion}", text, value)
        f.branch(kind.equal(int(ValueKind.NONE)) | (length.value >= ERROR_BYTES), done)
        position.value += ctypes.sizeof(MessagePart)
