"""Coverage-guided fuzzing of the .tflite reader and the NNAPI builder. It takes libFuzzer's arguments."""

import os
import sys

import atheris

with atheris.instrument_imports(include=["nnjit.tflite", "nnjit.nnapi"]):
    import nnjit.nnapi
    import nnjit.tflite  # noqa: F401

from fuzzing.damage import load_and_run

if __name__ == "__main__":
    # Far lower limits than the defaults keep each example short.
    os.environ.update(
        NNJIT_MAX_TENSOR_BYTES=str(1 << 22), NNJIT_MAX_ARENA_BYTES=str(1 << 25), NNJIT_MAX_LOOP_SECONDS="1"
    )
    atheris.Setup(sys.argv, load_and_run)
    atheris.Fuzz()
