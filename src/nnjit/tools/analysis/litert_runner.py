"""Runs a model with LiteRT, for comparison."""

import re
import struct
from collections.abc import Sequence
from types import ModuleType

import flatbuffers

from nnjit import Error, InputError
from nnjit.ir import Array
from nnjit.litert.shadowing import get_original_module
from nnjit.tools.inference.model_context import ModelContext
from nnjit.tools.io.extras import import_extra

# The vtable offsets of Model.subgraphs, SubGraph.outputs and SubGraph.operators.
_SUBGRAPHS_SLOT, _OUTPUTS_SLOT, _OPERATORS_SLOT = 8, 8, 10


class MissingOperatorError(Error):
    """LiteRT has no kernel for a custom operator."""

    def __init__(self, operator_name: str) -> None:
        super().__init__(f"LiteRT has no kernel for the custom operator {operator_name}")
        self.operator_name = operator_name


def import_litert() -> ModuleType:
    purpose = "comparing with LiteRT"
    return get_original_module(import_extra("ai_edge_litert.interpreter", "litert", purpose), purpose)


class LiteRTRunner:
    """A LiteRT interpreter, allocated for the shapes of `example_inputs`.

    `output_tensors` replaces the model's outputs. With it, `operator_count` keeps only that many leading operators.
    """

    def __init__(
        self,
        context: ModelContext,
        example_inputs: Sequence[Array],
        *,
        use_reference_kernels: bool = False,
        thread_count: int = 1,
        output_tensors: Sequence[int] | None = None,
        operator_count: int | None = None,
    ) -> None:
        litert, model_bytes = import_litert(), bytes(context.snapshot.data)
        if not model_bytes or context.options.signature is not None:
            raise InputError("comparing with LiteRT requires a .tflite file and no --signature")
        resolver = litert.OpResolverType.BUILTIN_REF if use_reference_kernels else litert.OpResolverType.AUTO
        if output_tensors is not None:
            model_bytes = _replace_outputs(model_bytes, output_tensors, operator_count)
        self._input_tensors = context.model.program.inputs
        self._output_tensors = context.model.program.outputs if output_tensors is None else output_tensors
        try:
            self._interpreter = litert.Interpreter(
                model_content=model_bytes, num_threads=thread_count, experimental_op_resolver_type=resolver
            )
            for tensor, info, array in zip(self._input_tensors, context.model.inputs, example_inputs, strict=True):
                if array.shape != info.default_shape:
                    self._interpreter.resize_tensor_input(tensor, array.shape)
            self._interpreter.allocate_tensors()
        except (ValueError, RuntimeError) as error:
            reason = str(error).strip().partition("\n")[0]
            if match := re.search(r"unresolved custom op: (.*)\.$", reason):
                raise MissingOperatorError(match[1]) from error
            raise Error(f"LiteRT cannot prepare the model: {reason}") from error

    def run(self, *arrays: Array) -> list[Array]:
        interpreter = self._interpreter
        try:
            for tensor, array in zip(self._input_tensors, arrays, strict=True):
                interpreter.set_tensor(tensor, array)
            interpreter.invoke()
            return [interpreter.get_tensor(tensor) for tensor in self._output_tensors]
        except (ValueError, RuntimeError) as error:
            raise Error(f"LiteRT cannot run the model: {error}") from error


def _replace_outputs(model_bytes: bytes, tensors: Sequence[int], operator_count: int | None) -> bytes:
    """Append a new vector of outputs to the FlatBuffer, and optionally shorten its vector of operators.

    LiteRT's own option to preserve all tensors disables XNNPACK, so it cannot show what XNNPACK computes.
    """
    model = flatbuffers.Table(model_bytes, struct.unpack_from("<I", model_bytes)[0])
    subgraph = flatbuffers.Table(model_bytes, model.Indirect(model.Vector(model.Offset(_SUBGRAPHS_SLOT))))
    if not subgraph.Offset(_OUTPUTS_SLOT):
        raise InputError("the model has no outputs")
    outputs_offset = subgraph.Pos + subgraph.Offset(_OUTPUTS_SLOT)
    edited = bytearray(model_bytes + bytes(-len(model_bytes) % 4))
    struct.pack_into("<I", edited, outputs_offset, len(edited) - outputs_offset)
    if operator_count is not None:
        length_offset = subgraph.Indirect(subgraph.Pos + subgraph.Offset(_OPERATORS_SLOT))
        struct.pack_into("<I", edited, length_offset, operator_count)
    return bytes(edited) + struct.pack(f"<I{len(tensors)}i", len(tensors), *tensors)
