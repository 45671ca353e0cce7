"""How the shim packages shadow LiteRT's, and how nnjit still reaches the shadowed code.

The shims are found through `sys.path`, not through an import hook, because `multiprocessing` copies `sys.path` to the
processes that it starts.
"""

import importlib.util
import sys
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

from nnjit.support.errors import UnsupportedError

SHIM_DIRECTORY = Path(__file__).with_name("shims")
EMULATED_LITERT_VERSION = "2.5.1+nnjit"  # reported only where LiteRT is not installed


def are_shims_active() -> bool:
    return str(SHIM_DIRECTORY) in sys.path


def overlay_package(package: ModuleType) -> None:
    """Make the shim's modules take precedence in later imports from `package`."""
    shim_path = str(SHIM_DIRECTORY / package.__name__)
    if shim_path not in package.__path__:
        package.__path__.insert(0, shim_path)


def load_litert_package() -> None:
    """Import the real `ai_edge_litert` with the overlay, if it is installed, so that its other modules still work."""
    if spec := _find_litert():
        sys.modules[spec.name] = package = _execute_module(spec)
        overlay_package(package)


def get_litert_directory(purpose: str) -> Path:
    """Return the directory of the real `ai_edge_litert`. If there is none, raise an error that names `purpose`."""
    spec = _find_litert()
    if spec is None or spec.origin is None:
        raise UnsupportedError(f"{purpose} requires LiteRT: run pip install ai-edge-litert")
    return Path(spec.origin).parent


def get_original_module(module: ModuleType, purpose: str) -> ModuleType:
    """Return `module`, a submodule of `ai_edge_litert`, or LiteRT's own version if `module` is a shim."""
    path = Path(module.__file__ or "")
    if not path.is_relative_to(SHIM_DIRECTORY):
        return module
    return _load_shadowed_module(get_litert_directory(purpose) / path.name)


def get_vendor_option(module_name: str, name: str) -> object:
    """Return one of the classes for other hardware that LiteRT's `options` re-exports. nnjit ignores their values."""
    for prefix, vendor in {
        "Qualcomm": "qualcomm",
        "IntelOpenVino": "intel_openvino",
        "AppleCoreAi": "apple_coreai",
    }.items():
        if name.startswith(prefix) and _find_litert():
            return getattr(importlib.import_module(f"ai_edge_litert.{vendor}_options"), name)
    raise AttributeError(f"module {module_name!r} has no attribute {name!r}")


def _find_litert() -> ModuleSpec | None:
    spec = PathFinder.find_spec("ai_edge_litert", [entry for entry in sys.path if entry != str(SHIM_DIRECTORY)])
    return spec if spec and spec.origin else None  # a directory that an uninstall left behind has no origin


@cache
def _load_shadowed_module(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"ai_edge_litert._shadowed_{path.stem}", path)
    assert spec is not None
    return _execute_module(spec)


def _execute_module(spec: ModuleSpec) -> ModuleType:
    assert spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
