"""The examples that end each command's `--help`."""

from argparse import HelpFormatter

_MODEL = "mlx-community/Qwen3.8-27B-4bit"
_HEADING = "examples:"

EXAMPLES = {
    "generate": [
        'generate --prompt "Write a Python function that reverses a list."',
        f"generate --model {_MODEL} --prompt - < notes.txt",
    ],
    "chat": [f"chat --model {_MODEL} --reasoning-effort low"],
    "serve": [f"serve --model {_MODEL} --idle-unload 15m", "serve --config settings.toml"],
    "launch": [f"launch claude --model {_MODEL}", "launch codex -- resume --last"],
    "service": ["service install", "service logs --follow"],
    "status": ["status"],
    "unload": ["unload"],
    "bench": [f"bench --model {_MODEL} --tasks code edit"],
    "tune": [f"tune --model {_MODEL} --data chats.jsonl", "tune --list"],
    "quantize": ["quantize --hf-path incoai/Qwen3.8-27B-DFlash2 --mlx-path drafter"],
    "doctor": ["doctor"],
    "models": ["models"],
    "pull": [f"pull {_MODEL}", f"pull {_MODEL} --draft-model mtp"],
    "rm": [f"rm {_MODEL}"],
    "cache": ["cache", "cache clear"],
    "completion": [
        "completion zsh > ~/.zfunc/_dflash2",
        "completion bash > ~/.dflash2.bash",
        "completion fish > ~/.config/fish/completions/dflash2.fish",
    ],
}


def examples_of(command: str) -> str | None:
    lines = [f"  dflash2 {example}" for example in EXAMPLES.get(command, [])]
    return "\n".join([_HEADING, *lines]) if lines else None


class KeepingExamples(HelpFormatter):
    """Wraps all text but the examples, which must stay fit to paste."""

    def _fill_text(self, text: str, width: int, indent: str) -> str:
        return text if text.startswith(_HEADING) else super()._fill_text(text, width, indent)
