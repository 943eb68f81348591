"""OpenAI's options that this server cannot honour. To accept them in silence would mislead."""

from typing import Any

from .errors import unsupported
from .requests import GenerationRequest

_TEXT_ONLY = "This server writes text only."
_NO_CACHE_OPTIONS = "The prefix cache works by itself; leave it out."
# For each: the values that ask for nothing, and the remedy.
_OPTIONS: dict[str, tuple[list[Any], str]] = {
    "audio": ([], _TEXT_ONLY),
    "modalities": ([[], ["text"]], _TEXT_ONLY),
    "functions": ([[]], "Send them as `tools`."),
    "function_call": (["none"], "Use `tools` and `tool_choice`."),
    "prediction": ([], "Put the text in a message: drafts are copied from the prompt."),
    "web_search_options": ([], "Give the model a search tool instead."),
    "moderation": ([], "Leave it out."),
    "store": ([False], "The server stores no replies; leave it out."),
    "verbosity": (["medium"], "Ask for the length in the prompt."),
    "service_tier": (["auto", "default"], "There is one tier; leave it out."),
    "prompt_cache_retention": (["in_memory", "in-memory"], _NO_CACHE_OPTIONS),
    "prompt_cache_options": ([{}, {"mode": "implicit"}], _NO_CACHE_OPTIONS),
    "suffix": ([""], "Write the model's fill-in-the-middle markers in the prompt."),
}


def refuse_unsupported(request: GenerationRequest) -> None:
    sent = request.sent
    for name, (harmless, remedy) in _OPTIONS.items():
        if sent.get(name) not in [None, *harmless]:
            raise unsupported(name, remedy)
    if sent.get("best_of") not in (None, 1, request.n):
        raise unsupported("best_of", "Ask for `n` choices with `logprobs`, and pick one.")
    if (sent.get("stream_options") or {}).get("include_obfuscation"):
        raise unsupported("stream_options.include_obfuscation", "Leave it out.")
