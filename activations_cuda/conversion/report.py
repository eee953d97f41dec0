"""What `convert` converted and skipped, and the statistics of the latest step."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from . import torch_private


class Row(NamedTuple):
    """One decision about one module."""

    #: As in `named_modules`.
    name: str
    #: The name of its class.
    kind: str
    converted: bool
    #: What it now does, or why it was skipped.
    detail: str


class StepStatistics:
    """The latest step of one converted model. A pickle stores none of its counters."""

    def __init__(self) -> None:
        #: The count of each event, and the bytes that it removed from autograd's saved tensors.
        self.events: Counter[str] = Counter()
        self.bytes: Counter[str] = Counter()
        self._next_index = 0

    def __reduce__(self) -> tuple[type["StepStatistics"], tuple[()]]:
        return StepStatistics, ()

    def begin_call(self, first: int, last: int) -> None:
        """Record an outermost call of the modules from index `first` to `last` in `named_modules`.

        A step can have several: TRL calls a backbone and then a head. Reset the counters when
        `first` is not above the previous call's `last`.
        """
        if first < self._next_index:
            self.events.clear()
            self.bytes.clear()
        self._next_index = last + 1

    def count_forward_event(self, event: str, count: int = 1) -> None:
        """Count `event`, unless a checkpoint is repeating it in backward."""
        if not torch_private.is_in_backward():
            self.events[event] += count

    def add_saving(self, kind: str, byte_count: int) -> None:
        self.events[kind] += 1
        self.bytes[kind] += byte_count


# The name in pickles of format 2.
Ledger = StepStatistics


class Report:
    """The rows in `converted` and `skipped`, and what has run since. It prints as a table."""

    def __init__(self, rows: Iterable[Row], statistics: StepStatistics) -> None:
        rows = list(rows)
        self.converted = [row for row in rows if row.converted]
        self.skipped = [row for row in rows if not row.converted]
        self._statistics = statistics

    @property
    def last_step(self) -> dict[str, int]:
        """The count of each event in the latest forward pass."""
        return dict(+self._statistics.events)

    @property
    def saved_bytes(self) -> int:
        """How many bytes fewer than stock PyTorch that pass saved, excluding the output layer."""
        return self._statistics.bytes.total()

    def __repr__(self) -> str:
        counts = Counter(row[1:] for row in self.converted + self.skipped)
        width = max((len(kind) for kind, _, _ in counts), default=0)
        lines = [
            f"{'converted' if converted else 'skipped':9} {count:4} x {kind:{width}}  {detail}"
            for (kind, converted, detail), count in counts.items()
        ] or ["Nothing to convert."]
        if self.last_step:
            lines.append(f"The last step saved {self.saved_bytes / 2**20:.1f} MiB:")
        for event, count in self.last_step.items():
            size = self._statistics.bytes[event]
            lines.append(f"{count:14} x {event}" + (f": {size / 2**20:.1f} MiB" if size else ""))
        return "\n".join(lines)
