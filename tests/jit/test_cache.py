"""The cache of compiled code. A missing or corrupt entry only causes a recompilation."""

import hashlib
import os
import stat
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

import nnjit
from nnjit.api import fingerprint
from nnjit.dispatch.host import detect_supported_targets
from nnjit.jit import cache
from nnjit.support import snapshot
from support import Input, Output, assert_same, operator, random, write_model
from support.processes import run_python
from support.small_models import make_index, write_dense_layers, write_running_sum

X = random((3, 50))
CHECKED_RUN = """
    import resource, signal, sys
    import nnjit
    from support.small_models import *

    if sys.argv[1:]:  # files cannot grow, as on a full disk
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[1]),) * 2)
    model = nnjit.load(write_quantized_network())
    print((model.compile().run(make_image())[0] == model.compile(backend="reference").run(make_image())[0]).all())
"""


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("NNJIT_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def check_scaling(factor=3.0, **options):
    x = Input(X)
    model = write_model([x], [operator("MUL", [x, [factor]], Output("float32"))])
    assert_same(nnjit.load(model).compile(**options).run(X), [X * factor], tolerance=0)


def test_a_second_start_loads_the_cached_plan(cache_directory, compilations):
    check_scaling()
    check_scaling()
    assert len(compilations) == 1
    assert stat.S_IMODE(cache_directory.stat().st_mode) == 0o700


def test_the_digest_of_a_large_file_is_reused_until_its_contents_change(tmp_path, monkeypatch):
    def write_scaling(factor):
        x = Input(X)
        path.write_bytes(write_model([x], [operator("MUL", [x, [factor]], Output("float32"))]))

    def load_and_count_digests():
        with mock.patch.object(fingerprint, "hashlib", wraps=hashlib) as spy:
            return nnjit.load(path).compile().run(X), spy.sha256.call_count

    path = tmp_path / "model.tflite"
    monkeypatch.setattr(snapshot, "_MIN_MAPPED_BYTES", 1)
    # As if the file system recorded no changes.
    monkeypatch.setattr(fingerprint, "make_key", lambda name, _, checksum: cache.make_key(name, checksum))
    for factor, expected_count in [(2.0, 1), (None, 0), (3.0, 1)]:
        if factor:
            write_scaling(current_factor := factor)
        results, digest_count = load_and_count_digests()
        assert_same(results, [X * current_factor], tolerance=0)
        assert digest_count == expected_count


def test_other_weights_and_instruction_sets_have_their_own_entries(compilations, monkeypatch):
    check_scaling(3.0)
    check_scaling(4.0)
    monkeypatch.setenv("NNJIT_ISA", "generic")
    check_scaling(3.0)
    assert len(compilations) == 2 + (len(list(detect_supported_targets())) > 1)


def test_a_stored_plan_starts_from_fresh_state(compilations):
    for _ in range(2):
        compiled = nnjit.load(write_running_sum()).compile()
        assert [compiled.run(make_index(1))[0].item() for _ in range(3)] == [2, 4, 6]
        with pytest.raises(nnjit.InputError, match="GATHER"):
            compiled.run(make_index(3))
    assert len(compilations) == 1


def flip_bit(data, position):
    return data[:position] + bytes([data[position] ^ 1]) + data[position + 1 :]


DAMAGE = {
    "emptied": lambda data, _: b"",
    "truncated": lambda data, _: data[: len(data) // 2],
    "extended": lambda data, _: data + bytes(64),
    "first byte": lambda data, _: flip_bit(data, 0),
    "middle byte": lambda data, _: flip_bit(data, len(data) // 2),
    "another entry": lambda _, other: other,
}


def corrupt_all_entries(cache_directory, change):
    contents = {path: path.read_bytes() for path in cache_directory.iterdir()}
    assert len(contents) > 1
    for (path, data), other in zip(contents.items(), [*contents.values()][1:] + [*contents.values()][:1], strict=True):
        path.write_bytes(change(data, other))


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_plan_is_recompiled(cache_directory, compilations, damage):
    check_scaling()
    corrupt_all_entries(cache_directory, DAMAGE[damage])
    check_scaling()
    check_scaling()
    assert len(compilations) == 2


def test_an_entry_that_others_could_have_written_is_ignored(cache_directory, compilations):
    check_scaling()
    for path in cache_directory.iterdir():
        path.chmod(0o666)
    check_scaling()
    assert len(compilations) == 2


def test_an_uncreatable_cache_directory_is_ignored(cache_directory):
    cache_directory.write_text("not a directory")
    check_scaling()
    assert cache_directory.read_text() == "not a directory"


def test_no_cache_writes_nothing(cache_directory):
    check_scaling(cache=False)
    assert not cache_directory.exists()


def test_a_full_disk_leaves_no_partial_entry(cache_directory):
    assert run_python(CHECKED_RUN, 100) == "True\n"
    assert not list(cache_directory.iterdir())


def test_processes_share_one_cache_even_with_its_machine_code_altered(cache_directory):
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(run_python, [CHECKED_RUN] * 3)) == ["True\n"] * 3
    assert run_python(CHECKED_RUN) == "True\n"
    corrupt_all_entries(cache_directory, DAMAGE["middle byte"])
    assert run_python(CHECKED_RUN) == "True\n"


def test_trim_evicts_least_recently_used_entries_and_keeps_other_files(cache_directory, monkeypatch):
    monkeypatch.setenv("NNJIT_MAX_CACHE_BYTES", str(3 << 20))
    store, megabyte = cache.Cache(cache_directory), [bytes(10**6)]
    for age, key in enumerate("abc"):
        store.write(key, megabyte)
        os.utime(next(cache_directory.glob(f"{key}.*")), (age, age))
    (cache_directory / "notes.txt").write_text("not an entry")
    store.read("a")
    store.write("d", megabyte)
    store.trim()
    assert [key for key in "abcd" if store.read(key) is not None] == ["a", "c", "d"]
    cache.clear()
    assert [path.name for path in cache_directory.iterdir()] == ["notes.txt"]


def test_a_cache_with_many_entries_is_listed_only_when_it_may_exceed_the_limit(cache_directory, monkeypatch):
    monkeypatch.setenv("NNJIT_MAX_CACHE_BYTES", "1000000")
    store = cache.Cache(cache_directory)
    with mock.patch.object(cache, "_list_entries", wraps=cache._list_entries) as list_entries:
        for index in range(600):
            store.write(str(index), [bytes(2000 - 16)])
            if index >= 299:
                store.trim()
        assert list_entries.call_count == 3  # at 300 entries, and twice at 501
        assert 900_000 <= cache.info().bytes <= 1_000_000 and store.read("599") is not None
    (ledger,) = cache_directory.glob("*ledger")
    for damaged in (b"", b"odd", bytes(16)):
        ledger.write_bytes(damaged)
        store.write("large", [bytes(300_000)])
        store.trim()
        assert cache.info().bytes <= 1_000_000 and store.read("large") is not None
    cache.clear()
    assert not list(cache_directory.iterdir())


@pytest.mark.parametrize("sizes", [[], [2**62] * 256], ids=["truncated", "overflowing"])
def test_a_ledger_with_a_valid_time_and_damaged_sizes_is_ignored(sizes, cache_directory, monkeypatch):
    monkeypatch.setenv("NNJIT_MAX_CACHE_BYTES", "1000000")
    store = cache.Cache(cache_directory)
    for index in range(300):
        store.write(str(index), [bytes(2000)])
    store.trim()
    (ledger,) = cache_directory.glob("*ledger")
    ledger.write_bytes(ledger.read_bytes()[:8] + np.array(sizes, np.int64).tobytes())
    store.write("large", [bytes(500_000)])
    store.trim()
    assert cache.info().bytes <= 1_000_000


def test_an_entry_over_the_limit_evicts_no_other(cache_directory, monkeypatch):
    monkeypatch.setenv("NNJIT_MAX_CACHE_BYTES", "1000000")
    store = cache.Cache(cache_directory)
    for key, nbytes in [("a", 400_000), ("b", 400_000), ("oversized", 1_000_000)]:
        store.write(key, [bytes(nbytes)])
    store.trim()
    assert sorted(path.stem for path in cache_directory.iterdir()) == ["a", "b"]


def test_a_model_over_the_limit_runs_and_leaves_the_others_cached(compilations, monkeypatch):
    monkeypatch.setenv("NNJIT_MAX_CACHE_BYTES", "2000000")
    check_scaling()
    model, x = nnjit.load(write_dense_layers(1024)), random((1, 1024))
    assert_same(model.compile().run(x), model.compile(backend="reference").run(x), tolerance=1e-3)
    check_scaling()
    assert len(compilations) == 2 and cache.info().bytes <= cache.info().limit == 2_000_000
