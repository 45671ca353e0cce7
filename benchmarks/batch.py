"""Throughput of `nnjit run` on a directory of photos, with one worker, two workers, and a local Dask cluster of two.

Times cover the whole command, including start-up. Exits 1 if the configurations' output rows differ.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from distributed import LocalCluster
from PIL import Image

IMAGE_SIZE = (1280, 960)
ROUND_COUNT = 3


def write_photos(photo: Path, directory: Path, count: int) -> None:
    """Write `count` files: hard links to ten rotations of `photo`."""
    directory.mkdir()
    image = Image.open(photo).convert("RGB").resize(IMAGE_SIZE)
    for index in range(count):
        if index < 10:
            image.rotate(3 * index).save(directory / f"{index}.jpg")
        else:
            (directory / f"{index}.jpg").hardlink_to(directory / f"{index % 10}.jpg")


def time_batch(model: Path, directory: Path, *flags: str) -> tuple[float, bytes]:
    start_time = time.perf_counter()
    command = [sys.executable, "-m", "nnjit", "run", model, directory, "--threads", "1", *flags]
    rows = subprocess.run(command, check=True, capture_output=True).stdout
    return time.perf_counter() - start_time, rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("photo", type=Path)
    parser.add_argument("--files", type=int, default=2000)
    arguments = parser.parse_args()

    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as cluster,
    ):
        directory = Path(temporary_directory, "photos")
        write_photos(arguments.photo, directory, arguments.files)
        configurations = {
            "one worker": ("--workers", "1"),
            "two workers": ("--workers", "2"),
            "cluster of two": ("--scheduler", cluster.scheduler_address),
        }
        rounds = [
            {name: time_batch(arguments.model, directory, *flags) for name, flags in configurations.items()}
            for _ in range(ROUND_COUNT)
        ]

    best_seconds = {name: min(results[name][0] for results in rounds) for name in configurations}
    for name, seconds in best_seconds.items():
        print(f"{name:15} {arguments.files / seconds:6.0f} files/s  {best_seconds['one worker'] / seconds:.2f}x")
    if len({rows for results in rounds for _, rows in results.values()}) != 1:
        sys.exit("the rows differ")
    print("the rows are the same")


if __name__ == "__main__":
    main()
