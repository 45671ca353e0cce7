"""A delegate for LiteRT's Interpreter."""

import ctypes
import dataclasses
import functools
import os
import time
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from nnjit.api.compiled import Precision
from nnjit.api.model import Model
from nnjit.ir.program import Program
from nnjit.jit.cache import open_cache
from nnjit.litert import host, native_invoke, variables
from nnjit.litert.kernel import DelegateKernel, ResourceVariables
from nnjit.litert.partitioning import NodeSelection, select_nodes
from nnjit.litert.report import Decision, Partition, Report
from nnjit.support.errors import Error, UnsupportedError
from nnjit.tflite.codes import OPERATORS
from nnjit.tflite.records import OMITTED

_NAME = b"nnjit"

# LiteRT's callbacks receive only addresses. These tables map them to Python objects.
_delegates: weakref.WeakValueDictionary[int, Delegate] = weakref.WeakValueDictionary()
_pending_selections: dict[int, tuple[Delegate, NodeSelection]] = {}  # by context, while LiteRT creates kernels
_kernels: dict[int, tuple[DelegateKernel, Partition | None]] = {}


def delegate(
    threads: int | None = 1,
    backend: Literal["native", "reference"] = "native",
    *,
    cache: bool | str | os.PathLike[str] = True,
    precision: Precision = "full",
    profile: bool = False,
    dump: str | os.PathLike[str] | None = None,
    fallback: bool = True,
) -> Delegate:
    """Create a delegate for LiteRT's `experimental_delegates`.

    `threads`, `backend`, `cache` and `precision` are those of `Model.compile`.
    `profile` times each partition, for the report. `dump` is a directory for each partition's graph of primitives.
    If `fallback` is False, a node that nnjit cannot run is an error instead of being left to LiteRT.
    """
    options = {"threads": threads, "backend": backend, "cache": cache, "precision": precision}
    return Delegate(options, profile, None if dump is None else Path(dump), fallback)


class Delegate:
    """Created by `delegate`. Several interpreters may share one; its report then covers them all."""

    def __init__(self, options: dict[str, Any], profile: bool, dump: Path | None, fallback: bool) -> None:
        Model(Program((), (), (), ())).compile(**options)  # validates the options here, not in a callback
        self._options, self._profile, self._dump_directory, self._fallback = options, profile, dump, fallback
        self._decisions: dict[int, list[Decision]] = {}
        self._partitions: dict[int, list[Partition]] = {}
        self._stores: dict[int, variables.VariableStore] = {}
        if dump:
            dump.mkdir(parents=True, exist_ok=True)
        api = host.load_api()
        # Without this flag, LiteRT rejects an unknown custom operator before it calls the delegate.
        builder = host.DelegateBuilder(prepare=_get_callbacks()["prepare_delegate"], flags=host.ALLOW_DYNAMIC_TENSORS)
        self._address: int = api.OpaqueDelegateCreate(builder)
        _delegates[self._address] = self
        weakref.finalize(self, api.OpaqueDelegateDelete, self._address).atexit = False

    @property
    def report(self) -> Report:
        decisions = [decision for group in self._decisions.values() for decision in group]
        return Report(
            tuple(decision for decision in decisions if decision.reason is None),
            tuple(decision for decision in decisions if decision.reason is not None),
            tuple(partition for group in self._partitions.values() for partition in group),
        )

    def _get_native_delegate_pointer(self) -> int:
        """Return the TfLiteDelegate's address. LiteRT calls this on each of its `experimental_delegates`."""
        return self._address

    def _replace_nodes(self, context: int) -> None:
        """Replace supported nodes with kernels. LiteRT calls this for each subgraph, and may again after a resize."""
        api = host.load_api()
        selection = select_nodes(context)
        self._decisions[context], self._partitions[context] = selection.decisions, []
        left = [f"  {decision}" for decision in selection.decisions if decision.reason is not None]
        if left and not self._fallback:
            raise UnsupportedError("\n".join(["fallback=False, but these nodes need LiteRT:", *left]))
        if not selection.operators:
            return
        nodes = host.create_int_array(list(selection.operators))
        _pending_selections[context] = self, selection
        try:
            operator = _create_operator(self._get_invoke_callback())
            status = api.OpaqueContextReplaceNodeSubsetsWithDelegateKernels(context, operator, nodes, self._address)
        finally:
            del _pending_selections[context]
            api.IntArrayFree(nodes)
        if status != host.OK:
            raise Error(f"LiteRT's ReplaceNodeSubsetsWithDelegateKernels failed with status {status}")

    def _get_invoke_callback(self) -> Any:
        callbacks = _get_callbacks()
        if self._profile or self._options["backend"] != "native":
            return callbacks["invoke"]
        if "native invoke" not in callbacks:
            callbacks["native invoke"] = native_invoke.create_callback(
                callbacks["invoke"], open_cache(self._options["cache"])
            )
        return callbacks["native invoke"]

    def _create_kernel(self, context: int, selection: NodeSelection, params: Any) -> int:
        nodes = host.read_int_array(params.nodes)
        inputs = tuple(
            tensor
            for tensor in host.read_int_array(params.inputs)
            if tensor != OMITTED and tensor not in selection.variables and selection.tensors[tensor].data is None
        )
        operators = [selection.operators[node] for node in nodes]
        outputs = tuple(tensor for tensor in host.read_int_array(params.outputs) if tensor not in selection.handles)
        program = Program(selection.tensors, operators, inputs, outputs)
        variable_tensors = sorted({tensor for node in nodes for tensor in selection.variables_used[node]})
        resources = None
        if selection.handles:
            program = dataclasses.replace(program, setup=selection.setup)
            store = variables.get_variable_store(context, min(selection.handles), self._stores)
            resources = ResourceVariables(store, is_only_user=len(nodes) == len(selection.operators))
        dump = self._dump_directory and self._dump_directory / f"partition-{len(self.report.partitions)}.txt"
        digest = selection.digest and f"{selection.digest} {nodes} {program.inputs} {program.outputs}"
        kernel, partition = (
            DelegateKernel(program, variable_tensors, resources, digest, self._options, dump),
            Partition(nodes),
        )
        self._partitions[context].append(partition)
        _kernels[kernel.address] = kernel, partition if self._profile else None
        return kernel.address


def _create_operator(invoke: Any) -> int:
    """Create a TfLiteOperator. LiteRT takes ownership of it."""
    api, callbacks = host.load_api(), _get_callbacks()
    operator: int = api.OperatorCreate(OPERATORS.index("DELEGATE"), _NAME, 1, None)
    api.OperatorSetInit(operator, callbacks["init"])
    api.OperatorSetFree(operator, callbacks["free"])
    api.OperatorSetPrepare(operator, callbacks["prepare"])
    api.OperatorSetInvoke(operator, invoke)
    return operator


def _prepare_delegate(context: int, address: int, _: int) -> int:
    _delegates[address]._replace_nodes(context)
    return host.OK


def _init_kernel(context: int, params: int, _: int) -> int:
    owner, selection = _pending_selections[context]
    return owner._create_kernel(context, selection, host.DelegateParams.from_address(params))


def _prepare_kernel(context: int, node: int) -> int:
    kernel, _ = _kernels[host.Node.from_address(node).user_data]
    kernel.prepare(context)
    return host.OK


def _invoke_kernel(context: int, node: int) -> int:
    kernel, partition = _kernels[host.Node.from_address(node).user_data]
    if partition is None:
        kernel.invoke(context)
    else:
        start = time.perf_counter()
        kernel.invoke(context)
        partition.seconds += time.perf_counter() - start
        partition.runs += 1
    return host.OK


def _report_exceptions(function: Callable[..., int], failure_result: int) -> Callable[..., int]:
    """Wrap a callback to report exceptions to LiteRT, which raises them. ctypes would return 0, meaning success."""

    def callback(context: int, *arguments: int) -> int:
        try:
            return function(context, *arguments)
        except BaseException as error:
            host.report_error(context, f"nnjit: {error if isinstance(error, Error) else repr(error)}\n")
            return failure_result

    return callback


@functools.cache
def _get_callbacks() -> dict[str, Any]:
    remove_kernel = _kernels.pop  # bound now: at shutdown an interpreter may be freed after this module's globals
    callbacks = {
        "prepare_delegate": host.PrepareDelegate(_report_exceptions(_prepare_delegate, host.FAILED)),
        "init": host.InitKernel(_report_exceptions(_init_kernel, 0)),
        "free": host.FreeKernel(lambda _, kernel: remove_kernel(kernel, None)),
        "prepare": host.KernelCallback(_report_exceptions(_prepare_kernel, host.FAILED)),
        "invoke": host.KernelCallback(_report_exceptions(_invoke_kernel, host.FAILED)),
    }
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(callbacks))  # never freed, for the same reason
    return callbacks
