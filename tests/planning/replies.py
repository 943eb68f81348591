"""Replies with the drafter's lattice at each token: recorded from the small pair, or made up."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np

from dflash2_mlx.proposers.copy import Copies, CopyProposer
from tests.support import DATA

FOLDER = DATA / "lattices"
DEPTH = 7
UNIQUE = 10**5  # a token that no reply has
TASKS = ("code", "arithmetic", "chat", "editing", "sampled-chat")
# The chance that a row of half a block is of no use. The small pair loses 1 to 10% of its tokens.
_LOSS_IN_HALF_A_BLOCK = 0.03
_STEPS_PER_NAT, _LAST_STEP = 6, 42


@dataclass(frozen=True)
class RecordedLattice:
    candidates: np.ndarray  # [DEPTH, k]
    probabilities: np.ndarray  # [DEPTH, predecessor, candidate]

    @cached_property
    def best_slots(self) -> list[int]:
        """The greedy walk, as an index into each row's candidates."""
        slots = [0]
        for row in self.probabilities:
            slots.append(int(row[slots[-1]].argmax()))
        return slots[1:]

    @cached_property
    def walk(self) -> list[int]:
        return self.candidates[range(len(self.candidates)), self.best_slots].tolist()


@dataclass(frozen=True)
class Reply:
    prompt: list[int]
    tokens: list[int]
    lattices: list[RecordedLattice]  # lattice i has token i as its anchor
    is_sampled: bool = False
    # Past the recorded depth, the chance that one more row is still of use. At this one, a block of
    # 16 gains about what it does with the small pair.
    stamina: float = 0.85
    knows_its_limit: bool = True  # whether the rows of no use say so, by even probabilities

    def lattice_of_depth(self, anchor: int, depth: int) -> RecordedLattice:
        """What a drafter of whole blocks gives for half a block, or for two. A row past the
        recorded ones is the last of a later anchor's lattice."""
        random, own = np.random.default_rng([anchor, len(self.prompt)]), self.lattices[anchor]
        rows = list(zip(own.candidates, own.probabilities, strict=True))[:depth]
        for later in range(anchor + 1, len(self.tokens) - DEPTH)[: max(depth - DEPTH, 0)]:
            lattice, before = self.lattices[later], self.tokens[later + DEPTH - 1]
            row = lattice.probabilities[-1, (lattice.candidates[-2] == before).argmax()]
            rows.append((lattice.candidates[-1], np.tile(row, (len(row), 1))))
        if depth < DEPTH:
            of_use = random.geometric(_LOSS_IN_HALF_A_BLOCK) - 1
        else:
            of_use = DEPTH + random.geometric(1 - self.stamina) - 1
        k = own.probabilities.shape[-1]
        stated = np.full(k, 1 / k) if self.knows_its_limit else 0.9 * 0.1 ** np.arange(k)
        useless = 10**7 + np.arange(len(own.candidates[0])), np.tile(stated, (k, 1))
        rows = [*rows[:of_use], *[useless] * depth][:depth]
        return RecordedLattice(*map(np.array, zip(*rows, strict=True)))


def pack(probabilities: np.ndarray) -> np.ndarray:
    """Each probability as one byte: how far its logarithm lies under its row's best."""
    below = np.log(probabilities.max(axis=-1, keepdims=True) / np.maximum(probabilities, 1e-30))
    return np.minimum(np.round(below * _STEPS_PER_NAT), _LAST_STEP).astype(np.uint8)


def unpack(steps: np.ndarray) -> np.ndarray:
    weights = np.exp(np.arange(_LAST_STEP + 1, dtype=np.float32) / -_STEPS_PER_NAT)
    weights[_LAST_STEP] /= 4  # the last step stands for all that is less likely
    weights = weights[steps]
    return weights / weights.sum(axis=-1, keepdims=True)


@cache
def recorded(task: str, index: int) -> Reply:
    with np.load(FOLDER / f"{task}.npz") as file:
        prompt, tokens, candidates, steps = (
            file[f"{name}{index}"] for name in ("prompt", "tokens", "candidates", "steps")
        )
    lattices = list(map(RecordedLattice, candidates, unpack(steps)))
    return Reply(prompt.tolist(), tokens.tolist(), lattices, is_sampled=task == "sampled-chat")


def with_useless_drafter(reply: Reply) -> Reply:
    """The drafter is as sure of itself as before, and never right."""
    wrong = np.tile(10**6 + np.arange(16), (DEPTH, 1))
    return replace(reply, lattices=[replace(each, candidates=wrong) for each in reply.lattices])


def made_up(
    tokens: list[int], skill: float | Callable[[int], float], seed: int = 0, prompt=(UNIQUE,)
) -> Reply:
    """The drafter's first candidate is right about `skill` of the time, and it knows so."""
    random, lattices = np.random.default_rng(seed), []
    for anchor in range(len(tokens) - 1):
        level = skill(anchor) if callable(skill) else skill
        best = np.clip(random.normal(level, 0.15, (DEPTH, 1)), 0.02, 0.97)
        chances = np.hstack([best, (1 - best) * [0.4, 0.2, 0.1]])  # the rest is "none of them"
        slots = (chances.cumsum(axis=1) < random.random((DEPTH, 1))).sum(axis=1)
        candidates = random.integers(10**6, 10**7, (DEPTH, 4))
        for row, slot, token in zip(candidates, slots, tokens[anchor + 1 :][:DEPTH], strict=False):
            if level > 0 and slot < 4:
                row[slot] = token
        shares = chances / chances.sum(axis=1, keepdims=True)
        lattices.append(RecordedLattice(candidates, np.repeat(shares[:, None], 4, axis=1)))
    return Reply(list(prompt), tokens, lattices)


def copies_after(text) -> Copies:
    """The last token of `text` is the anchor."""
    index = CopyProposer().new_state()
    index.observe(list(text[:-1]))
    return index.copies(text[-1])
