"""A completion request to its choices."""

from dataclasses import replace
from typing import cast

from dflash2_mlx.decoding.prompt import Prompt
from dflash2_mlx.engine.job import Job
from dflash2_mlx.sampling.grammar import Grammar

from .choice import Choice
from .completion_replies import CompletionReplies
from .context import check_text
from .errors import invalid, unsupported
from .planning import answer_schema, check_room, check_schema_size, choice_settings
from .requests import CompletionRequest
from .served import Served

_SentPrompt = str | list[int]


def plan_completion(
    served: Served, request: CompletionRequest
) -> tuple[list[Choice], CompletionReplies]:
    prompts, is_scored = _prompts(request), request.logprobs is not None
    check_room(served, len(prompts) * (request.n or 1))
    if request.echo and is_scored:
        raise unsupported("echo", "The prompt is not scored: drop either `echo` or `logprobs`.")
    grammar = _grammar(served, request)
    choices: list[Choice] = []
    texts = []
    for prompt in prompts:
        tokens = _tokens(served, prompt)
        each = choice_settings(served, request, tokens)
        text = prompt if isinstance(prompt, str) else served.tokenizer.decode(tokens)
        for settings in each:
            reader = served.format.plain_reader(request.stop_strings)
            job = Job(Prompt(tokens), replace(settings, grammar=grammar), request.logprobs)
            choices.append(Choice(len(choices), job, reader, request.marks_drafts))
            texts.append(text)
    token_bytes = served.grammars.llg_tokenizer if is_scored else None
    return choices, CompletionReplies(served.name, texts, bool(request.echo), token_bytes)


def _prompts(request: CompletionRequest) -> list[_SentPrompt]:
    given = request.prompt
    is_one = isinstance(given, str) or not given or isinstance(given[0], int)
    return cast(list[_SentPrompt], [given] if is_one else given)


def _tokens(served: Served, prompt: _SentPrompt) -> list[int]:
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
