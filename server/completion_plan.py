"""A completion request to the engine's orders."""

from dataclasses import replace
from typing import cast

from dflash2_mlx.sampling.grammar import Grammar

from .choice import Order
from .completion_replies import CompletionReplies
from .context import check_text
from .errors import invalid, unsupported
from .planning import answer_schema, check_room, check_schema_size, choice_settings
from .requests import CompletionRequest
from .served import Served

Prompt = str | list[int]


def plan_completion(
    served: Served, request: CompletionRequest
) -> tuple[list[Order], CompletionReplies]:
    prompts, is_scored = _prompts(request), request.logprobs is not None
    check_room(served, len(prompts) * (request.n or 1))
    if request.echo and is_scored:
        raise unsupported("echo", "The prompt is not scored: drop either `echo` or `logprobs`.")
    grammar = _grammar(served, request)
    orders, texts = [], []
    for prompt in prompts:
        tokens = _tokens(served, prompt)
        choices = choice_settings(served, request, tokens)
        text = prompt if isinstance(prompt, str) else served.tokenizer.decode(tokens)
        for settings in choices:
            reader = served.format.plain_reader(request.stop_strings)
            orders.append(
                Order(tokens, replace(settings, grammar=grammar), reader, request.logprobs)
            )
            texts.append(text)
    token_bytes = served.grammars.llg_tokenizer if is_scored else None
    return orders, CompletionReplies(served.name, texts, bool(request.echo), token_bytes)


def _prompts(request: CompletionRequest) -> list[Prompt]:
    given = request.prompt
    is_one = isinstance(given, str) or not given or isinstance(given[0], int)
    return cast(list[Prompt], [given] if is_one else given)


def _tokens(served: Served, prompt: Prompt) -> list[int]:
    if isinstance(prompt, str):
        tokenizer = served.tokenizer
        check_text(tokenizer, prompt, served.max_context)
        has_start = tokenizer.bos_token is not None and prompt.startswith(tokenizer.bos_token)
        prompt = tokenizer.encode(prompt, add_special_tokens=not has_start)
    if not prompt:
        raise invalid("prompt", "The prompt is empty. Give at least one token.")
    return cast(list[int], prompt)


def _grammar(served: Served, request: CompletionRequest) -> Grammar | None:
    if (schema := answer_schema(request)) is None:
        return None
    check_schema_size("response_format", schema)
    return served.grammars.compile(served.format.constraint(None, schema=schema))
