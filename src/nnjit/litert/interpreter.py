"""A drop-in replacement for the Interpreter of `ai_edge_litert`, `tflite_runtime` and `tf.lite`."""

import enum
import importlib
import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial, wraps
from typing import Any, NoReturn, SupportsIndex

from numpy.typing import ArrayLike

from nnjit.litert.arguments import ModelPath, check_index, convert_index, convert_shape, open_model
from nnjit.litert.delegation import Delegate
from nnjit.litert.details import compress_zero_points, get_operator_details
from nnjit.litert.errors import add_exception_base, make_value_error
from nnjit.litert.session import InterpreterSession
from nnjit.litert.shadowing import are_shims_active, get_original_module
from nnjit.litert.signature_runner import SignatureRunner
from nnjit.support.errors import Error, UnsupportedError


class OpResolverType(enum.Enum):
    """Accepted for compatibility. With every value, results are those of LiteRT's reference kernels."""

    AUTO = 0
    BUILTIN = 1
    BUILTIN_REF = 2
    BUILTIN_WITHOUT_DEFAULT_DELEGATES = 3


def load_delegate(library: str, options: Mapping[str, object] | None = None) -> NoReturn:
    """Always raise, so that code with a CPU fallback takes it.

    LiteRT raises OSError for a missing library and ValueError for a missing device. The error is both.
    """
    error = UnsupportedError(f"cannot load the delegate library {library!r}: nnjit runs on the CPU only")
    raise add_exception_base(add_exception_base(error, ValueError), OSError)


class Interpreter:
    """Takes LiteRT's arguments, and nnjit's `backend` and `precision`. Like LiteRT's, it is not thread-safe.

    Applications subclass it and choose their own private names. It therefore has one instance attribute of its own,
    with a prefixed name, and no private methods except LiteRT's.
    """

    def __init__(
        self,
        model_path: ModelPath | None = None,
        model_content: bytes | None = None,
        experimental_delegates: Sequence[object] | None = None,
        num_threads: int | None = None,
        experimental_op_resolver_type: enum.Enum = OpResolverType.AUTO,
        experimental_preserve_all_tensors: bool = False,
        experimental_disable_delegate_clustering: bool = False,
        experimental_default_delegate_latest_features: bool = False,
        experimental_compress_quantization_zero_points: bool = False,
        experimental_disable_delegate_node_fusion: bool = False,
        experimental_force_delegate_node_profiling: bool = False,
        *,
        backend: str = "native",
        precision: str = "full",
    ) -> None:
        if getattr(experimental_op_resolver_type, "name", None) not in OpResolverType.__members__:
            raise make_value_error(
                f"experimental_op_resolver_type must be an OpResolverType, not {experimental_op_resolver_type!r}"
            )
        if num_threads is not None and (not isinstance(num_threads, int) or num_threads < 1):
            raise make_value_error(f"num_threads must be None or a positive int, not {num_threads!r}")
        if experimental_delegates:
            warnings.warn("nnjit runs the whole model itself, and ignores experimental_delegates", stacklevel=2)
        self.experimental_compress_quantization_zero_points = experimental_compress_quantization_zero_points
        options = {"threads": num_threads or 1, "backend": backend, "precision": precision}
        snapshot = open_model(model_path, model_content)
        self._nnjit_session = InterpreterSession(snapshot, options, experimental_preserve_all_tensors)

    @wraps(__init__, assigned=())  # type: ignore[misc]  # for `inspect.signature`
    def __new__(cls, /, *args: Any, **kwargs: Any) -> Any:
        """After `install`, code that passes nnjit's delegate still gets LiteRT's Interpreter, which can host it."""
        if cls is Interpreter and are_shims_active():
            arguments = inspect.signature(cls).bind(*args, **kwargs).arguments
            if any(isinstance(delegate, Delegate) for delegate in arguments.get("experimental_delegates") or ()):
                return _create_litert_interpreter(arguments)
        return super().__new__(cls)

    def allocate_tensors(self) -> None:
        session = self._nnjit_session
        session.check_no_live_views()
        session.allocate(session.main)

    def resize_tensor_input(self, input_index: SupportsIndex, tensor_size: ArrayLike, strict: bool = False) -> None:
        """Resize any tensor but a constant. `allocate_tensors` infers the shapes of operator outputs again."""
        session = self._nnjit_session
        session.check_no_live_views()
        session.resize_tensor(convert_index(input_index, "input_index"), convert_shape(tensor_size), strict)

    # Call overhead matters for small models, so set_tensor, invoke and get_tensor inline their common case.

    def set_tensor(self, tensor_index: SupportsIndex, value: ArrayLike) -> None:
        main = self._nnjit_session.main
        try:
            buffer = main.input_slots[tensor_index]
        except KeyError, TypeError:
            pass
        else:
            if main.try_copy_into(buffer, value):
                main.are_inputs_modified = True
                return
        self._nnjit_session.set_tensor(tensor_index, value)

    def invoke(self) -> None:
        session = self._nnjit_session
        main = session.main
        if main.fast_path is None or session.live_views:
            session.check_no_live_views()
            session.invoke(main)
            return
        main.results = ()  # freed first, so that the new results reuse memory that is in the CPU cache
        main.are_inputs_modified, main.result_indices = False, main.output_positions
        try:
            main.results = main.fast_path(*main.input_buffers)
        except BaseException as error:
            main.discard_results()
            if isinstance(error, Error):
                raise add_exception_base(error, RuntimeError) from error.__cause__
            raise

    def get_tensor(self, tensor_index: SupportsIndex, subgraph_index: SupportsIndex = 0) -> Any:
        """Return a copy of the tensor."""
        main = self._nnjit_session.main
        try:
            if not subgraph_index:
                position = main.result_indices.get(tensor_index)
                array = main.input_slots[tensor_index] if position is None else main.results[position]
                if array.ndim:
                    return main.copy_array(array)
        except KeyError, TypeError:
            pass
        subgraph = self._nnjit_session.get_subgraph(subgraph_index)
        return subgraph.read_tensor(subgraph.check_index(tensor_index))

    def tensor(self, tensor_index: SupportsIndex) -> Callable[[], Any]:
        """Return a function that returns a view of the tensor. Release views before `invoke` or `allocate_tensors`."""
        return partial(self._nnjit_session.create_view, tensor_index)

    def reset_all_variables(self) -> None:
        self._nnjit_session.main.reset_variables()

    def num_subgraphs(self) -> int:
        return len(self._nnjit_session.subgraphs)

    def get_input_details(self) -> list[dict[str, Any]]:
        return [self._get_tensor_details(tensor, 0) for tensor in self._nnjit_session.main.record.inputs]

    def get_output_details(self) -> list[dict[str, Any]]:
        return [self._get_tensor_details(tensor, 0) for tensor in self._nnjit_session.main.record.outputs]

    def get_tensor_details(self, subgraph_index: SupportsIndex = 0) -> list[dict[str, Any]]:
        tensor_count = len(self._nnjit_session.get_subgraph(subgraph_index).record.tensors)
        return [self._get_tensor_details(tensor, subgraph_index) for tensor in range(tensor_count)]

    def get_signature_list(self) -> dict[str, dict[str, list[str]]]:
        return {
            key: {kind: list(tensors) for kind, tensors in signature.items()}
            for key, signature in self._get_full_signature_list().items()
        }

    def get_signature_runner(self, signature_key: str | None = None) -> SignatureRunner:
        signatures = self._nnjit_session.model.signatures
        if signature_key is None and len(signatures) == 1:
            (signature_key,) = signatures
        return SignatureRunner(self, signature_key)

    # These are private in LiteRT too, but widely used.

    def _safe_to_run(self) -> bool:
        return not self._nnjit_session.live_views

    def _ensure_safe(self) -> None:
        self._nnjit_session.check_no_live_views()

    def _get_full_signature_list(self) -> dict[str, dict[str, dict[str, int]]]:
        return {
            key: {"inputs": dict(sorted(signature.inputs.items())), "outputs": dict(sorted(signature.outputs.items()))}
            for key, signature in self._nnjit_session.model.signatures.items()
        }

    def _get_tensor_details(self, tensor_index: SupportsIndex, subgraph_index: SupportsIndex) -> dict[str, Any]:
        subgraph = self._nnjit_session.get_subgraph(subgraph_index)
        details = subgraph.get_details(subgraph.check_index(tensor_index))
        if self.experimental_compress_quantization_zero_points:
            compress_zero_points(details)
        return details

    def _get_ops_details(self) -> list[dict[str, Any]]:
        return [self._get_op_details(index) for index in range(len(self._nnjit_session.main.record.operators))]

    def _get_op_details(self, op_index: SupportsIndex) -> dict[str, Any]:
        record = self._nnjit_session.main.record
        return get_operator_details(record, check_index(op_index, len(record.operators), "op_index"))


def _create_litert_interpreter(arguments: dict[str, Any]) -> Any:
    litert = get_original_module(importlib.import_module("ai_edge_litert.interpreter"), "the delegate")
    if isinstance(resolver := arguments.get("experimental_op_resolver_type"), enum.Enum):
        arguments["experimental_op_resolver_type"] = litert.OpResolverType[resolver.name]
    return litert.Interpreter(**arguments)


class InterpreterWithCustomOps(Interpreter):
    """Accepts `custom_op_registerers` and does not call them: they register C++ kernels with LiteRT.

    A custom operator runs if nnjit implements it or `nnjit.tflite.custom_operator` has registered it. Otherwise
    `allocate_tensors` raises an error that names it.
    """

    def __init__(self, custom_op_registerers: Sequence[object] | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
