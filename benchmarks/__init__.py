"""Benchmarks against other runtimes. Run each from the repository's root, as `python -m benchmarks.NAME`."""

import sys
from pathlib import Path

# Synthetic models are built with the tests' model writer.
sys.path.append(str(Path(__file__).resolve().parent.parent / "tests"))
