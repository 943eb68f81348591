"""The real planners on a simulated machine: a clock that moves by given costs."""

from dataclasses import dataclass, field
from unittest.mock import patch

import numpy as np

from dflash2_mlx.decoding import forecasting
from dflash2_mlx.decoding.auto import Auto
from dflash2_mlx.decoding.forecast import HostLattice
from dflash2_mlx.decoding.record import Record


def synthetic_lattices(text, skill, seed=0):
    """A calibrated drafter; its first candidate is right about `skill(position)` of the time."""

    def lattice_at(position, depth):
        random = np.random.default_rng([seed, position])
        best = np.clip(random.normal(skill(position), 0.15, depth), 0.02, 0.97)[:, None]
        rows = np.hstack([best, (1 - best) * [[0.4, 0.2, 0.1, 0.3]]])  # the last is "none of them"
        candidates = random.integers(10**6, 10**7, (depth, 4)).tolist()
        for row, chances, token in zip(candidates, rows, text[position:], strict=False):
            if skill(position) > 0 and (slot := random.choice(5, p=chances)) < 4:
                row[slot] = token
        shares = rows[:, :4] / rows[:, :4].sum(axis=1, keepdims=True)
        return HostLattice(candidates, np.repeat(shares[:, None], 4, axis=1))

    return lattice_at


@dataclass
class Machine:
    cost: object  # (rows, branches) to seconds
    draft_cost: object  # depth to seconds
    record: Record = field(default_factory=Record)
    now: float = 0.0
    trained_depth: int = 7
    start: int = 0

    @property
    def experience(self):
        return self.record.experience["greedy"]

    def run(self, text, start, lattice_at, planner=Auto, branching=(False, True), *arguments):
        """Gives tokens per second, and (position, rows, branches, drafted) for each cycle."""
        self._lattice_at, began, cycles = lattice_at, self.now, []
        plan = planner(self, branching, *arguments)
        tokens = text[:start]
        with patch.object(forecasting, "perf_counter", lambda: self.now):
            while len(tokens) < len(text):
                before = self.now
                proposal = plan.propose(tokens, len(text) - len(tokens))
                shape = (len(proposal) + 1, proposal.parents is not None)
                cycles.append((len(tokens), *shape, self.now > before))
                self.now += self.cost(*shape)
                row, emitted = 0, []
                for token in text[len(tokens) :]:
                    emitted.append(token)
                    if (row := proposal.child(row, token)) is None:
                        break
                tokens += emitted
                plan.learn(tokens, emitted, proposal, self.now - before)
        return (len(text) - start) / (self.now - began), cycles

    def host_lattice(self, tokens, depth):
        self.now += self.draft_cost(depth)
        return self._lattice_at(len(tokens), depth)
