"""What other threads give the engine and get back. No MLX array crosses."""

from collections.abc import Callable
from dataclasses import dataclass, field

from ..decoding.prompt import Prompt
from ..decoding.settings import Settings
from .retention import Retention


@dataclass(frozen=True)
class Started:
    cached_tokens: int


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


Update = Started | Decoded | Failed


class Busy(Exception):
    """The queue is full."""


class Stopping(Exception):
    """The engine is shutting down."""


@dataclass(eq=False)
class Job:
    """One reply that the engine is asked for.

    `listener` is called on the engine's thread, so it must not block. Its last update is `Failed`,
    or `Decoded` with a finish reason, unless the job is cancelled.
    """

    prompt: Prompt
    settings: Settings
    top_logprobs: int | None = None  # None for no log-probabilities at all
    listener: Callable[[Update], None] = lambda _: None
    cancelled: bool = False
    retention: Retention = field(default_factory=Retention)
    only_reads: bool = False  # it fills the prefix cache, and ends with no token

    def cancel(self) -> None:
        """Stops the job after the running cycle or chunk. Any thread may call it."""
        self.cancelled = True
