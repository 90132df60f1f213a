"""Whether the run needs close attention. No I/O and no clock."""

from sidecar.job.state import JobView

SILENCE_SECONDS = 3.5
"""Without a step for this long, a stall may have begun."""
CALM_AFTER_SECONDS = 5.0
SHORTEST_STALL_LIMIT = 10.0
"""A `--stall-after` below this leaves no time to rest."""


class Calm:
    """A run is calm while its steps keep coming, its loss is seen, and there is no news of an incident or an attempt.

    Then the job itself shows that it is well, and every look that can be spared saves a wake-up.
    """

    def __init__(self, job: JobView, stall_after: float | None) -> None:
        self._job = job
        self._is_possible = stall_after is None or stall_after >= SHORTEST_STALL_LIMIT
        self._news: object = None
        self._since = job.now

    def holds(self, news: object) -> bool:
        """Any change in `news` ends the calm."""
        job = self._job
        advances = job.last_progress_at is not None and job.now - job.last_progress_at < SILENCE_SECONDS
        in_trouble = job.checkpoints.in_trouble or any(i.failing for i in job.incidents)
        if not (self._is_possible and advances and job.progress.losses) or in_trouble or news != self._news:
            self._since, self._news = job.now, news
        return job.now - self._since >= CALM_AFTER_SECONDS
