"""What the benchmark is asked to time. A field is named as its flag."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from dflash2_mlx.checks import MAX_BLOCK_SIZE, number, whole_number
from dflash2_mlx.config import refuse_given
from dflash2_mlx.decoding.settings import MAX_TREE_ROWS
from dflash2_mlx.errors import DFlashError
from dflash2_mlx.ranks.launcher import launched

from .prompts import Texts, bundled_texts, read_texts

_LONGEST_CONTEXT = 2**21
_MOST_CLIENTS = 256
_NOT_FOR_SERVER = ["loops", "block_size", "sampling", "turn", "clients", "exact"]
_NOT_FOR_PASSES = ["server", *_NOT_FOR_SERVER, "tasks", "prompts", "limit", "context"]


@dataclass(frozen=True)
class BenchConfig:
    max_tokens: int
    repeats: int
    draft_model: Sequence[str] = ()  # several make a race
    loops: Sequence[str] | None = None
    block_size: Sequence[int] | None = None
    clients: Sequence[int] | None = None
    server: bool = False
    passes: Sequence[int] | None = None  # contexts; empty for the usual ones
    tasks: Sequence[str] | None = None
    prompts: str | None = None
    limit: int | None = None
    sampling: Sequence[str] | None = None
    context: int | None = None
    turn: float | None = None
    exact: bool = False

    def __post_init__(self) -> None:
        self._check_modes()
        self._check_numbers()
        if len(self.draft_model) > 1:
            self._check_race()

    @property
    def has_drafted_loop(self) -> bool:
        return not set(self.loops or ["auto"]) <= {"plain", "copy"}

    def texts(self) -> Texts:
        path = None if self.prompts is None else Path(self.prompts).expanduser()
        texts = read_texts(path) if path else bundled_texts()
        return {task: texts[task][: self.limit] for task in self.tasks or texts}

    def check_without_drafter(self) -> None:
        if self.passes is None and self.has_drafted_loop:
            other = "" if self.clients or self.server else ", or use --loops plain copy"
            raise DFlashError(f"The benchmark needs a drafter. Name one with --draft-model{other}.")

    def _check_modes(self) -> None:
        if self.passes is not None:
            refuse_given(vars(self), _NOT_FOR_PASSES, "has no use with --passes")
        if self.server:
            refuse_given(vars(self), _NOT_FOR_SERVER, "has no use with --server")
        if self.clients:
            refuse_given(vars(self), ["loops", "block_size"], "has no use with --clients")
        if "official" in (self.loops or ()) and launched():
            raise DFlashError(
                "The official loop cannot run on several ranks. Drop it from --loops."
            )
        if self.prompts is not None:
            refuse_given(vars(self), ["tasks"], "chooses among the bundled prompts, not yours")

    def _check_numbers(self) -> None:
        whole_number("--max-tokens", self.max_tokens, 2)
        whole_number("--repeats", self.repeats)
        for context in self.passes or ():
            whole_number("--passes", context, 1, _LONGEST_CONTEXT)
        for clients in self.clients or ():
            whole_number("--clients", clients, 1, _MOST_CLIENTS)
        for flag, value in (("--limit", self.limit), ("--context", self.context)):
            if value is not None:
                whole_number(flag, value, 1, _LONGEST_CONTEXT)
        if self.turn is not None:
            number("--turn", self.turn, 0.1)
        for block_size in self.block_size or ():
            whole_number("--block-size", block_size, 1, MAX_BLOCK_SIZE)
            if "tree" in (self.loops or ()):
                whole_number("With a tree, --block-size", block_size, 2, MAX_TREE_ROWS)

    def _check_race(self) -> None:
        """Refuses the modes that would leave some of several drafters unused."""
        reason = "cannot race several drafters; it times the one that --draft-model names"
        refuse_given(vars(self), ["server", "clients", "passes"], reason)
        if not self.has_drafted_loop:
            raise DFlashError(
                "None of these --loops uses a drafter, so there is nothing to race. "
                "Add walk, tree or auto."
            )
