"""Reads the subgraph that LiteRT passes to a delegate into tensor and operator records."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from nnjit.litert import host
from nnjit.tflite import codes
from nnjit.tflite.records import (
    AffineRecord,
    BlockwiseRecord,
    DimensionRecord,
    OperatorRecord,
    SparsityRecord,
    TensorRecord,
)


@contextmanager
def acquire_subgraphs(context: int) -> Iterator[dict[int, int]]:
    """Yield the context of each subgraph, by index. LiteRT has no getter for the count, so acquire until it fails."""
    api, acquired_context = host.load_api(), ctypes.c_void_p()
    contexts: dict[int, int] = {}
    with host.suppress_error_reporting(context):
        while api.OpaqueContextAcquireSubgraphContext(context, len(contexts), acquired_context) == host.OK:
            contexts[len(contexts)] = acquired_context.value or 0
    try:
        yield contexts
    finally:
        for index in (index for index, acquired in contexts.items() if acquired != context):
            api.OpaqueContextReleaseSubgraphContext(context, index)


def read_name(context: int) -> str:
    return _decode_text(host.load_api().OpaqueContextGetName(context))


def read_outputs(context: int) -> list[int]:
    outputs, count = ctypes.POINTER(ctypes.c_int)(), ctypes.c_int()
    host.load_api().OpaqueContextGetOutputs(context, outputs, count)
    return [outputs[index] for index in range(count.value)]


def read_tensors(context: int) -> list[TensorRecord]:
    count = host.load_api().OpaqueContextGetNumTensors(context)
    return [_read_tensor(_get_validated_tensor(context, index)) for index in range(count)]


def read_nodes(context: int, include_replaced: bool = False) -> dict[int, tuple[OperatorRecord, int | None]]:
    """Return, by node index in execution order, each node's record without options and the address of its options."""
    api, plan = host.load_api(), ctypes.c_void_p()
    if include_replaced:
        return {index: _read_node(context, index) for index in range(api.OpaqueContextGetNumNodes(context))}
    if api.OpaqueContextGetExecutionPlan(context, plan) != host.OK:
        raise host.make_incompatibility_error("GetExecutionPlan failed")
    return {index: _read_node(context, index) for index in host.read_int_array(plan.value)}


def _read_node(context: int, index: int) -> tuple[OperatorRecord, int | None]:
    api, address, registration = host.load_api(), ctypes.c_void_p(), ctypes.c_void_p()
    if api.OpaqueContextGetNodeAndRegistration(context, index, address, registration) != host.OK:
        raise host.make_incompatibility_error(f"GetNodeAndRegistration failed for node {index}")
    node = host.Node.from_address(address.value)
    if (node.builtin_data, node.user_data) != (
        api.OpaqueNodeGetBuiltinData(address),
        api.OpaqueNodeGetUserData(address),
    ):
        raise host.make_incompatibility_error("TfLiteNode has an unexpected layout")
    record = OperatorRecord(
        codes.get_operator_name(api.OperatorGetBuiltInCode(registration)),
        host.read_int_array(node.inputs),
        host.read_int_array(node.outputs),
        intermediates=host.read_int_array(node.intermediates),
    )
    if record.name == "CUSTOM":
        record.name, record.is_custom = _decode_text(api.OperatorGetCustomName(registration)), True
        record.custom_options = host.view_memory(node.custom_data, node.custom_data_size).tobytes()
    return record, node.builtin_data


def _get_validated_tensor(context: int, index: int) -> Any:
    """Return a tensor after checking the struct's layout: its size, and fields throughout it against their getters."""
    api, tensor = host.load_api(), host.get_tensor(context, index)
    address = ctypes.addressof(tensor)
    quantization = api.OpaqueTensorGetQuantization(address)
    actual = (tensor.data, tensor.bytes, tensor.quantization.type, tensor.quantization.params)
    expected = (
        api.OpaqueTensorData(address),
        api.OpaqueTensorByteSize(address),
        quantization.type,
        quantization.params,
    )
    stride = api.OpaqueContextGetOpaqueTensor(context, index + 1) - address
    if actual != expected or stride != ctypes.sizeof(host.Tensor):
        raise host.make_incompatibility_error("TfLiteTensor has an unexpected layout")
    return tensor


def _read_tensor(tensor: Any) -> TensorRecord:
    record = TensorRecord(
        _decode_text(tensor.name),
        host.get_type_name(tensor.type),
        host.read_int_array(tensor.dims),
        host.read_int_array(tensor.dims_signature),
        is_variable=tensor.is_variable,
    )
    if tensor.allocation_type == host.READ_ONLY_ALLOCATION:
        # Copied, so that no array dangles after LiteRT frees its model.
        record.data = host.view_memory(tensor.data, tensor.bytes).copy()
        record.sparsity = _read_sparsity(host.Sparsity.from_address(tensor.sparsity)) if tensor.sparsity else None
    kind, address = tensor.quantization.type, tensor.quantization.params
    if kind == host.AFFINE:
        affine = host.Affine.from_address(address)
        scales = host.read_vector(affine.scale, np.float32)
        # LiteRT may store equal zero points as one.
        zero_points = np.resize(host.read_vector(affine.zero_point), scales.shape)
        record.quantization = AffineRecord(scales, zero_points, affine.quantized_dimension) if scales.size else None
    elif kind == host.BLOCKWISE:
        blocks = host.Blockwise.from_address(address)
        record.quantization = BlockwiseRecord(blocks.scale, blocks.zero_point, blocks.blocksize)
    elif kind:
        record.unsupported = "multi-axis quantisation"
    return record


def _read_sparsity(sparsity: Any) -> SparsityRecord:
    dimensions = [
        DimensionRecord(0, host.read_vector(level.segments), host.read_vector(level.indices))
        if level.format
        else DimensionRecord(level.dense_size)
        for level in sparsity.dimensions[: sparsity.count]
    ]
    return SparsityRecord(
        host.read_int_array(sparsity.traversal_order), host.read_int_array(sparsity.block_map), dimensions
    )


def _decode_text(raw: bytes | None) -> str:
    return (raw or b"").decode(errors="replace")
