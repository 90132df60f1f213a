"""Keeps a bug in one part of the tool from stopping the others."""

import logging
from collections import Counter
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from sidecar.model import BlindSpot

MAX_LOGGED_ERRORS = 3
"""For each part. A part that raises on every line would otherwise push everything else out of the log."""

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

log = logging.getLogger(__name__)


class Guard:
    """Runs parsers, detectors, sources and outputs, from any thread, and remembers which of them raised."""

    def __init__(self) -> None:
        self._failures: Counter[str] = Counter()
        self._first_errors: dict[str, str] = {}

    def call(
        self, part: str, work: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Result | None:
        """The result of `work`, or None if it raised."""
        try:
            return work(*args, **kwargs)
        except Exception as error:
            self.note_failure(part, error)
            return None

    def note_failure(self, part: str, error: Exception) -> None:
        """For a caller that catches errors itself, because it runs for every step and `call` costs too much."""
        self._failures[part] += 1
        self._first_errors.setdefault(part, f"{part} raised {type(error).__name__}")
        if self._failures[part] <= MAX_LOGGED_ERRORS:
            log.error("%s raised", part, exc_info=error)

    def blind_spots(self) -> list[BlindSpot]:
        if not (errors := list(self._first_errors.values())):
            return []
        message = (
            f"A bug in sidecar may have hidden a failure: {'; '.join(errors)}. "
            "Please report it, with the traceback from the run's sidecar.log or from --debug."
        )
        return [BlindSpot("internal_error", message)]
