"""`install`: redirects other code's imports of a TFLite runtime to nnjit."""

import importlib
import importlib.metadata
import os
import pkgutil
import re
import sys
from collections.abc import Iterable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

from nnjit.litert import shadowing

_SHIM_PACKAGES = ("ai_edge_litert", "tflite_runtime")


def install() -> None:
    """Make later imports of the runtime classes of `ai_edge_litert`, `tflite_runtime` and `tf.lite` use nnjit.

    Neither LiteRT nor `tflite_runtime` has to be installed. Names that were imported earlier keep their values.
    """
    if not shadowing.are_shims_active():
        sys.path.insert(_get_shim_path_index(), str(shadowing.SHIM_DIRECTORY))
    for package_name in _SHIM_PACKAGES:
        if package := sys.modules.get(package_name):
            _redirect_imported_package(package)
        else:
            sys.modules.pop(package_name, None)  # an entry of None would block the import
    if _ShimDistributionFinder not in sys.meta_path:
        sys.meta_path.append(_ShimDistributionFinder)  # last, so that an installed distribution is found first
    if sys.modules.get("tensorflow"):
        _patch_tensorflow()
    elif _TensorFlowImportHook not in sys.meta_path:
        sys.meta_path.insert(0, _TensorFlowImportHook)


def _get_shim_path_index() -> int:
    """Return the last index at which the shims shadow the real packages. Scripts rely on the value of `sys.path[0]`."""
    for index, entry in enumerate(sys.path):
        if any(PathFinder.find_spec(package_name, [entry]) for package_name in _SHIM_PACKAGES):
            return index
    return len(sys.path)


def _redirect_imported_package(package: ModuleType) -> None:
    shadowing.overlay_package(package)
    for shim in pkgutil.iter_modules([str(shadowing.SHIM_DIRECTORY / package.__name__)]):
        module_name = f"{package.__name__}.{shim.name}"
        if sys.modules.pop(module_name, None):
            importlib.import_module(module_name)  # also rebinds the package's attribute


def _patch_tensorflow() -> None:
    """Patch the modules that applications import. TensorFlow's converter keeps the interpreter that it has bound."""
    from nnjit.litert.interpreter import Interpreter, OpResolverType, load_delegate  # it imports nnjit.tflite

    for module_name, module in list(sys.modules.items()):
        if re.fullmatch(r"tensorflow\._api\.v\d(\.compat\.v\d)?\.lite", module_name):
            vars(module).update(Interpreter=Interpreter)
            vars(module.experimental).update(OpResolverType=OpResolverType, load_delegate=load_delegate)
    if package := sys.modules.get("tensorflow.lite.python"):
        shim = importlib.import_module("tflite_runtime.interpreter")
        sys.modules["tensorflow.lite.python.interpreter"] = vars(package)["interpreter"] = shim


class _TensorFlowImportHook:
    """Patches TensorFlow after its import, which takes seconds and so is not done in advance.

    A missing TensorFlow stays missing: libraries that can import it expect all of it.
    """

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name == "tensorflow" else None
        if spec is None or spec.loader is None:
            return None
        execute_original = spec.loader.exec_module

        def execute_and_patch(module: ModuleType) -> None:
            execute_original(module)
            _patch_tensorflow()

        vars(spec.loader).update(exec_module=execute_and_patch)
        return spec


class _ShimDistribution(importlib.metadata.Distribution):
    def __init__(self, package_name: str) -> None:
        self._package_name = package_name

    def read_text(self, filename: str) -> str | None:
        if filename != "METADATA":
            return None
        version = importlib.import_module(self._package_name).__version__
        return f"Metadata-Version: 2.1\nName: {self._package_name}\nVersion: {version}\n"

    def locate_file(self, path: str | os.PathLike[str]) -> Path:
        return shadowing.SHIM_DIRECTORY / path


class _ShimDistributionFinder:
    """Answers `importlib.metadata` queries for the shims. Ultralytics, for one, runs pip if the query fails."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> None:
        return None

    @staticmethod
    def find_distributions(context: importlib.metadata.DistributionFinder.Context) -> Iterable[_ShimDistribution]:
        package_name = (context.name or "").lower().replace("-", "_")
        return [_ShimDistribution(package_name)] if package_name in _SHIM_PACKAGES else []
