"""Serialises reports as strict JSON."""

import dataclasses
import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np


def to_json(report: object, indent: int | None = None) -> str:
    """Return `report` as JSON.

    A dataclass becomes an object without its `repr=False` fields. NaN and the infinities become strings.
    """
    return json.dumps(_to_json_value(report), indent=indent, allow_nan=False)


def _to_json_value(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        names = (field.name for field in dataclasses.fields(value) if field.repr)
        return {name: _to_json_value(getattr(value, name)) for name in names}
    if isinstance(value, np.ndarray | np.generic):
        is_finite = value.dtype.kind in "biu" or (value.dtype.kind == "f" and np.isfinite(np.asarray(value)).all())
        return value.tolist() if is_finite else _to_json_value(value.tolist())
    if isinstance(value, Mapping):
        return {key: _to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json_value(item) for item in value]
    if isinstance(value, complex):
        return _to_json_value([value.real, value.imag])
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    return value
