"""When the fast path is tried again, after one that served no step."""

from __future__ import annotations

_LONGEST_WAIT = 63


class Retries:
    """Such a path costs more than it saves, as when each step trains other layers or experts."""

    def __init__(self) -> None:
        self._steps_left = self._next_wait = 0

    def path_ended(self, has_served: bool) -> None:
        """The wait doubles with each path in a row that was made in vain."""
        if has_served:
            self._steps_left = self._next_wait = 0
        else:
            self._steps_left = self._next_wait
            self._next_wait = min(2 * self._next_wait + 1, _LONGEST_WAIT)

    def count_full_step(self) -> bool:
        """Returns whether a path may be made after it."""
        is_due = not self._steps_left
        self._steps_left = max(0, self._steps_left - 1)
        return is_due
