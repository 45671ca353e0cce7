"""Bindings to the host runtime, LiteRT: its C API for delegates, and the structs whose fields have no getters."""

import ctypes
import importlib
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from ctypes import POINTER, Structure, c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np

from nnjit.ir import Array, Shape
from nnjit.litert.shadowing import get_litert_directory
from nnjit.support.errors import UnsupportedError

TESTED_VERSIONS = ("2.5.0", "2.5.1")

OK, FAILED = 0, 1
ALLOW_DYNAMIC_TENSORS = 1
READ_ONLY_ALLOCATION = 1
AFFINE, BLOCKWISE = 1, 2

PrepareDelegate = ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p, c_void_p)
InitKernel = ctypes.CFUNCTYPE(c_void_p, c_void_p, c_void_p, c_size_t)
FreeKernel = ctypes.CFUNCTYPE(None, c_void_p, c_void_p)
KernelCallback = ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p)


def define_struct(name: str, /, **fields: Any) -> Any:
    return type(name, (Structure,), {"_fields_": list(fields.items())})


Tensor = define_struct(
    "TfLiteTensor",
    type=c_int,
    data=c_void_p,
    dims=c_void_p,
    scale=c_float,
    zero_point=c_int,
    allocation_type=c_int,
    bytes=c_size_t,
    allocation=c_void_p,
    name=c_char_p,
    delegate=c_void_p,
    buffer_handle=c_int,
    data_is_stale=c_bool,
    is_variable=c_bool,
    quantization=(Quantization := define_struct("TfLiteQuantization", type=c_int, params=c_void_p)),
    sparsity=c_void_p,
    dims_signature=c_void_p,
)
Affine = define_struct("TfLiteAffineQuantization", scale=c_void_p, zero_point=c_void_p, quantized_dimension=c_int)
Blockwise = define_struct("TfLiteBlockwiseQuantization", scale=c_int, zero_point=c_int, blocksize=c_int)
Dimension = define_struct(
    "TfLiteDimensionMetadata", format=c_int, dense_size=c_int, segments=c_void_p, indices=c_void_p
)
Sparsity = define_struct(
    "TfLiteSparsity", traversal_order=c_void_p, block_map=c_void_p, dimensions=POINTER(Dimension), count=c_int
)
Node = define_struct(
    "TfLiteNode",
    inputs=c_void_p,
    outputs=c_void_p,
    intermediates=c_void_p,
    temporaries=c_void_p,
    user_data=c_void_p,
    builtin_data=c_void_p,
    custom_data=c_void_p,
    custom_data_size=c_int,
)
Context = define_struct(
    "TfLiteContext",
    tensor_count=c_size_t,
    get_execution_plan=c_void_p,
    tensors=c_void_p,
    subgraph=c_void_p,
    resize_tensor=c_void_p,
    report_error=c_void_p,
)
DelegateBuilder = define_struct(
    "TfLiteOpaqueDelegateBuilder", data=c_void_p, prepare=PrepareDelegate, buffer_hooks=c_void_p * 3, flags=c_int64
)
DelegateParams = define_struct(
    "TfLiteOpaqueDelegateParams", delegate=c_void_p, data=c_void_p, nodes=c_void_p, inputs=c_void_p, outputs=c_void_p
)

# The result type and argument types of each function, by its C name without the "TfLite" prefix.
_FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "IntArrayCreate": (c_void_p, c_int),
    "IntArrayFree": (None, c_void_p),
    "TypeGetName": (c_char_p, c_int),
    "OpaqueDelegateCreate": (c_void_p, POINTER(DelegateBuilder)),
    "OpaqueDelegateDelete": (None, c_void_p),
    "OpaqueContextAcquireSubgraphContext": (c_int, c_void_p, c_int, POINTER(c_void_p)),
    "OpaqueContextGetExecutionPlan": (c_int, c_void_p, POINTER(c_void_p)),
    "OpaqueContextGetName": (c_char_p, c_void_p),
    "OpaqueContextGetNodeAndRegistration": (c_int, c_void_p, c_int, POINTER(c_void_p), POINTER(c_void_p)),
    "OpaqueContextGetNumNodes": (c_size_t, c_void_p),
    "OpaqueContextGetNumTensors": (c_size_t, c_void_p),
    "OpaqueContextGetOpaqueTensor": (c_void_p, c_void_p, c_int),
    "OpaqueContextGetOutputs": (c_int, c_void_p, POINTER(POINTER(c_int)), POINTER(c_int)),
    "OpaqueContextMarkSubgraphAsDelegationSkippable": (c_int, c_void_p, c_int),
    "OpaqueContextReleaseSubgraphContext": (c_int, c_void_p, c_int),
    "OpaqueContextReplaceNodeSubsetsWithDelegateKernels": (c_int, c_void_p, c_void_p, c_void_p, c_void_p),
    "OpaqueContextReportError": (None, c_void_p, c_char_p),
    "OpaqueContextResizeTensor": (c_int, c_void_p, c_void_p, c_void_p),
    "OpaqueNodeGetBuiltinData": (c_void_p, c_void_p),
    "OpaqueNodeGetUserData": (c_void_p, c_void_p),
    "OpaqueTensorByteSize": (c_size_t, c_void_p),
    "OpaqueTensorData": (c_void_p, c_void_p),
    "OpaqueTensorGetQuantization": (Quantization, c_void_p),
    "OpaqueTensorSetAllocationTypeToDynamic": (None, c_void_p),
    "OperatorCreate": (c_void_p, c_int, c_char_p, c_int, c_void_p),
    "OperatorGetBuiltInCode": (c_int, c_void_p),
    "OperatorGetCustomName": (c_char_p, c_void_p),
    "OperatorSetFree": (None, c_void_p, FreeKernel),
    "OperatorSetInit": (None, c_void_p, InitKernel),
    "OperatorSetInvoke": (None, c_void_p, KernelCallback),
    "OperatorSetPrepare": (None, c_void_p, KernelCallback),
}
_LIBRARY_NAMES = {"darwin": "libLiteRt.dylib", "win32": "libLiteRt.dll"}


@cache
def load_api() -> Any:
    """Return the installed LiteRT's functions as attributes. All are short, so they hold the GIL."""
    library_path = get_litert_directory("the delegate") / _LIBRARY_NAMES.get(sys.platform, "libLiteRt.so")
    if _get_version() not in TESTED_VERSIONS:
        warnings.warn(
            f"nnjit's delegate is tested with LiteRT {_format_tested_versions()}, not {_get_version()}", stacklevel=4
        )
    functions = SimpleNamespace()
    try:
        library = ctypes.PyDLL(str(library_path))
        for name, (result, *arguments) in _FUNCTIONS.items():
            setattr(functions, name, ctypes.PYFUNCTYPE(result, *arguments)((f"TfLite{name}", library)))
    except (OSError, AttributeError) as error:
        raise make_incompatibility_error(str(error)) from error
    return functions


def make_incompatibility_error(difference: str) -> UnsupportedError:
    return UnsupportedError(
        f"the delegate is incompatible with LiteRT {_get_version()} (tested: {_format_tested_versions()}): {difference}"
    )


def _get_version() -> str:
    return str(importlib.import_module("ai_edge_litert").__version__)


def _format_tested_versions() -> str:
    return ", ".join(TESTED_VERSIONS)


def get_tensor(context: int, index: int) -> Any:
    """Return the TfLiteTensor at `index`. Adding a tensor may reallocate LiteRT's array, which invalidates it."""
    return Tensor.from_address(load_api().OpaqueContextGetOpaqueTensor(context, index))


def view_memory(address: int | None, size: int) -> Array:
    """Return a view of `size` bytes of LiteRT's memory."""
    if not address or not size:
        return np.empty(0, np.uint8)
    return np.frombuffer(memoryview((ctypes.c_char * size).from_address(address)), np.uint8)


def read_vector(address: int | None, dtype: type = np.int32) -> Array:
    """Return a copy of a TfLiteIntArray or TfLiteFloatArray: an int32 length followed by the elements."""
    if not address:
        return np.empty(0, dtype)
    return np.frombuffer(ctypes.string_at(address + 4, 4 * c_int.from_address(address).value), dtype)


def read_int_array(address: int | None) -> tuple[int, ...]:
    return tuple((c_int * c_int.from_address(address).value).from_address(address + 4)) if address else ()


def create_int_array(values: Sequence[int]) -> int:
    """Allocate a TfLiteIntArray. The caller frees it or transfers its ownership to LiteRT."""
    address: int = load_api().IntArrayCreate(len(values))
    (c_int * len(values)).from_address(address + 4)[:] = list(values)
    return address


def resize_tensor(context: int, index: int, shape: Shape) -> None:
    if (
        load_api().OpaqueContextResizeTensor(
            context, ctypes.addressof(get_tensor(context, index)), create_int_array(shape)
        )
        != OK
    ):
        raise UnsupportedError(f"LiteRT failed to resize tensor {index} to {list(shape)}")


def get_type_name(code: int) -> str:
    return str(load_api().TypeGetName(code).decode().lower())


@contextmanager
def suppress_error_reporting(context: int) -> Iterator[None]:
    """Suppress an expected failure's message, which LiteRT would print or append to its next exception."""
    fields = Context.from_address(context)
    expected = load_api().OpaqueContextGetNumTensors(context), load_api().OpaqueContextGetOpaqueTensor(context, 0)
    if (fields.tensor_count, fields.tensors) != expected:
        raise make_incompatibility_error("TfLiteContext has an unexpected layout")
    ignore, report = ctypes.CFUNCTYPE(None)(lambda: None), fields.report_error
    fields.report_error = ctypes.cast(ignore, c_void_p)
    try:
        yield
    finally:
        fields.report_error = report


def report_error(context: int, message: str) -> None:
    """Report `message` to LiteRT. The function takes a printf format, and messages contain names from the model."""
    load_api().OpaqueContextReportError(context, message.replace("%", "%%").encode(errors="replace"))
