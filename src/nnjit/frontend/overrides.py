"""The operators that users have registered. Their names are part of a model's identity in the cache."""

from typing import Any

CUSTOM_OPERATORS: dict[str, Any] = {}
"""Each is a `tflite.registry.OperatorSpec`."""
