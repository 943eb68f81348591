"""Replies with the drafter's lattice at each token: recorded from the small pair, or made up."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from dflash2_mlx.proposers.lattice import HostLattice
from tests.support import DATA

FOLDER = DATA / "lattices"
DEPTH = 7
TASKS = ("code", "arithmetic", "chat", "editing", "sampled-chat")
_STEPS_PER_NAT, _LAST_STEP = 6, 42


@dataclass(frozen=True)
class Reply:
    prompt: list[int]
    tokens: list[int]
    lattices: list[HostLattice]  # lattice i has token i as its anchor
    sampling: str = "greedy"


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
        prompt, tokens, candidates = (
            file[f"{name}{index}"].tolist() for name in ("prompt", "tokens", "candidates")
        )
        lattices = list(map(HostLattice, candidates, unpack(file[f"steps{index}"])))
    return Reply(prompt, tokens, lattices, "shared noise" if task == "sampled-chat" else "greedy")


def with_useless_drafter(reply: Reply) -> Reply:
    """The drafter is as sure of itself as before, and never right."""
    wrong = [[10**6 + slot for slot in range(16)]] * DEPTH
    return replace(reply, lattices=[replace(each, candidates=wrong) for each in reply.lattices])


def as_chain(lattice: HostLattice, depth: int) -> HostLattice:
    """What a stepwise drafter of the same skill would give: the walk, and its runners-up."""
    stem = [0]
    for row in lattice.probabilities[:depth]:
        stem.append(int(row[stem[-1]].argmax()))
    return HostLattice(lattice.candidates[:depth], lattice.probabilities[:depth], stem[1:])


def made_up(
    tokens: list[int], skill: float | Callable[[int], float], seed: int = 0, prompt=(-1,)
) -> Reply:
    """The drafter's first candidate is right about `skill` of the time, and it knows so."""
    random, lattices = np.random.default_rng(seed), []
    for anchor in range(len(tokens) - 1):
        level = skill(anchor) if callable(skill) else skill
        best = np.clip(random.normal(level, 0.15, (DEPTH, 1)), 0.02, 0.97)
        chances = np.hstack([best, (1 - best) * [0.4, 0.2, 0.1]])  # the rest is "none of them"
        slots = (chances.cumsum(axis=1) < random.random((DEPTH, 1))).sum(axis=1)
        candidates = random.integers(10**6, 10**7, (DEPTH, 4)).tolist()
        for row, slot, token in zip(candidates, slots, tokens[anchor + 1 :][:DEPTH], strict=False):
            if level > 0 and slot < 4:
                row[slot] = token
        shares = chances / chances.sum(axis=1, keepdims=True)
        lattices.append(HostLattice(candidates, np.repeat(shares[:, None], 4, axis=1)))
    return Reply(list(prompt), tokens, lattices)
