"""An `Ask` to its choices: prompt, settings, grammar and reader. It runs off the event loop."""

import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from dflash2_mlx.chat.length import check_text, check_tokens
from dflash2_mlx.chat.template import ChatPrompt
from dflash2_mlx.decoding.prompt import Prompt, encode_raw
from dflash2_mlx.engine.job import Job
from dflash2_mlx.errors import DFlashError
from dflash2_mlx.sampling.grammar import Grammar

from . import limits
from .ask import Ask, Chat, Object, RawPrompt
from .errors import ApiError, invalid, unsupported
from .reply import Choice
from .served import Served
from .tool_use import Tool, ToolUse

CheckWanted = Callable[[], None]  # raises if the client has left


def plan(served: Served, ask: Ask, check_wanted: CheckWanted) -> list[Choice]:
    served.weights.check(ask.weights)
    if isinstance(ask.prompt, Chat):
        _check_room(served, ask.n)
        return _plan_chat(served, ask, ask.prompt, check_wanted)
    _check_room(served, ask.n * len(ask.prompt))
    return _plan_raw(served, ask, ask.prompt)


def chat_tokens(served: Served, ask: Ask, check_wanted: CheckWanted) -> list[int]:
    """The prompt that `plan` would make of a chat, even beyond the context."""
    assert isinstance(ask.prompt, Chat)
    schema = _answer_schema(ask, ask.prompt)
    return _chat_prompt(served, ask.prompt, schema, most_counted(served), check_wanted).tokens


def count_tokens(served: Served, ask: Ask, check_wanted: CheckWanted) -> int:
    return len(chat_tokens(served, ask, check_wanted))


def most_counted(served: Served) -> int:
    """The tokens of a prompt that is not answered."""
    return max(served.max_context, limits.COUNTED_TOKENS)


def _plan_chat(served: Served, ask: Ask, chat: Chat, check_wanted: CheckWanted) -> list[Choice]:
    tools, schema = chat.tools, _answer_schema(ask, chat)
    prompt = _chat_prompt(served, chat, schema, served.max_context, check_wanted)
    if prompt.continues_answer and (tools.required or schema is not None):
        raise invalid(
            "messages",
            f"A last message of the assistant's cannot be continued under {ask.schema_field} or a "
            "required call. Remove one or the other.",
        )
    jobs, grammar = _jobs(served, ask, prompt), None
    if schema is not None or tools.required or tools.is_strict:
        parameters = [tool["function"].get("parameters") for tool in tools.enforced]
        _check_schema_size("tools" if schema is None else ask.schema_field, [schema, parameters])
        grammar = _chat_grammar(served, prompt.text, schema, tools)
    rules, choices = served.defaults.reasoning_for(chat.reasoning_budget), []
    for index, job in enumerate(jobs):
        settings = replace(job.settings, grammar=grammar)
        job.settings = rules.applied_to(settings, served.format, prompt.text, tools.known or None)
        reader = served.format.reader(
            prompt.text,
            tools.known or None,
            ask.stop,
            max_calls=None if tools.parallel else 1,
            answer_is_json=schema is not None,
        )
        choices.append(Choice(index, job, reader, ask.marks_drafts))
    return choices


def _plan_raw(served: Served, ask: Ask, prompts: list[RawPrompt]) -> list[Choice]:
    grammar, ends = None, frozenset[int]()
    if ask.suffix:
        prompts, ends = _around_a_gap(served, prompts, ask.suffix)
    if ask.schema is not None:
        _check_schema_size(ask.schema_field, ask.schema)
        grammar = served.grammars.compile(served.format.constraint(None, schema=ask.schema))
    jobs = [job for each in prompts for job in _jobs(served, ask, _raw_prompt(served, each))]
    for job in jobs:
        end_tokens = job.settings.end_tokens | ends
        job.settings = replace(job.settings, grammar=grammar, end_tokens=end_tokens)
    return [
        Choice(index, job, served.format.plain_reader(ask.stop), ask.marks_drafts)
        for index, job in enumerate(jobs)
    ]


def _around_a_gap(
    served: Served, prompts: list[RawPrompt], suffix: str
) -> tuple[list[RawPrompt], frozenset[int]]:
    """The prompts that ask for what lies before `suffix`, and the tokens that end that."""
    if (infill := served.infill) is None:
        raise unsupported(
            "suffix",
            f"The tokenizer of {served.name} has no fill-in-the-middle markers that we know. "
            "Leave it out, or use a model that has them, such as Qwen's.",
        )
    texts = [prompt for prompt in prompts if isinstance(prompt, str)]
    if len(texts) < len(prompts):
        raise invalid("prompt", "With a suffix, send the prompt as text and not as token ids.")
    return [infill.text(text, suffix) for text in texts], infill.end_tokens


def _answer_schema(ask: Ask, chat: Chat) -> Object | None:
    """None if the reply must be calls, as there is then no answer to shape."""
    return None if chat.tools.required else ask.schema


def _chat_prompt(
    served: Served, chat: Chat, schema: Object | None, most_tokens: int, check_wanted: CheckWanted
) -> ChatPrompt:
    if chat.tools.known and (fault := served.format.tools_fault):
        raise unsupported("tools", fault)
    if not served.tokenizer.has_chat_template:
        remedy = "Use /v1/completions, or /api/generate with `raw`."
        raise invalid("messages", f"This model has no chat template. {remedy}")
    variables: Object = {}
    if schema is not None:  # Muse Glimmer's template shows it to the model
        variables["response_format"] = {"type": "json_schema", "json_schema": {"schema": schema}}
    return served.template.prompt(
        chat.messages,
        chat.tools.shown or None,
        reasoning_effort=chat.effort,
        variables=variables | chat.variables,
        continues=chat.continues,
        opens_reply=chat.opens_reply,
        most_tokens=most_tokens,
        check_wanted=check_wanted,
    )


def _raw_prompt(served: Served, prompt: RawPrompt) -> Prompt:
    if isinstance(prompt, str):
        check_text(served.tokenizer, prompt, served.max_context)
        prompt = encode_raw(served.tokenizer, prompt)
    if not prompt:
        raise invalid("prompt", "The prompt is empty. Give at least one token.")
    return Prompt(prompt)


def _jobs(served: Served, ask: Ask, prompt: Prompt) -> list[Job]:
    """One for each of the prompt's `n` choices, still without a grammar."""
    check_tokens(prompt.tokens, served.max_context)
    tuning, length = ask.tuning, len(prompt.tokens)
    if not served.may_draft and tuning.block_size not in (None, "auto", 1):
        raise invalid("block_size", "block_size above 1 needs a drafter, and none is loaded.")
    only_reads = ask.max_tokens == 0
    max_tokens = 1 if only_reads else ask.max_tokens
    each = [served.defaults.settings_for(tuning, max_tokens, length, n) for n in range(ask.n)]
    each[0].check_vocabulary(prompt.tokens, served.engine.vocab_size)
    return [
        Job(
            prompt,
            settings.for_model(served.tokenizer, served.may_draft).within(
                served.max_context, length
            ),
            ask.top_logprobs,
            retention=ask.retention,
            only_reads=only_reads,
        )
        for settings in each
    ]


def _chat_grammar(served: Served, prompt: str, schema: Object | None, tools: ToolUse) -> Grammar:
    def compiled(enforced: list[Tool]) -> Grammar:
        constraint = served.format.constraint(
            prompt,
            schema=schema,
            tools=enforced or None,
            call_required=tools.required,
            parallel=tools.parallel,
        )
        return served.grammars.compile(constraint)

    def compiles(tool: Tool) -> bool:
        try:
            compiled([tool])
        except DFlashError:
            return False
        return True

    try:
        return compiled(tools.enforced)
    except DFlashError:
        if not tools.required:
            raise
    return compiled(tools.enforced_where(compiles))


def _check_room(served: Served, choices: int) -> None:
    """Refuses more choices than the server ever holds, as a 429 would be retried for ever."""
    if choices > served.max_jobs:
        raise invalid(
            "n",
            f"The request asks for {choices} replies, and the server holds {served.max_jobs} "
            "at once. Lower n, or send fewer prompts.",
        )


def _check_schema_size(param: str, schemas: Any) -> None:
    if len(json.dumps(schemas, separators=(",", ":"))) > limits.SCHEMA_BYTES:
        message = f"The schemas to enforce are over {limits.SCHEMA_BYTES // 2**10} KiB. Trim them."
        raise ApiError(400, "schema_too_large", message, param)
