"""A model's packed weights exist once, whatever signatures, shapes and processes use them."""

import errno
import tracemalloc
from unittest import mock

import numpy as np
import pytest

import nnjit
from nnjit import prims
from nnjit.artifact.weights import WeightStore
from nnjit.compiler.cpu.constants import ConstantPool
from nnjit.ir import INT32, constant
from nnjit.jit.cache import Cache, EntryWriter
from support import assert_same, random
from support.small_models import write_dense_layers

ARRAYS = {name: random((size,), "uint8") for name, size in [("a", 1000), ("b", 77), ("c", 5000)]}


def add_arrays(store, **names_by_key):
    with store.open_transaction():
        locations = [
            store.add(key, lambda name=name: np.array_split(ARRAYS[name], 3)) for key, name in names_by_key.items()
        ]
    for (segment, offset, nbytes), name in zip(locations, names_by_key.values(), strict=True):
        assert offset % 64 == 0 and segment.memory[offset : offset + nbytes].tobytes() == ARRAYS[name].tobytes()
    return locations


@pytest.fixture(params=["disk", "memory"])
def store(request, tmp_path):
    return WeightStore(Cache(tmp_path if request.param == "disk" else None), "model")


def test_equal_contents_are_stored_once(store):
    first, other, duplicate, last = add_arrays(store, first="a", other="b", duplicate="a", last="c")
    assert first == duplicate != other and len(last.segment.memory) == 1024 + 128 + 5000
    assert add_arrays(store, later="b") == [other]


def test_a_known_key_is_not_computed_again(store):
    (location,) = add_arrays(store, key="a")
    with store.open_transaction():
        assert store.add("key", pytest.fail) == location


def test_a_failed_transaction_is_rolled_back(store, tmp_path):
    with pytest.raises(KeyboardInterrupt), store.open_transaction():
        store.add("key", lambda: [ARRAYS["a"]])
        raise KeyboardInterrupt
    assert not list(tmp_path.iterdir())
    add_arrays(store, other="b", key="a")


def test_another_process_finds_the_segment_unless_it_is_damaged(tmp_path):
    key = add_arrays(WeightStore(Cache(tmp_path), "model"), first="a", second="b")[0].segment.key
    reused, new = add_arrays(WeightStore(Cache(tmp_path), "model"), first="b", second="c")
    assert reused.segment.key == key != new.segment.key
    (path,) = tmp_path.glob(f"{key}.*")
    path.write_bytes(bytes(path.stat().st_size))
    assert add_arrays(WeightStore(Cache(tmp_path), "model"), first="b")[0].segment.key != key


@pytest.mark.parametrize("capacity", [0, 500, 1024, 1100, 1500, 3000, 6160])
def test_a_full_disk_at_any_write_loses_no_weights(capacity, tmp_path):
    write = EntryWriter._write

    def write_until_full(writer, piece):
        write(writer, bytes(piece)[: max(0, capacity - writer.nbytes)])
        if writer.nbytes + len(bytes(piece)) > capacity:
            raise OSError(errno.ENOSPC, "No space left on device")

    with mock.patch.object(EntryWriter, "_write", write_until_full):
        locations = add_arrays(WeightStore(Cache(tmp_path), "model"), first="a", other="b", duplicate="a", last="c")
    assert locations[0].segment.key is None and not list(tmp_path.iterdir())


def test_a_read_only_cache_is_read_and_not_written(tmp_path):
    (stored,) = add_arrays(WeightStore(Cache(tmp_path), "model"), first="a")
    raise_read_only_error = mock.Mock(
        side_effect=OSError(errno.EROFS, "Read-only file system")
    )  # root ignores permissions
    with mock.patch("tempfile.mkstemp", raise_read_only_error), mock.patch("os.utime", raise_read_only_error):
        old, new = add_arrays(WeightStore(Cache(tmp_path), "model"), first="a", second="b")
    assert (old.segment.key, new.segment.key) == (stored.segment.key, None)


@pytest.mark.parametrize("uses_disk", [True, False])
def test_signatures_shapes_and_compiled_models_share_one_copy(uses_disk, tmp_path, compilations):
    model, cache = nnjit.load(write_dense_layers()), uses_disk and tmp_path
    for signature, shape, thread_count in [("one", (1, 512), 1), ("many", (9, 512), 2), ("one", (None, 512), 1)]:
        compiled, x = (
            model.compile(thread_count, shapes={0: shape}, cache=cache, signature=signature),
            random((shape[0] or 30, 512)),
        )
        assert_same(compiled.run(x), model.compile(backend="reference", shapes={0: x.shape}).run(x), tolerance=1e-3)
    (segment,) = {segment for compilation in compilations for segment in compilation.artifact.segments[1:]}
    assert len(compilations) == 3 and 2**20 <= len(segment.memory) < 1.1 * 2**20


def test_packing_holds_no_second_copy_of_the_weights(tmp_path):
    model = nnjit.load(write_dense_layers(4096))
    nnjit.load(write_dense_layers(64)).compile(cache=False)  # so that no import is counted
    tracemalloc.start()
    try:
        model.compile(cache=tmp_path)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert max(path.stat().st_size for path in tmp_path.iterdir()) >= 64 << 20 > 3 * peak_bytes


def test_a_row_of_sums_of_large_weights_is_computed_in_chunks(store):
    weights = np.ones((8192, 2048), np.int8)
    sums = prims.reshape(prims.reduce(constant(weights).cast(INT32), "add", 1), (1, -1))
    pool = ConstantPool(store)
    buffer = pool.add_value(sums).buffer
    tracemalloc.start()
    try:
        pool.finish([], isolates_buffers=False)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    segment, offset, nbytes = pool.locations[buffer]
    assert segment.memory[offset : offset + nbytes].view(INT32).tolist() == [2048] * 8192
    assert peak_bytes < weights.nbytes
