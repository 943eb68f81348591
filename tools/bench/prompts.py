"""The benchmark's prompts, which a model wrote for this project."""

from dataclasses import dataclass
from pathlib import Path

from mlx_lm.tokenizer_utils import TokenizerWrapper

from dflash2_mlx.chat.template import ChatTemplate
from dflash2_mlx.files import read_json


@dataclass(frozen=True)
class Prompt:
    task: str
    tokens: list[int]


def bundled_prompts(tokenizer: TokenizerWrapper, tasks: list[str] | None = None) -> list[Prompt]:
    texts = read_json(Path(__file__).with_name("prompts.json"))
    return [
        Prompt(task, _encode(tokenizer, text))
        for task in dict.fromkeys(tasks or texts)
        for text in texts[task]
    ]


def _encode(tokenizer: TokenizerWrapper, text: str) -> list[int]:
    if not tokenizer.has_chat_template:
        return tokenizer.encode(text)
    template = ChatTemplate(tokenizer)
    return template.encode(template.render([{"role": "user", "content": text}]))
