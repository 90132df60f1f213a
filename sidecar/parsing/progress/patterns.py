"""Formats that users teach in their rule packs."""

from collections.abc import Sequence

import re2

from sidecar.observations import Reading
from sidecar.parsing.lines.ranks import rank_of
from sidecar.parsing.names import as_counter, as_epoch, without_averages
from sidecar.parsing.numbers import read_logged_number


class UserPatterns:
    """RE2 runs them, so none can take more than linear time."""

    def __init__(self, patterns: Sequence[str]) -> None:
        self._patterns = [re2.compile(pattern) for pattern in patterns]

    def reading(self, source: str, text: str, line: int | None = None) -> Reading | None:
        """From the first pattern that matches and captures a number."""
        for pattern in self._patterns:
            found = pattern.search(text)
            values: dict[str, float] = {}
            for name, value in found.groupdict().items() if found else ():
                if (number := read_logged_number(value or "")) is not None:
                    values[name] = number
            if values:
                return Reading(
                    source=source,
                    line=line,
                    text=text,
                    step=as_counter(values.get("step")),
                    total_steps=as_counter(values.get("total_steps")),
                    epoch=as_epoch(values.get("epoch")),
                    losses=without_averages({name: value for name, value in values.items() if "loss" in name.lower()}),
                    learning_rate=values.get("learning_rate"),
                    grad_norm=values.get("grad_norm"),
                    rank=rank_of(text),
                )
        return None
