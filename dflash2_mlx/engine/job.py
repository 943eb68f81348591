"""What other threads give the engine and get back. No MLX array crosses."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from time import monotonic

from ..decoding.prompt import Prompt
from ..decoding.settings import Settings
from .disk.folder import Name

Remover = Callable[[set[Name]], None]  # returns once the files are gone


class Retention:
    """What a client has said about keeping its conversation.

    One is shared by the turns of a stored conversation; any other request has its own.
    Any thread may use it, as its flags are only ever set and its files only added to.
    """

    def __init__(self) -> None:
        self.is_off_disk = self.is_deleted = False
        self._files: dict[Remover, set[Name]] = {}
        self._followers: set[Retention] = set()

    @property
    def may_be_written(self) -> bool:
        return not (self.is_off_disk or self.is_deleted)

    def add_files(self, names: Iterable[Name], remover: Remover) -> None:
        """Notes files that hold the conversation. Call it before they are written."""
        self._files.setdefault(remover, set()).update(names)

    def follow(self, other: "Retention") -> None:
        """This conversation holds text of the other, so it is kept no longer than that."""
        other._followers.add(self)
        if not other.may_be_written:
            self.is_off_disk = True

    def delete(self) -> None:
        """Removes its files and its followers', and waits for that. Memory lets go before the next
        job starts."""
        waiting, done = {self}, set()
        while waiting:
            done.add(each := waiting.pop())
            each.is_deleted = True
            for remove, names in list(each._files.items()):
                remove(names)
            waiting |= each._followers - done


@dataclass(frozen=True)
class Started:
    cached_tokens: int


@dataclass(frozen=True)
class Prefilled:
    """A chunk of the prompt has been read."""

    tokens: int  # so far, with the cached ones; the whole prompt's after its last chunk


@dataclass(frozen=True)
class Emitted:
    id: int
    from_draft: bool
    logprob: float | None = None  # after bias, penalties and grammar; before the sampler
    top_logprobs: tuple[tuple[int, float], ...] = ()  # best first, and none that is impossible


@dataclass(frozen=True)
class Decoded:
    """One cycle's tokens. The first time, the lone token of the prompt's pass."""

    tokens: list[Emitted]
    rejected: int  # drafts that were verified and not emitted
    finish_reason: str | None  # "length", or "stop": then the last token is an end token


@dataclass(frozen=True)
class Failed:
    error: Exception  # a DFlashError if the request is at fault; Stopping; or a fault of ours


Update = Started | Prefilled | Decoded | Failed


class Busy(Exception):
    """The queue is full."""


class Stopping(Exception):
    """The engine is shutting down."""


@dataclass(eq=False)
class Job:
    """One reply that the engine is asked for.

    `listener` is called on the engine's thread, or by `Engine.fail_all`, so it must not block. Its
    last update is `Failed`, or `Decoded` with a finish reason, unless the job is cancelled.
    """

    prompt: Prompt
    settings: Settings
    top_logprobs: int | None = None  # None for no log-probabilities at all
    listener: Callable[[Update], None] = lambda _: None
    cancelled: bool = False
    retention: Retention = field(default_factory=Retention)
    only_reads: bool = False  # it fills the prefix cache, and ends with no token
    made_at: float = field(default_factory=monotonic)

    def __post_init__(self) -> None:
        self.prompt = self.prompt.cut_for(self.settings)  # before its key is looked up

    def cancel(self) -> None:
        """Stops the job after the running cycle or chunk. Any thread may call it."""
        self.cancelled = True
