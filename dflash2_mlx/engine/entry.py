"""One conversation in the prefix cache: its caches, and the points that it can go back to."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from ..decoding.decoder import Decoder
from ..decoding.prefix import Prefix, SavedPoint
from ..decoding.prompt import Prompt
from ..decoding.sequence import Sequence
from ..decoding.settings import Settings

_MOST_POINTS = 8


@dataclass(eq=False)
class Entry:
    prefix: Prefix
    points: list[SavedPoint] = field(default_factory=list)  # by length; they share its attention KV
    named: tuple[int, ...] = ()  # lengths at which its latest prompt expects others to diverge
    borrowed: int = 0  # rows of a fork, which are another's until it has read one more

    def start(
        self, decoder: Decoder, prompt: Prompt, settings: Settings, fork: int | None
    ) -> Sequence:
        """A sequence on this entry, which saves the prompt's points and the one at `fork`."""
        # A bare prompt names no point, and is saved whole: for other choices, or a second try.
        self.named = prompt.save_points or (len(prompt.tokens) - 1,)
        points = (*self.named, fork) if fork else self.named
        return decoder.start(self.prefix, replace(prompt, save_points=points), settings)

    def add(self, points: Iterable[SavedPoint]) -> None:
        # A newer point wins: the last one then shares its arrays with the prefix.
        by_length = {point.length: point for point in [*self.points, *points] if point.length}
        self.points = [by_length[length] for length in sorted(by_length)]
        while len(self.points) > _MOST_POINTS:
            self.drop_point()

    @property
    def has_spare_point(self) -> bool:
        return any(point.length not in self.named for point in self.points[:-1])

    def drop_point(self) -> None:
        """Drops the point that saves the fewest rows, but never the last."""
        lengths = [0, *(point.length for point in self.points)]

        def worth(index: int) -> tuple[bool, int]:
            return lengths[index + 1] in self.named, lengths[index + 1] - lengths[index]

        del self.points[min(range(len(self.points) - 1), key=worth)]

    def loses_only_its_reply_at(self, length: int) -> bool:
        return length >= min(self.named[-1], len(self.prefix.tokens))
