"""Inside a greedy cycle with the walk: its time by phase, and its drafts by position."""

import time
from collections import defaultdict
from dataclasses import dataclass
from statistics import median

import mlx.core as mx
import numpy as np

from dflash2_mlx.decoding.pair import make_pair
from dflash2_mlx.decoding.prefix import Prefix
from dflash2_mlx.decoding.sequence import Sequence
from dflash2_mlx.decoding.settings import Settings
from dflash2_mlx.loading.load import Loaded
from dflash2_mlx.sampling.acceptance import choose_rule
from dflash2_mlx.sampling.proposal import Proposal
from dflash2_mlx.target.caches.cache import TargetCache
from dflash2_mlx.target.caches.options import CacheOptions

from .prompts import Prompt


@dataclass(frozen=True)
class Position:
    """Shares of the cycles whose reply reaches this far."""

    accepted: float  # the walk was right up to here
    recall_at_1: float  # the reply's token was the row's best candidate
    recall_at_k: float  # it was among the row's candidates


@dataclass(frozen=True)
class Anatomy:
    block_size: int
    candidates: int
    phase_seconds: dict[str, float]  # medians, with a wait after each phase
    positions: list[Position]


@dataclass(frozen=True)
class _Draft:
    start: int  # the position of its first token
    candidates: list[list[int]]
    accepted: int


def dissect(loaded: Loaded, prompts: list[Prompt], block_size: int, max_tokens: int) -> Anatomy:
    assert loaded.drafter is not None
    phases: dict[str, list[float]] = defaultdict(list)
    outcomes: dict[int, list[tuple[bool, bool, bool]]] = defaultdict(list)
    for prompt in prompts:
        tokens, drafts = _generate(loaded, prompt, block_size, max_tokens, phases)
        for draft in drafts:
            for at, (row, token) in enumerate(
                zip(draft.candidates, tokens[draft.start :], strict=False)
            ):
                outcomes[at].append((at < draft.accepted, row[0] == token, token in row))
    return Anatomy(
        block_size=block_size,
        candidates=loaded.drafter.config.selector_top_k,
        phase_seconds={name: median(seconds) for name, seconds in phases.items()},
        positions=[Position(*np.mean(rows, axis=0).tolist()) for rows in outcomes.values()],
    )


def _generate(
    loaded: Loaded, prompt: Prompt, block_size: int, max_tokens: int, phases: dict[str, list[float]]
) -> tuple[list[int], list[_Draft]]:
    assert loaded.drafter is not None
    pair, rule = make_pair(loaded.model, loaded.drafter), choose_rule(None, (), fixed_walk=True)
    prefix = Prefix(loaded.model, TargetCache(loaded.model, CacheOptions()), pair)
    sequence = Sequence(prefix, prompt.tokens, Settings(max_tokens=1))
    while not sequence.advance():
        pass
    tokens, drafts, ends = sequence.tokens, [], loaded.tokenizer.eos_token_ids
    marks: list[float] = []

    def lap(phase: str, *arrays: object) -> None:
        mx.eval(arrays)
        mx.synchronize()
        marks.append(time.perf_counter())
        phases[phase].append(marks[-1] - marks[-2])

    while len(tokens) < len(prompt.tokens) + max_tokens and tokens[-1] not in ends:
        marks.append(time.perf_counter())
        lattice = prefix.lattice(tokens[-1], block_size - 1)
        no_noise = mx.zeros(lattice.candidates.shape)
        path, _ = pair.kernels.walk(lattice.scores, lattice.candidates, no_noise, mx.array([1.0]))
        lap("draft", path)
        logits = prefix.verify(tokens[-1], Proposal(path))
        lap("verify", logits)
        new = [token.id for token in rule.accept(tokens, Proposal(path), logits)]
        lap("accept")
        prefix.keep(new[:-1], list(range(1, len(new))))
        prefix.close_block()
        lap("commit", *prefix.target_arrays)
        drafts.append(_Draft(len(tokens), np.array(lattice.candidates).tolist(), len(new) - 1))
        tokens += new[: next((n + 1 for n, token in enumerate(new) if token in ends), None)]
    return tokens, drafts
