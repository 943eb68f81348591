"""`dflash2 quantize`"""

from argparse import Namespace
from functools import partial
from pathlib import Path

from mlx_lm.tokenizer_utils import TokenizerWrapper

from ..checks import whole_number
from ..decoding.decoder import Decoder
from ..drafter.formats.checkpoint import Bits
from ..kernels.launch import on_metal
from ..loading.load import load_drafter, open_models
from ..loading.pairing import drafter_alone, named_drafter
from ..loading.target_files import TargetFiles
from ..system.interrupts import interrupted_when_terminated
from ..tools.bench.arms import GREEDY, our_arm
from ..tools.bench.prompts import bundled_texts, encode_cases
from ..tools.quantize_drafter import Quantized, choose_packing, quantize_drafter
from .flags import refuse_typed
from .printing import lazy_progress, note, progress_bar

_MEASURED_TOKENS = 128


def run(args: Namespace) -> None:
    packing = choose_packing(args.q_mode, args.q_bits, args.q_group_size)
    if args.model is None:
        refuse_typed(args, ["max_tokens"], "needs --model")
        source = drafter_alone(args.hf_path)
    else:
        files = TargetFiles(args.model)
        source = named_drafter(args.hf_path, files.repository, files.config, partial(note, args))
    max_tokens = _MEASURED_TOKENS if args.max_tokens is None else args.max_tokens
    whole_number("--max-tokens", max_tokens, 2)

    with interrupted_when_terminated(), lazy_progress("Quantizing") as progress:
        report = quantize_drafter(source, Path(args.mlx_path), packing, args.force, progress)
    _print_report(args, report)
    if source.adapter:
        note(args, "The copy includes the tuning, so it can reveal the text that was learned.")
    if args.model is not None:
        # Not by a word such as `mtp`, which the new folder may have taken for its name.
        original = args.hf_path if source.adapter else source.repository.name
        _compare_acceptance(args, original, max_tokens)


def _print_report(args: Namespace, report: Quantized) -> None:
    worst = max(report.errors, key=report.errors.__getitem__)
    print(f"Wrote {args.mlx_path}")
    before, after = report.bytes_before / 1e6, report.bytes_after / 1e6
    print(f"Size: {before:,.1f} MB before, {after:,.1f} MB after")
    print(f"Worst layer error: {report.errors[worst]:.1%} in {worst}", flush=True)
    if report.skipped:
        print(f"Left as stored, as groups do not divide their width: {', '.join(report.skipped)}")


def _compare_acceptance(args: Namespace, original: str, max_tokens: int) -> None:
    # Both keep the stored values; a CPU runs them faster unpacked.
    bits: Bits = None if on_metal() else "auto"
    files = TargetFiles(args.model)
    opened = open_models(files, [original], draft_bits=bits, tuned=False)
    model, tokenizer, (drafter,) = opened.network, opened.tokenizer, opened.read()
    before = _acceptance(Decoder(model, drafter), tokenizer, max_tokens, "Measuring before")
    drafter = load_drafter(Path(args.mlx_path), bits)
    after = _acceptance(Decoder(model, drafter), tokenizer, max_tokens, "Measuring after")
    print(f"Acceptance length: {before:.2f} before, {after:.2f} after ({after / before:.3f} of it)")


def _acceptance(
    decoder: Decoder, tokenizer: TokenizerWrapper, max_tokens: int, label: str
) -> float:
    assert decoder.drafter is not None
    arm = our_arm(decoder, tokenizer, decoder.drafter.config.block_size)
    tokens = cycles = 0
    with progress_bar() as bar:
        for case in bar.track(encode_cases(bundled_texts(), tokenizer), description=label):
            steps = list(arm.run(case.prompts, max_tokens, GREEDY))
            tokens, cycles = tokens + len(steps) - 1, cycles + steps[-1].cycles
    return tokens / cycles if cycles else 1.0
