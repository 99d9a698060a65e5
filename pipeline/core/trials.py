"""Limits a search by the number of its trials, so that a busy host reaches the same result as an idle one."""

from __future__ import annotations

import time


class TrialLimit:
    """Counts the trials of one search. Time limits it only where the user has set a time."""

    def __init__(
        self, trials: int, seconds: float | None = None, *, trials_key: str = "", seconds_key: str = ""
    ) -> None:
        """Starts the count and the clock. The keys name the settings that the two limits come from."""
        self.enabled = trials > 0 and seconds != 0
        self.used = 0
        self.reached = ""  # the key of the limit that refused a trial
        self._trials, self._trials_key, self._seconds_key = trials, trials_key, seconds_key
        self._deadline = None if seconds is None else time.monotonic() + seconds

    @property
    def seconds_left(self) -> float | None:
        """Says how long a trial may still take; None if no time is set."""
        return None if self._deadline is None else max(0.0, self._deadline - time.monotonic())

    def in_time(self) -> bool:
        """Says whether work that does not count as a trial may go on."""
        if self.seconds_left == 0:
            self.reached = self._seconds_key
        return self.seconds_left != 0

    def start_trial(self) -> bool:
        """Counts one trial, or returns False if no more are allowed."""
        if not self.in_time():
            return False
        if self.used >= self._trials:
            self.reached = self._trials_key
            return False
        self.used += 1
        return True
