"""Changing a model file or a cache entry does not affect a running process. A plain mapping would raise SIGBUS."""

import pytest

from support.processes import run_python
from support.small_models import write_dense_layers

SCRIPT = """
    import os, subprocess, sys, time
    from pathlib import Path
    import numpy as np

    # This runs before nnjit's handler, so the parent can change the files before the child has its own leases.
    os.register_at_fork(after_in_child=lambda: time.sleep(0.3))
    import nnjit

    path, change, changer = Path(sys.argv[1]), sys.argv[2], sys.argv[3]
    model = nnjit.load(path)
    one, x = model.compile(signature="one"), np.arange(9 * 1500, dtype=np.float32).reshape(9, -1) % 7
    expected = np.concatenate([one.run(row[None])[0] for row in x])
    files = [path, *(x for x in Path(os.environ["NNJIT_CACHE_DIR"]).iterdir() if x.stat().st_size > 2**20)]
    assert len(files) == 2 and all(str(file) in Path("/proc/self/maps").read_text() for file in files)

    def change_files():
        for file in files:
            subprocess.run(["sh", "-c", change, file], check=True)

    def check_results():
        np.testing.assert_array_equal(one.run(x[:1])[0], expected[:1])
        for options in ({}, {"cache": False}):  # the second reads the weights from the model file again
            np.testing.assert_array_equal(model.compile(signature="many", **options).run(x)[0], expected)

    if changer == "no fork":
        change_files()
        check_results()
    else:
        reader, writer = os.pipe()
        child = os.fork()
        if (changer == "child") == (child == 0):
            change_files()
            os.write(writer, b".")
        else:
            os.read(reader, 1)
        check_results()
        if not child:
            os._exit(0)
        assert os.wait()[1] == 0
"""
CHANGES = {
    "truncate": ': >"$0"',
    "overwrite": 'dd if=/dev/zero of="$0" bs=1M count=17 conv=notrunc status=none',
    "replace": 'echo other >"$0.new" && mv "$0.new" "$0"',
}


@pytest.fixture(scope="module")
def large_model():
    """Each signature stores the weights, so the file exceeds the 16 MiB from which it is mapped."""
    return write_dense_layers(1500)


@pytest.mark.parametrize(
    ("change", "changer"),
    [
        *((change, "no fork") for change in CHANGES),
        ("truncate", "parent"),
        ("overwrite", "parent"),
        ("overwrite", "child"),
    ],
)
def test_changing_a_file_does_not_change_results(change, changer, large_model, tmp_path):
    path = tmp_path / "model.tflite"
    path.write_bytes(large_model)
    run_python(SCRIPT, path, CHANGES[change], changer, NNJIT_CACHE_DIR=tmp_path / "cache")
