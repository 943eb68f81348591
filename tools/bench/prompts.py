"""The benchmark's prompts: the user's, or bundled ones that a model wrote for this project."""

import json
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from mlx_lm.tokenizer_utils import TokenizerWrapper

from dflash2_mlx.chat.template import ChatTemplate
from dflash2_mlx.decoding.prompt import encode_raw
from dflash2_mlx.errors import DFlashError
from dflash2_mlx.system.files import check_present, read_json

Texts = dict[str, list[str]]  # by task

_MAX_FILE_BYTES = 32 * 2**20


@dataclass(frozen=True)
class Workload:
    """What each loop is timed on: one prompt, or those of several clients."""

    task: str
    prompts: list[list[int]]


def bundled_texts() -> Texts:
    return read_json(Path(__file__).with_name("prompts.json"))


def read_texts(path: Path) -> Texts:
    """Reads a user's prompts.

    A JSON list or JSON lines, of strings or of objects with `prompt` and perhaps `task`; or text
    with one prompt on each line.
    """
    check_present(path)
    if path.stat().st_size > _MAX_FILE_BYTES:
        raise DFlashError(f"{path} is over 32 MiB. A benchmark needs only a few prompts.")
    try:
        text = path.read_text(encoding="utf-8-sig")
        lines = text.split("\n")
        entries: Any = [line for line in lines if line.strip()]
        if path.suffix.lower() == ".jsonl":
            entries = [_json_line(line, index) for index, line in enumerate(lines) if line.strip()]
        elif path.suffix.lower() == ".json":
            entries = json.loads(text)
    except (ValueError, RecursionError) as error:
        remedy = "Save it as UTF-8" if isinstance(error, UnicodeError) else "Correct its JSON"
        raise DFlashError(f"{path} cannot be read ({error}). {remedy}.") from None
    if not isinstance(entries, list) or not entries:
        raise DFlashError(f"{path} holds no list of prompts. See `dflash2 bench --help`.")

    texts: Texts = {}
    for number, entry in enumerate(entries, start=1):
        fields = entry if isinstance(entry, dict) else {"prompt": entry}
        if not isinstance(fields.get("prompt"), str) or not fields["prompt"].strip():
            raise DFlashError(f'{path}: entry {number} must be text, or have text under "prompt".')
        texts.setdefault(str(fields.get("task") or path.stem), []).append(fields["prompt"])
    return texts


def _json_line(line: str, index: int) -> Any:
    try:
        return json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"{error.msg}: line {index + 1} column {error.colno}") from None


def encode_cases(texts: Texts, tokenizer: TokenizerWrapper, context: int = 0) -> list[Workload]:
    """A case for each text, padded to `context` tokens with text before the conversation."""
    padding = filler(tokenizer, context)
    encoded = [(task, _encode(tokenizer, text)) for task in texts for text in texts[task]]
    return [Workload(task, [padding[len(tokens) :] + tokens]) for task, tokens in encoded]


def in_crowds(cases: list[Workload], clients: int) -> list[Workload]:
    """The prompts in groups of that size. The last group is filled up from the start."""
    prompts = [prompt for case in cases for prompt in case.prompts]
    endless, task = cycle(prompts), f"{clients} clients"
    return [Workload(task, list(islice(endless, clients))) for _ in range(0, len(prompts), clients)]


def filler(tokenizer: TokenizerWrapper, length: int) -> list[int]:
    """Numbered lines that no reply has a reason to copy."""
    tokens: list[int] = []
    for number, thing in enumerate(cycle(["crates", "barrels", "sacks", "coils", "planks"])):
        if len(tokens) >= length:
            break
        line = (
            f"Ledger entry {number}: dock {number * 7 % 23} took in {number * 37 % 991} {thing}.\n"
        )
        tokens += tokenizer.encode(line, add_special_tokens=False)
    return tokens[len(tokens) - length :]


def _encode(tokenizer: TokenizerWrapper, text: str) -> list[int]:
    if not tokenizer.has_chat_template:
        return encode_raw(tokenizer, text)
    return ChatTemplate(tokenizer).prompt([{"role": "user", "content": text}]).tokens
