"""The check, once for each model and kind of cache, that exact passes equal exact plain steps.

It runs the real model, in which a bit that differs anywhere spreads to the logits.
"""

from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING

import mlx.core as mx
import numpy as np

from ..kernels.row_classes import COUNTS
from .attention import has_other_rope, has_own_attention
from .block import CacheId, Rows
from .options import CacheOptions
from .probe import choose_kernels
from .probe_key import verdicts_file
from .products import stray_matrix
from .reading import Chunk
from .trial import ordinary_tokens

if TYPE_CHECKING:
    from .target import Target

# A letter stands for a token. Rows on the path are kept, and the decoys dropped.
_PROMPT, _PATH, _DECOYS = "uvwxyz", "abcd", "PQ"
_Block = tuple[str, list[int] | None]  # its rows, and their parents


def exact_fault(target: "Target", options: CacheOptions) -> str | None:
    """The stored verdict, or else a new one."""
    if fault := target.verdicts.fault or _fault_in_structure(target, options):
        return fault
    kinds = [replace(options, quantized_kv_start=0)]
    if options.kv_bits and options.quantized_kv_start:  # such a KV is plain at first
        kinds.append(replace(options, kv_bits=None))
    try:
        about = f"exact passes with {options} and {target.exact_products.classes}"
        file = verdicts_file(target.model, (), about)
        if file and (stored := file.recall(lambda fields: [fields["fault"]])):
            for each in kinds:
                choose_kernels(target, target.verdicts, each, exact=True)
            return stored[0]
        fault = next(filter(None, (_fault_in_passes(target, each) for each in kinds)), None)
    except Exception as error:  # a model's own code can raise anything; the cause may also pass
        return f"its exact pass fails ({type(error).__name__}: {error})"
    if file:
        file.store({"fault": fault})
    return fault


def _fault_in_structure(target: "Target", options: CacheOptions) -> str | None:
    """What a short text might not show."""
    if name := stray_matrix(target.model):
        return f"it multiplies by {name} in a way that cannot be kept to fixed numbers of rows"
    if has_own_attention(target.model):
        return "its attention is code of its own, whose sums depend on the rows of a pass"
    if has_other_rope(target.model):
        return "its positions depend on the length of a pass"
    drops_rows = target.drops_rows(cache := target.new(options))
    target.free(cache)
    return None if drops_rows else "its layers keep a block's rows by reading them again"


def _fault_in_passes(target: "Target", options: CacheOptions) -> str | None:
    """Each kind of pass is followed by another, which shows the caches that it has left."""
    tree: _Block = ("aPbQc", [-1, 0, 0, 1, 2]) if target.verdicts.takes_trees else ("abcP", None)
    long: _Block = "ab".ljust(COUNTS[-1] - 3, "P"), None  # with the other, more than any class
    # Each trial is a run of passes, and each pass has a block for each of its sequences.
    trials: dict[str, list[list[_Block]]] = {
        "a block": [[("abPQPQP", None)], [("cd", None)]],
        "a tree": [[tree], [("d", None)]],
    }
    if target.verdicts.packs:
        trials["a batch"] = [[long, tree], [("c", None), ("d", None)]]
    with ExitStack() as stack:
        stack.callback(target.free, start := target.new(options))
        target.read(start, _tokens(target, _PROMPT), chunk=Chunk(len(_PROMPT), exact=True))
        stack.callback(target.free, after_prompt := target.save(start))

        def logits(passes: list[list[_Block]]) -> list[tuple[str, bytes]]:
            caches = [target.fork(start, after_prompt) for _ in passes[0]]
            for cache in caches:
                stack.callback(target.free, cache)
            return [row for blocks in passes for row in _pass(target, caches, blocks)]

        plain = dict(logits([[(letter, None)] for letter in _PATH]))
        for name, passes in trials.items():
            if any(bits != plain[letter] for letter, bits in logits(passes)):
                return f"{name} gives other bits than one row at a time"
    return None


def _pass(target: "Target", caches: list[CacheId], blocks: list[_Block]) -> list[tuple[str, bytes]]:
    """Verifies the blocks, keeps their rows on the path, and gives the logits of those."""
    rows = [
        Rows(cache, _tokens(target, letters), parents, exact=True)
        for cache, (letters, parents) in zip(caches, blocks, strict=True)
    ]
    found, kept = [], {}
    for cache, (letters, _), verified in zip(caches, blocks, target.verify(rows), strict=True):
        bits = np.array(verified.logits.view(mx.uint8))
        kept[cache] = [row for row, letter in enumerate(letters) if letter in _PATH]
        found += [(letters[row], bits[row].tobytes()) for row in kept[cache]]
    target.keep(kept)
    return found


def _tokens(target: "Target", letters: str) -> mx.array:
    return ordinary_tokens(target.parts.vocab_size, map((_PROMPT + _PATH + _DECOYS).index, letters))
