"""Adapts what an operator's `lower` function returns to what the tracer expects."""

from collections.abc import Sequence

from nnjit.ir import Value
from nnjit.ir.program import BoundedDynamicResult
from nnjit.ops.quantization import Tensor
from nnjit.support.errors import InvalidModelError

type Result = Value | Tensor | BoundedDynamicResult


def normalize_results(returned: Result | Sequence[Result], output_count: int) -> list[Value | BoundedDynamicResult]:
    """Return one result for each of the operator's `output_count` outputs, without quantisation parameters."""
    results = [returned] if isinstance(returned, Value | Tensor | BoundedDynamicResult) else returned
    if len(results) != output_count:
        raise InvalidModelError(f"output count must be {len(results)} for these inputs and options, not {output_count}")
    return [result.value if isinstance(result, Tensor) else result for result in results]
