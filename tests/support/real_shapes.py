"""Qwen3.8-27B in 4 bits and its drafters, as graphs with the kernels on. Nothing runs."""

import json
from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest.mock import DEFAULT, patch

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten
from mlx_lm.generate import maybe_quantize_kv_cache
from mlx_lm.models import nemotron_h, qwen3, qwen3_5, qwen3_next

from dflash2_mlx.decoding.decoder import Decoder
from dflash2_mlx.decoding.prefix import close_blocks
from dflash2_mlx.decoding.prompt import Prompt
from dflash2_mlx.decoding.settings import Settings
from dflash2_mlx.drafter import backbone
from dflash2_mlx.drafter.formats.checkpoint import empty_network
from dflash2_mlx.kernels import choice
from dflash2_mlx.kernels.choice import METAL
from dflash2_mlx.kernels.gated_delta import METAL_DELTA
from dflash2_mlx.kernels.tree_attention import one_call, tree_attention
from dflash2_mlx.proposers import dflash, mtp
from dflash2_mlx.sampling import noise
from dflash2_mlx.target import delta, mamba, products, target
from dflash2_mlx.target.options import CacheOptions
from dflash2_mlx.target.probe import Verdicts
from tests.support import CHECKPOINTS, read_config
from tests.support.caches import caches_of
from tests.support.graphs import primitives, traced
from tests.support.routes import by_the_kernel

CONTEXT, KEPT = 4000, 5
DFLASH = "z-lab--Qwen3.8-27B-DFlash2"
VIEWS = {"Broadcast", "ExpandDims", "Flatten", "Reshape", "Slice", "SliceUpdate", "Split"}
VIEWS |= {"Squeeze", "Transpose", "Unflatten"}


@contextmanager
def real_decoder(drafter_folder=DFLASH, divide=lambda model: model):
    config = json.loads((CHECKPOINTS / "mlx-community--Qwen3.8-27B-4bit/config.json").read_text())
    # MLX cannot export `contiguous`, which copies three rows of a convolution's state.
    with (
        patch.multiple(mx, eval=DEFAULT, async_eval=DEFAULT, contiguous=lambda array: array),
        patch.object(target, "probe", return_value=Verdicts(None, True, True, True)),
        patch.object(dflash, "choose_kernels", return_value=METAL),
        patch.object(dflash, "choose_drafters_attention", return_value=_drafters_attention),
        patch.object(mtp, "choose_kernels", return_value=METAL),
        patch.object(choice, "choose_delta", return_value=METAL_DELTA),
        patch.object(choice, "choose_exact_delta", return_value=METAL_DELTA),
        patch.object(choice, "choose_attention", side_effect=by_the_kernel),
        patch.object(products, "stored_class", lambda *_: tuple(range(4, 17))),  # Metal's
    ):
        model = qwen3_5.Model(qwen3_5.ModelArgs.from_dict(config))
        drafter = empty_network(
            read_config(next((CHECKPOINTS / drafter_folder).glob("config*.json")))
        )
        nn.quantize(model, bits=4)
        nn.quantize(drafter, bits=4, class_predicate=drafter.is_worth_packing)
        for module in (model, drafter):
            module.set_dtype(mx.bfloat16)
            module.eval()
        yield Decoder(divide(model), drafter)


def _drafters_attention(queries, stored, *rest):
    return (tree_attention if len(stored) > 1 else one_call)(queries, stored, *rest)


@contextmanager
def as_on_metal():
    """Makes one primitive of each operation that Metal fuses, and that a CPU's graph spells out.

    The stand-ins have the right inputs and shapes, and compute nothing of use.
    """

    def fused(*arguments, **options):
        """Has the shape of its first array."""
        arrays = [x for x in (*arguments, *options.values()) if isinstance(x, mx.array)]
        return mx.depends(mx.negative(arrays[0]), arrays[1:])

    def update(q, k, v, a, b, A_log, dt_bias, state, *_, **__):
        gates = fused(a, A_log, dt_bias), mx.sigmoid(b)
        state = mx.zeros((1, *v.shape[2:], k.shape[3])) if state is None else state
        answers = fused(v, q, k, *gates, state)
        return answers, mx.depends(state, answers)

    def ssm_update(x, A_log, B, C, D, dt, dt_bias, state, *_):
        state = mx.zeros((1, *x.shape[2:], B.shape[3])) if state is None else state
        answers = fused(x, A_log, B, C, D, fused(dt, dt_bias), state)
        return answers, mx.depends(state, answers)

    def gumbel(tokens, *keys):
        by_row = mx.broadcast_to(tokens, (len(keys[0]), tokens.shape[1]))
        return mx.depends(by_row.astype(mx.float32), list(keys))

    stand_ins = [
        (noise, "choose_gumbel", lambda: gumbel),
        *((mx.fast, name, fused) for name in ("rms_norm", "rope", "scaled_dot_product_attention")),
        *((module, "swiglu", fused) for module in (qwen3, qwen3_next, nemotron_h, backbone)),
        (qwen3_next, "precise_swiglu", fused),
        (nn, "silu", fused),
        (qwen3_5, "gated_delta_update", update),
        (delta, "compute_g", lambda A_log, a, dt_bias: fused(a, A_log, dt_bias)),
        (nemotron_h, "ssm_update", ssm_update),
        *((mamba, name, fused) for name in ("compute_dt", "_with_skip")),
        (mamba, "_decay", lambda A_log, step: fused(step, A_log)),
        (choice, "choose_top_ks", lambda _: dict.fromkeys(choice.SAMPLER_TOP_KS, METAL.top_k)),
    ]
    with ExitStack() as stack:
        for stand_in in stand_ins:
            stack.enter_context(patch.object(*stand_in))
        yield


def dispatches(graph):
    """By primitive, the launches that Metal would need, but for any copies in reshapes."""
    found = Counter()
    for event in graph:
        if (name := event["name"]) == "Concatenate":
            found[name] += len(event["inputs"])
        elif name == "SliceUpdate" or name not in VIEWS | {"Depends"}:
            found[name] += 1
    return found


def trace_from_memory(function, *owners):
    """Traces `function` with every array held by `owners` as an input, in place of its graph."""
    slots, seen, stack = [], set(), list(owners)
    while stack:
        if id(owner := stack.pop()) in seen:
            continue
        seen.add(id(owner))
        if hasattr(owner, "__dict__") and type(owner).__module__.startswith(("mlx", "dflash")):
            stack.append(vars(owner))
        if isinstance(owner, dict | list):
            for key, value in owner.items() if isinstance(owner, dict) else enumerate(owner):
                if isinstance(value, mx.array):
                    slots.append((owner, key))
                else:
                    stack.append(value)

    held = {id(owner[key]): owner[key] for owner, key in slots}

    def with_inputs(*arrays):
        inputs = dict(zip(held, arrays, strict=True))
        for owner, key in slots:
            owner[key] = inputs[id(owner[key])]
        return [leaf for _, leaf in tree_flatten(function()) if isinstance(leaf, mx.array)]

    return traced(with_inputs, *(mx.zeros(array.shape, array.dtype) for array in held.values()))


def sequence_at_context(decoder, context=CONTEXT, kv_bits=None, **options):
    """One token into its reply."""
    settings = Settings(**options)
    prefix = decoder.new_prefix(CacheOptions(), only_for=settings)
    decoder.target.read(prefix.cache, mx.array([1]))
    for entry in caches_of(prefix).entries:
        if hasattr(entry, "offset"):
            entry.state = (
                *(mx.zeros((1, entry.keys.shape[1], context + 96, 256), mx.bfloat16) for _ in "kv"),
                context,
            )
    maybe_quantize_kv_cache(caches_of(prefix).entries, 0, 64, kv_bits)
    for proposer, state in prefix.states.items():
        for rows in (CONTEXT, KEPT):
            state.catch_up()
            width = 5120 * len(proposer.layer_ids)
            state.observe([0] * rows if width else [], mx.zeros((rows, width), mx.bfloat16))
    sequence = decoder.start(prefix, Prompt([1]), settings)
    sequence.tokens.append(2)
    return sequence


def owners(decoder, batch):
    states = [list(sequence.prefix.states.values()) for sequence in batch]
    return decoder, states


def made_up(array):
    """What the host gets in place of an array's values. Scores lie close, so that trees branch."""
    step = 0.25 if mx.issubdtype(array.dtype, mx.floating) else 9
    return (np.arange(array.size) % 16 * step).reshape(array.shape)


def traced_cycle(decoder, batch, cycles=1, look_ahead=True):
    """The graph of the real cycle. The host gets made-up values for what it has waited for."""
    real_array, awaited = np.array, []

    def read(array, *arguments):
        if not isinstance(array, mx.array) or not primitives(array):
            return real_array(array, *arguments)
        assert any(array is each for each in awaited), "a read that is a wait of its own"
        return made_up(array)

    def cycle():
        for _ in range(cycles):
            decoder.step(batch, look_ahead)
        assert [sequence.error for sequence in batch] == [None] * len(batch)
        close_blocks([sequence.prefix for sequence in batch])
        return awaited, [caches_of(sequence.prefix).arrays for sequence in batch]

    mx.eval.reset_mock()
    mx.eval.side_effect = lambda *trees: awaited.extend(leaf for _, leaf in tree_flatten(trees))
    with patch.object(np, "array", read):
        return trace_from_memory(cycle, *owners(decoder, batch))
