"""The delegate's report: delegated nodes, nodes left to LiteRT, and partition timings."""

from dataclasses import dataclass
from typing import NamedTuple


class Decision(NamedTuple):
    subgraph: str
    node: int
    operator: str
    reason: str | None
    """Why the node was left to LiteRT, or None if it was delegated."""

    def __str__(self) -> str:
        location = f"node {self.node}" + (f" of {self.subgraph!r}" if self.subgraph else "")
        return f"{location}, {self.operator!r}: {self.reason or 'taken'}"


@dataclass
class Partition:
    """Nodes that run as one compiled model. Runs are counted and timed only with `profile=True`."""

    nodes: tuple[int, ...]
    runs: int = 0
    seconds: float = 0.0

    def __str__(self) -> str:
        timing = f": {self.runs} runs, {1e3 * self.seconds / self.runs:.3f} ms each" if self.runs else ""
        return f"{len(self.nodes)} node(s) from node {self.nodes[0]}{timing}"


@dataclass(frozen=True)
class Report:
    taken: tuple[Decision, ...]
    left: tuple[Decision, ...]
    partitions: tuple[Partition, ...]

    def __str__(self) -> str:
        node_count = len(self.taken) + len(self.left)
        return "\n".join(
            [
                f"nnjit took {len(self.taken)} of {node_count} nodes, in {len(self.partitions)} partition(s)",
                *(f"  took {partition}" for partition in self.partitions),
                *(f"  left {decision}" for decision in self.left),
            ]
        )
