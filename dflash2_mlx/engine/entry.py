"""One conversation in the prefix cache: its caches, and the points that it can go back to."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import pairwise

from ..decoding.decoder import Decoder
from ..decoding.prefix import Prefix, SavedPoint
from ..decoding.prompt import Prompt
from ..decoding.sequence import Sequence
from ..decoding.settings import Settings
from .job import Retention

_MOST_POINTS = 8
# A later prompt may differ anywhere in a long turn, and most often near its end, as a date does.
_LONG_TURN, _NEAR_THE_END = 1024, 512
_GRID = 256  # so that turns which differ in length still have points in common


@dataclass(eq=False)
class Entry:
    prefix: Prefix
    points: list[SavedPoint] = field(default_factory=list)  # by length; they share its attention KV
    named: tuple[int, ...] = ()  # lengths at which its latest prompt expects others to diverge
    borrowed: int = 0  # rows of a fork, which are another's until it has read one more
    retention: Retention = field(default_factory=Retention)  # that of its latest request

    def start(
        self,
        decoder: Decoder,
        prompt: Prompt,
        settings: Settings,
        fork: int | None,
        saves_inside_turns: bool = True,
    ) -> Sequence:
        """A sequence on this entry, which saves the prompt's points, some inside its long turns,
        and the one at `fork`."""
        # A bare prompt names no point, and is saved whole: for other choices, or a second try.
        self.named = prompt.save_points or (len(prompt.tokens) - 1,)
        if prompt.cuts:
            self.named = tuple(map(prompt.cuts.on_grid, self.named))
        read, points = len(self.prefix.tokens), (*self.named, fork) if fork else self.named
        for start, end in pairwise((0, *self.named)) if saves_inside_turns else ():
            points += _inside(max(start, read), end)
        return decoder.start(self.prefix, replace(prompt, save_points=points), settings)

    def add(self, points: Iterable[SavedPoint]) -> None:
        # A newer point wins: the last one then shares its arrays with the prefix.
        by_length = {point.length: point for point in [*self.points, *points] if point.length}
        self.points = [by_length[length] for length in sorted(by_length)]
        while len(self.points) > _MOST_POINTS:
            self.drop_point()

    @property
    def usable_points(self) -> list[SavedPoint]:
        """For an exact prompt, none whose KV has been quantized since: a cold reading would find
        those rows as they were."""
        due = self.prefix.facts.unquantized_rows
        if self.prefix.cuts and len(self.prefix.tokens) >= due:
            return [point for point in self.points if point.length >= due]
        return self.points

    def drop_exact_reply(self) -> bool:
        """Goes back to the prompt's last point, as no cold reading would give the rows of a reply.
        False if there is none."""
        cuts, self.points = self.prefix.cuts, self.usable_points
        if cuts and len(self.prefix.tokens) >= cuts.end:
            if not self.points:
                return False
            self.prefix.restore(self.points[-1])
        return True

    @property
    def has_spare_point(self) -> bool:
        return any(point.length not in self.named for point in self.points[:-1])

    @property
    def ends_with_spare_point(self) -> bool:
        """Whether the last point is an exact prompt's end, which saves a retry under one chunk."""
        cuts = self.prefix.cuts
        return bool(cuts and self.points and self.points[-1].length % cuts.grid)

    @property
    def lasting_points(self) -> list[SavedPoint]:
        """Those for the disk: the system turn's, and the newest before the reply. The one after
        the reply is of no use to a client that sends it back without its reasoning."""
        system = self.named[-2] if len(self.named) > 1 else 0
        *earlier, newest = [p for p in self.points if p.length <= self.named[-1]] or self.points
        return [*(point for point in earlier if point.length <= system), newest]

    @property
    def least_point(self) -> SavedPoint:
        """The point that is worth least, but never the last."""
        lengths = [0, *(point.length for point in self.points)]

        def worth(index: int) -> tuple[bool, bool, int]:
            before, length = lengths[index : index + 2]
            is_near_an_end = any(0 < end - length <= _NEAR_THE_END for end in self.named)
            saved = length - before
            return length in self.named, is_near_an_end and saved >= _GRID, saved

        return self.points[min(range(len(self.points) - 1), key=worth)]

    def drop_point(self) -> None:
        self.points.remove(self.least_point)

    def loses_only_its_reply_at(self, length: int) -> bool:
        return length >= min(self.named[-1], len(self.prefix.tokens))


def _inside(start: int, end: int) -> tuple[int, ...]:
    """Where to save in the unread part of a turn: near its end, and up to twice on the way."""
    if end - start < _LONG_TURN:
        return ()
    last = (end - _NEAR_THE_END) // _GRID * _GRID + _GRID
    step = max((last - start) // 3, _LONG_TURN) // _GRID * _GRID
    return tuple(range(last, start + step // 2, -step)[:3]) or (last,)
