"""What tuning gains on the small pair. Run with `python -m tests.tuning_benchmark WORK [MINUTES]`.

WORK is `spanish` or `sql`. A model wrote their prompts for this project.
"""

import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from dflash2_mlx import load, load_drafter
from dflash2_mlx.cli.main import main
from dflash2_mlx.decoding.decoder import Decoder
from dflash2_mlx.decoding.settings import Settings
from dflash2_mlx.decoding.stream import cycles
from dflash2_mlx.generation import start_alone
from dflash2_mlx.target.options import CacheOptions
from dflash2_mlx.tools.bench.prompts import bundled_texts, encode_cases

WORKS = json.loads((Path(__file__).parent / "data/tuning_work.json").read_text("utf-8"))
UNSEEN_SUBJECTS = 24


def prompts_of(work):
    """Those to tune on, and others with subjects of their own."""
    requests, subjects = WORKS[work]["requests"], WORKS[work]["subjects"]
    unseen, seen = subjects[:UNSEEN_SUBJECTS], subjects[UNSEEN_SUBJECTS:]
    return (
        [request.format(subject) for subject in seen for request in requests],
        [requests[index % len(requests)].format(each) for index, each in enumerate(unseen)],
    )


def measured(model, tokenizer, drafter, texts):
    """Tokens a cycle, with trees and copies in 8 rows; and the replies."""
    decoder = Decoder(model, drafter)
    settings = Settings(block_size=8, proposal="auto", max_tokens=128).for_model(tokenizer, True)
    cases = encode_cases(texts, tokenizer)
    batch = [start_alone(decoder, case.prompts[0], settings, CacheOptions()) for case in cases]
    for _ in cycles(decoder, batch, width=8):
        pass
    tokens = sum(sequence.generated - 1 for sequence in batch)
    return tokens / sum(each.cycles for each in batch), [each.tokens for each in batch]


if __name__ == "__main__":
    work, minutes = [*sys.argv[1:], "15"][:2]
    seen, unseen = prompts_of(work)
    with TemporaryDirectory() as folder:
        data = Path(folder, "train.jsonl")
        data.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in seen))
        main(["tune", "--data", str(data), "--minutes", minutes, "--no-tuned", "--out", folder])
        tuned = load_drafter(folder)
    model, tokenizer, stock = load(tuned=False)
    for name, texts in {work: {work: unseen}, "The bundled benchmark": bundled_texts()}.items():
        (before, replies), (after, again) = (
            measured(model, tokenizer, drafter, texts) for drafter in (stock, tuned)
        )
        text = "the same text" if replies == again else "ANOTHER TEXT"
        print(f"{name}: {before:.2f} before, {after:.2f} after, {after / before:.2f} times; {text}")
