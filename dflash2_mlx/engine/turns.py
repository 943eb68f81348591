"""Whose turn it is, who shares it, and how a long chunk gives way."""

from collections.abc import Callable

from ..loading.capacity import SHRUNK_CHUNK
from ..overlap import common_length
from .live import LiveJob

# A pass over so few of a prompt's tokens costs about what reading the weights does.
_FEW_TOKENS = 16
# A job with no more than this left to read may run in the pauses of another's chunk.
_SHORT_PROMPT = 2048
# The most tokens that are read in such a pause. A prompt with no more left does not pause.
# It is the chunk that `Capacity` always leaves room for.
SMALL_CHUNK = SHRUNK_CHUNK


def next_turn(ready: list[LiveJob], packs: Callable[[], bool]) -> list[LiveJob]:
    """The job that has had the least time, and those that can share its pass. So neither prompts
    nor replies starve the other. `packs` says whether the model takes several prompts at once."""
    first = min(ready, key=lambda live: live.seconds)
    if not first.sequence.is_reading:
        return [live for live in ready if not live.sequence.is_reading]
    sharing = list(filter(_has_few_tokens_next, ready))
    return sharing if first in sharing and len(sharing) > 1 and packs() else [first]


def is_worth_waiting_for(live: LiveJob, prompt: list[int], cached: int) -> bool:
    """Whether it is on its way to a point that `prompt` extends, well past its `cached` tokens.
    A few are sooner read again, in the same pass."""
    coming = [end for end in live.sequence.to_save if cached + _FEW_TOKENS < end < len(prompt)]
    return bool(coming) and coming[0] <= common_length(live.job.prompt.key, prompt)


def is_short(live: LiveJob) -> bool:
    """The vision tower borrows the memory of a whole chunk, so it cannot run in one's pause."""
    return live.unread <= _SHORT_PROMPT and _is_past_its_images(live)


def starting_seconds(new: LiveJob, others: list[LiveJob]) -> float:
    """A job starts level with those that it competes with most."""
    alike = [live for live in others if is_short(live) == is_short(new)]
    return min((live.seconds for live in alike or others), default=0.0)


class Pauses:
    """The time of one chunk, of which short jobs get half while there are any."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self.seconds = 0.0  # that they have had
        self._clock, self._even_at = clock, clock()

    @property
    def is_due(self) -> bool:
        return self._clock() > self._even_at

    def add(self, seconds: float) -> None:
        self.seconds += seconds
        self._even_at += 2 * seconds

    def pass_up(self) -> None:
        """Time that nobody wanted is not owed to those who come later."""
        self._even_at = max(self._even_at, self._clock())


def _is_past_its_images(live: LiveJob) -> bool:
    prefix = live.sequence.prefix
    return all(span.stop <= len(prefix.tokens) for span in prefix.spans)


def _has_few_tokens_next(live: LiveJob) -> bool:
    sequence = live.sequence
    if sequence.prefix.cuts:  # a shared pass would give its rows other bits
        return False
    start = len(sequence.prefix.tokens)
    most = min(_FEW_TOKENS, sequence.settings.prefill_step_size)
    return _is_past_its_images(live) and 0 < sequence.next_stop - start <= most
