"""What both routes do to turn a prompt into choices. It runs off the event loop."""

import json
from typing import Any

from dflash2_mlx.decoding.settings import Settings

from . import limits
from .context import check_tokens
from .errors import ApiError, invalid
from .requests import GenerationRequest, Object
from .served import Served


def choice_settings(
    served: Served, request: GenerationRequest, prompt: list[int]
) -> list[Settings]:
    """One for each of the prompt's `n` choices, still without a grammar."""
    check_tokens(prompt, served.max_context)
    if not served.may_draft:
        if request.block_size not in (None, "auto", 1):
            raise invalid("block_size", "block_size above 1 needs a drafter, and none is loaded.")
        request = request.model_copy(update={"block_size": 1})
    choices = [
        served.defaults.settings_for(request, len(prompt), choice)
        for choice in range(request.n or 1)
    ]
    choices[0].check_vocabulary(prompt, served.engine.vocab_size)
    return [settings.within(served.max_context, len(prompt)) for settings in choices]


def check_room(served: Served, choices: int) -> None:
    """A 429 would be retried for ever."""
    if choices > served.max_jobs:
        raise invalid(
            "n",
            f"The request asks for {choices} replies, and the server holds {served.max_jobs} "
            "at once. Lower n, or send fewer prompts.",
        )


def answer_schema(request: GenerationRequest) -> Object | None:
    wanted = request.response_format
    if wanted is None or wanted.type == "text":
        return None
    if wanted.type == "json_object":
        return {"type": "object"} if wanted.definition is None else wanted.definition
    if wanted.json_schema is None:
        raise invalid("response_format", "A response_format of json_schema needs `json_schema`.")
    schema = wanted.json_schema.definition
    return {"type": "object"} if schema is None else schema


def check_schema_size(param: str, schemas: Any) -> None:
    if len(json.dumps(schemas, separators=(",", ":"))) > limits.SCHEMA_BYTES:
        message = f"The schemas to enforce are over {limits.SCHEMA_BYTES // 2**10} KiB. Trim them."
        raise ApiError(400, "schema_too_large", message, param)
