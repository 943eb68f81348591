"""Checks of the kernels and the loop on this machine, with no download."""

import platform
import re
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import mlx_lm
import numpy as np
from mlx.utils import tree_map
from mlx_lm.models import qwen3_5
from mlx_lm.tokenizer_utils import TokenizerWrapper
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

import dflash2_mlx
from dflash2_mlx.decoding.known_decoders import decoder_for
from dflash2_mlx.drafter.formats.checkpoint import empty_network
from dflash2_mlx.drafter.formats.source import parse_config
from dflash2_mlx.drafter.network import DraftNetwork
from dflash2_mlx.kernels import attention_routes
from dflash2_mlx.kernels.choice import METAL, SAMPLER_TOP_KS, TWINS
from dflash2_mlx.kernels.examples import (
    AttentionShapes,
    Shapes,
    delta_examples,
    examples,
    top_k_examples,
)
from dflash2_mlx.kernels.gated_delta import METAL_DELTA, TWIN_DELTA, DeltaShapes
from dflash2_mlx.kernels.launch import on_metal
from dflash2_mlx.kernels.sight import Quantization
from dflash2_mlx.kernels.trials import best_seconds, compiled_if_sound, fault_of
from dflash2_mlx.sampling.noise import choose_gumbel, exact_gumbel, gumbel_examples
from dflash2_mlx.target.options import CacheOptions
from dflash2_mlx.target.target import Target

# Qwen3.8-27B and its published drafter.
_DRAFTER_SHAPES = Shapes(8, 5120, 2, 16, 248_320, 16, 256, mx.bfloat16, mx.bfloat16)
_DELTA_SHAPES = DeltaShapes(16, 128, 48, 128, mx.bfloat16)
_ATTENTION_SHAPES = AttentionShapes(24, 4, 256, mx.bfloat16)
_EIGHT_BITS = Quantization(group_size=64, bits=8)

# So few tokens that random drafts are often right, and rows are kept as well as dropped.
_VOCAB = 8
_TOKENS = 48
_BATCH, _BATCH_TOKENS = 3, 16
_PROMPT = [1, 5, 2, 7, 3, 3, 6]
# Log-probabilities this close may change places through rounding alone.
_TIE = 0.01
_LOOPS: dict[str, dict[str, Any]] = {
    "block 4, walk": {"block_size": 4, "proposal": "walk"},
    "block 4, tree": {"block_size": 4, "proposal": "tree"},
    "auto": {"block_size": "auto"},
}
_WIDTHS = {
    "vocab_size": _VOCAB,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "rms_norm_eps": 1e-6,
}
_TARGET = _WIDTHS | {
    "model_type": "qwen3_5",
    "num_hidden_layers": 4,
    "full_attention_interval": 2,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 32,
}
# An M3 Ultra has its kernel for 4 to 16 rows only for matrices of 4,096 each way.
_WIDE = {"hidden_size": 4096, "intermediate_size": 4096, "num_hidden_layers": 2}
_DRAFTER = _WIDTHS | {
    "architectures": ["DFlash2DraftModel"],
    "num_hidden_layers": 1,
    "rope_theta": 10000.0,
    "block_size": 4,
    "mask_token_id": 0,
    "target_layer_ids": [0, 2],
    "conv_kernel_size": 2,
    "conv_group_size": 16,
    "selector_rank": 32,
    "selector_top_k": 4,
}


@dataclass(frozen=True)
class Check:
    name: str
    passed: bool
    detail: str


def machine() -> dict[str, str]:
    device = mx.device_info()
    chip = str(device.get("device_name") or platform.machine())
    if memory := device.get("memory_size"):
        chip += f", {int(memory) / 2**30:.0f} GB"
    system = f"macOS {mac}" if (mac := platform.mac_ver()[0]) else platform.system()
    return {
        "chip": chip,
        "system": f"{system}, {platform.machine()}",
        "python": platform.python_version(),
    } | {name: version(name) for name in ("dflash2-mlx", "mlx", "mlx-lm")}


def kernel_checks() -> Iterator[Check]:
    """Compares and times each kernel and its twin. Without Metal only the twins are timed."""
    cases = {
        name: (vars(METAL)[name], vars(TWINS)[name], calls, True)
        for name, calls in examples(_DRAFTER_SHAPES).items()
    }
    for k in SAMPLER_TOP_KS:
        calls = top_k_examples(_DRAFTER_SHAPES.vocab, k)
        cases[f"top_k of {k}"] = METAL.top_k, TWINS.top_k, calls, True
    for name, calls in delta_examples(_DELTA_SHAPES).items():
        cases[name] = getattr(METAL_DELTA, name), getattr(TWIN_DELTA, name), calls, False
    for name, case in cases.items():
        yield _attempt(name, _check_kernel, *case)
    if on_metal():
        yield _attempt("tree_attention", _check_attention, None)
        yield _attempt("8-bit attention", _check_attention, _EIGHT_BITS)
    yield _attempt("noise", _check_noise)


def attention_table(with_kernel: bool) -> Iterator[str]:
    """What each way of attention takes at a long context, by rows, as lines of text."""
    names = attention_routes.ways_for(None, with_kernel)
    context = attention_routes.timed_context(_ATTENTION_SHAPES)
    yield f"Milliseconds for one layer at {context:,} tokens. The fastest way serves each size."
    yield f"{'block':12}" + "".join(f"{name:>9}" for name in names) + "  fastest"
    timings = attention_routes.timings(_ATTENTION_SHAPES, names)
    for rows, branches in sorted(timings, key=lambda size: size[::-1]):
        seconds, block = timings[rows, branches], f"{'tree' if branches else 'chain'} of {rows}"
        figures = "".join(f"{1000 * seconds[name]:9.2f}" for name in names)
        yield f"{block:12}{figures}  {attention_routes.fastest(seconds)}"


def decoding_checks() -> Iterator[Check]:
    model = _randomized(qwen3_5.Model(qwen3_5.ModelArgs.from_dict(_TARGET)), seed=0)
    drafter = _randomized(empty_network(parse_config(_DRAFTER, Path("config.json"))), seed=1)
    words = Tokenizer(models.WordLevel({str(token): token for token in range(_VOCAB)}, "0"))
    tokenizer = TokenizerWrapper(PreTrainedTokenizerFast(tokenizer_object=words), eos_token_ids=[])
    for name, options in _LOOPS.items():
        yield _attempt(name, _check_loop, model, tokenizer, options | {"draft_model": drafter})
    yield _attempt("batch", _check_batch, model, tokenizer, drafter)
    yield _attempt("exact", _check_exact)


def _attempt(name: str, check: Callable[..., tuple[bool, str]], *arguments: Any) -> Check:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The acceptance length")  # the drafter is random
            passed, detail = check(*arguments)
    except Exception as error:  # the report is most needed when something breaks
        passed, detail = False, f"{type(error).__name__}: {error}"
    # A compiler's message may name the user's folders.
    detail = re.sub(r"(?<!\w)~?/(?:[^/'\":\n]+/)+[^\s'\":]*", "<path>", detail)
    return Check(name, passed, " ".join(detail.split())[:300])


def _check_kernel(
    kernel: Callable, twin: Callable, calls: list[tuple], compiles: bool
) -> tuple[bool, str]:
    serving = compiled_if_sound(twin, calls) if compiles and on_metal() else twin
    twin_time = f"twin {_milliseconds(serving, calls):.3f} ms"
    if not on_metal():
        return True, twin_time
    if fault := fault_of(kernel, twin, calls):
        return False, f"{twin_time}; the kernel {fault}"
    return True, f"kernel {_milliseconds(kernel, calls):.3f} ms, {twin_time}"


def _milliseconds(function: Callable, calls: list[tuple]) -> float:
    """The best time of one call. The first round also builds the kernel, so it is never that."""
    calls = calls * (16 if on_metal() else 1)  # a GPU's round trip takes longer than a kernel
    return 1000 * best_seconds([function], calls, rounds=3)[0]


def _check_attention(quantization: Quantization | None) -> tuple[bool, str]:
    for exact, name in [(False, "the kernel"), (True, "the kernel for exact replies")]:
        if fault := attention_routes.kernel_fault(_ATTENTION_SHAPES, quantization, exact):
            return False, f"{name} {fault}"
    return True, "the kernel agrees with its twin at each size, and its exact form with plain steps"


def _check_noise() -> tuple[bool, str]:
    if fault := fault_of(choose_gumbel(), exact_gumbel, gumbel_examples()):
        return False, f"the sampler's noise {fault}"
    return True, "the sampler's noise agrees with float64, in both tails too"


def _check_loop(model: nn.Module, tokenizer: Any, options: dict[str, Any]) -> tuple[bool, str]:
    ours = list(dflash2_mlx.stream_generate(model, tokenizer, _PROMPT, _TOKENS, **options))
    if difference := _difference(model, tokenizer, _PROMPT, [each.token for each in ours]):
        return difference
    drafted = sum(response.from_draft for response in ours)
    return True, f"{len(ours)} tokens equal mlx-lm's, {drafted} of them from drafts"


def _check_batch(model: nn.Module, tokenizer: Any, drafter: DraftNetwork) -> tuple[bool, str]:
    if not decoder_for(model, drafter).target.verdicts.packs:
        return False, "the probe found packed rows wrong, so replies would take turns"
    prompts = [_PROMPT[start:] for start in range(_BATCH)]
    options: dict[str, Any] = {"draft_model": drafter, "block_size": 4, "return_token_ids": True}
    batch = dflash2_mlx.batch_generate(model, tokenizer, prompts, None, _BATCH_TOKENS, **options)
    for prompt, tokens in zip(prompts, batch.token_ids or (), strict=True):
        if difference := _difference(model, tokenizer, prompt, tokens):
            return difference
    return True, f"{_BATCH} replies in one pass equal mlx-lm's"


def _check_exact() -> tuple[bool, str]:
    """In 4 bits, as Qwen3.8 is run. On Metal, its widths are enough for the same kernels."""
    config = _TARGET | (_WIDE if on_metal() else {})
    model = _randomized(qwen3_5.Model(qwen3_5.ModelArgs.from_dict(config)), seed=0)
    model.set_dtype(mx.bfloat16)
    nn.quantize(model, group_size=64, bits=4)
    target = Target(model)
    for options in (CacheOptions(), CacheOptions(kv_bits=8)):
        if fault := target.exact_fault(options):
            return False, f"replies cannot be exact: {fault}"
    classes = " or ".join(map(_spelled, sorted({*target.exact_products.classes.values()})))
    return (
        True,
        f"blocks, trees and batches have the bits of plain steps, in products of {classes} rows",
    )


def _spelled(counts: tuple[int, ...]) -> str:
    is_range = len(counts) == counts[-1] - counts[0] + 1 > 1
    return f"{counts[0]} to {counts[-1]}" if is_range else ", ".join(map(str, counts))


def _difference(
    model: nn.Module, tokenizer: Any, prompt: list[int], tokens: list[int]
) -> tuple[bool, str] | None:
    """If mlx-lm's reply is another: whether rounding explains that, and where they part."""
    plain = mlx_lm.stream_generate(model, tokenizer, prompt, len(tokens))
    for index, (got, expected) in enumerate(zip(tokens, plain, strict=True)):
        if got != expected.token:
            gap = float(expected.logprobs[expected.token] - expected.logprobs[got])
            cause = "a tie" if gap < _TIE else f"by {gap:.3f} in log-probability"
            return gap < _TIE, f"differs from mlx-lm at token {index + 1}: {cause}"
    return None


def _randomized(module: Any, seed: int) -> Any:
    """Fills in random weights that are the same on every machine, with activations near 1."""
    random = np.random.default_rng(seed)

    def drawn(array: mx.array) -> mx.array:
        values = mx.array(random.standard_normal(array.shape, np.float32))
        return 1 + values / 5 if array.ndim == 1 else values / array.shape[-1] ** 0.5

    module.update(tree_map(drawn, module.parameters()))
    for part in module.modules():
        if "A_log" in part:
            part.A_log -= 4  # a slow decay, so that a wrong state shows in later tokens
    module.eval()
    mx.eval(module.parameters())
    return module
