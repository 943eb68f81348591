"""What a cycle took, in the terms that the planner learns from."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import perf_counter


class Stopwatch:
    """Plain steps are pipelined wherever they last, so each is timed as a pipelined one."""

    def __init__(self, clock: Callable[[], float] = perf_counter) -> None:
        self.draft_seconds: float | None = None
        self._clock = clock
        self._started = self._built = self._stopped = 0.0

    def start(self) -> None:
        self._started, self.draft_seconds = self._clock(), None

    @contextmanager
    def drafting(self) -> Iterator[None]:
        began = self._clock()
        yield
        self.draft_seconds = self._clock() - began

    def graph_is_built(self) -> None:
        self._built = self._clock()

    def stop(self, is_plain: bool, began_early: bool, began_next: bool) -> float | None:
        """The cycle's seconds without the draft's, or None where the clock cannot tell."""
        previous, self._stopped = self._stopped, self._clock()
        seconds = self._stopped - self._started
        if began_early != began_next:
            return None  # the first or last of a pipelined run holds more or less than one pass
        if began_early:
            # The pass ran on while the caller had the last token, so a slow caller hides its end.
            away = self._started - previous
            return seconds + away if away < seconds else None
        if is_plain and self.draft_seconds is None:
            building = self._built - self._started
            return max(building, seconds - building)  # pipelined, the two would overlap
        return seconds - (self.draft_seconds or 0.0)
