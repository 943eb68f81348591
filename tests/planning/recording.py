"""Records the simulation's lattices from the small pair: `python -m tests.planning.recording`.

Name tasks after the command to record only those. Each takes about two minutes on a CPU.
"""

import json
import sys

import mlx.core as mx
import numpy as np

import dflash2_mlx
from dflash2_mlx.proposers.dflash import DFlashProposer
from dflash2_mlx.proposers.lattice import HostLattice, draw_by
from dflash2_mlx.proposers.protocol import DraftRequest
from dflash2_mlx.sampling.acceptance import choose_rule
from dflash2_mlx.target.options import CacheOptions
from dflash2_mlx.target.target import Target

from .replies import DEPTH, FOLDER, TASKS, pack

_MAX_TOKENS = 128
_LEAST_REACH = 0.002  # hardly any tree of 64 rows holds a path that is less likely


def record(model, tokenizer, drafter, text: str, sampler) -> dict[str, np.ndarray]:
    """Generates a reply, reads it in one pass of the target, and drafts at each of its tokens."""
    messages = [{"role": "user", "content": text}]
    prompt = list(tokenizer.apply_chat_template(messages, add_generation_prompt=True))
    responses = dflash2_mlx.stream_generate(
        model, tokenizer, prompt, _MAX_TOKENS, drafter, sampler=sampler
    )
    reply = [response.token for response in responses]

    tokens, proposer = prompt + reply, DFlashProposer(model, drafter)
    target, rule = Target(model, proposer.layer_ids), choose_rule(sampler, (), fixed_walk=False)
    features = target.read(target.new(CacheOptions()), mx.array(tokens))
    state, read, candidates, steps = proposer.new_state(), 0, [], []
    for anchor in range(len(prompt), len(tokens) - 1):
        state.observe(tokens[read:anchor], features[read:anchor])
        read = anchor
        (drafted,) = proposer.draft([DraftRequest(state, tokens[anchor], DEPTH)])
        lattice = HostLattice.read(*drafted.drawn(draw_by(rule, anchor + 1)).on_host())
        candidates.append(lattice.candidates)
        steps.append(_packed(lattice, tokens[anchor + 1 :]))
    return {
        "prompt": np.array(prompt, np.uint16),
        "tokens": np.array(reply, np.uint16),
        "candidates": np.array(candidates, np.uint16),
        "steps": np.array(steps),
    }


def _packed(lattice: HostLattice, following: list[int]) -> np.ndarray:
    """To save space, what follows a candidate that is both unlikely and wrong is made uniform."""
    steps = pack(lattice.probabilities)
    reach = np.eye(len(lattice.candidates[0]))[0]  # the chance of the best path to each candidate
    is_needed = reach > 0
    for depth, candidates in enumerate(lattice.candidates):
        steps[depth, ~is_needed] = 0
        reach = (reach[:, None] * lattice.probabilities[depth]).max(axis=0)
        is_needed = (reach >= _LEAST_REACH) | np.isin(candidates, following[depth : depth + 1])
    return steps


def main(tasks: list[str]) -> None:
    pair, prompts = dflash2_mlx.load(), json.loads((FOLDER / "prompts.json").read_text())
    for task in tasks:
        arrays = {}
        for number, text in enumerate(prompts[task.removeprefix("sampled-")]):
            sampler = None
            if task.startswith("sampled-"):
                sampler = dflash2_mlx.make_sampler(temp=1.0, top_k=20, seed=number)
            for name, array in record(*pair, text, sampler).items():
                arrays[f"{name}{number}"] = array
        np.savez_compressed(FOLDER / f"{task}.npz", **arrays)


if __name__ == "__main__":
    main(sys.argv[1:] or list(TASKS))
