import gc
import os
from pathlib import Path

import pytest

from nnjit.compiler.pipeline import Compilation
from support.x86_emulation import list_runnable_isas, use_isa

SHARED = Path(__file__).resolve().parents[2] / "shared"


def pytest_collection_finish():
    """Collect garbage less often, since a full collection scans all collected tests."""
    gc.set_threshold(50_000)


@pytest.fixture(params=["native", "reference"])
def backend(request):
    return request.param


@pytest.fixture(params=[name for name in list_runnable_isas() if not name.endswith("vbmi")])
def isa(request):
    """Each instruction set that this processor runs or can emulate. Only the property tests omit VBMI."""
    with use_isa(request.param):
        yield request.param


@pytest.fixture
def compilations(monkeypatch):
    """Each run of the compiler from a graph to an artifact, as a list that grows."""
    finished, initialize = [], Compilation.__init__

    def record(compilation, *arguments, **options):
        initialize(compilation, *arguments, **options)
        finished.append(compilation)

    monkeypatch.setattr(Compilation, "__init__", record)
    return finished


@pytest.fixture(scope="session")
def shared():
    """The directory of real models and vectors beside the project."""
    if not SHARED.is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs the models and vectors in {SHARED}")
    return SHARED


@pytest.fixture(scope="session", autouse=True)
def _configure_environment(tmp_path_factory):
    """Tests neither read nor fill the user's cache of compiled code, and every pass is verified."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NNJIT_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("NNJIT_VERIFY", "1")
        yield
