"""Writes output tensors to a file, in the format that its suffix names."""

import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from nnjit import InputError
from nnjit.ir import Array
from nnjit.tools.io.serialization import to_json


def write_outputs(outputs: Mapping[str, Array], path: Path) -> None:
    """Write all `outputs` as .npz or .json, or the only one as .npy, .txt or .bin."""
    suffix = path.suffix.lower()
    if suffix == ".json":
        path.write_text(to_json(outputs) + "\n")
        return
    arrays = {name: array.astype(np.bytes_) if array.dtype.kind == "O" else array for name, array in outputs.items()}
    if suffix == ".npz":
        with zipfile.ZipFile(path, "w") as archive:  # np.savez cannot take every tensor name as a keyword
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)
        return
    if suffix not in (".npy", ".txt", ".bin") or len(arrays) != 1:
        choices = ".npy, .npz, .json, .txt or .bin" if len(arrays) == 1 else ".npz or .json, for several outputs"
        raise InputError(f"{path}: the suffix must be {choices}")
    (array,) = arrays.values()
    with path.open("wb") as file:
        if suffix == ".npy":
            np.save(file, array)
        elif suffix == ".txt":
            file.writelines((item if isinstance(item, bytes) else str(item).encode()) + b"\n" for item in array.flat)
        else:
            array.tofile(file)
