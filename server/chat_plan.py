"""A chat request to its choices."""

from dataclasses import replace

from dflash2_mlx.chat.template import ChatPrompt
from dflash2_mlx.engine.job import Job
from dflash2_mlx.errors import DFlashError
from dflash2_mlx.sampling.grammar import Grammar

from .chat_replies import ChatReplies
from .choice import Choice
from .errors import invalid, unsupported
from .planning import answer_schema, check_room, check_schema_size, choice_settings
from .requests import ChatRequest, Object, ReasoningOptions
from .served import Served
from .tool_choice import ToolUse


def plan_chat(served: Served, request: ChatRequest) -> tuple[list[Choice], ChatReplies]:
    check_room(served, request.n or 1)
    if request.top_logprobs and not request.logprobs:
        raise invalid("top_logprobs", "top_logprobs needs `logprobs: true`.")
    tools, schema = ToolUse.of(request), answer_schema(request)
    if tools.required and schema is not None:
        schema = None  # the reply is calls, so there is no answer for it to shape
    if tools.shown and not served.format.parses_tools:
        raise unsupported("tools", "This model has no known format for calls. Use another one.")

    _check_continuation(request)
    prompt = _prompt(served, request, tools, schema)
    if prompt.continues_answer and (tools.required or schema is not None):
        raise invalid(
            "messages",
            "A last message of the assistant's cannot be continued under a response_format or a "
            "required call. Remove one or the other.",
        )
    each = choice_settings(served, request, prompt.tokens)
    grammar = _grammar(served, prompt.text, schema, tools)
    top_logprobs = (request.top_logprobs or 0) if request.logprobs else None
    choices = [
        Choice(
            index,
            Job(prompt, replace(settings, grammar=grammar), top_logprobs),
            served.format.reader(
                prompt.text,
                tools.shown or None,
                request.stop_strings,
                max_calls=None if tools.parallel else 1,
                answer_is_json=schema is not None,
            ),
            request.marks_drafts,
        )
        for index, settings in enumerate(each)
    ]
    token_bytes = served.grammars.llg_tokenizer if request.logprobs else None
    return choices, ChatReplies(served.name, token_bytes)


def _check_continuation(request: ChatRequest) -> None:
    """vLLM's switches are accepted where they say what the last message implies."""
    continues = request.messages[-1].role == "assistant"
    implied = {"continue_final_message": continues, "add_generation_prompt": not continues}
    for name, value in implied.items():
        if getattr(request, name) not in (None, value):
            rule = "The last message is continued if it is the assistant's, and otherwise answered."
            raise unsupported(name, f"{rule} Leave it out.")


def _prompt(
    served: Served, request: ChatRequest, tools: ToolUse, schema: Object | None
) -> ChatPrompt:
    if not served.tokenizer.has_chat_template:
        raise invalid("messages", "This model has no chat template. Use /v1/completions.")
    reasoning = request.reasoning or ReasoningOptions()
    thinks = reasoning.enabled if request.enable_thinking is None else request.enable_thinking
    variables: Object = {"enable_thinking": thinks}  # None is left out
    if schema is not None:  # Muse Glimmer's template shows it to the model
        variables["response_format"] = {"type": "json_schema", "json_schema": {"schema": schema}}
    return served.template.prompt(
        request.sent["messages"],
        tools.shown or None,
        reasoning_effort=request.reasoning_effort or reasoning.effort,
        variables=variables | (request.chat_template_kwargs or {}),
    )


def _grammar(served: Served, prompt: str, schema: Object | None, tools: ToolUse) -> Grammar | None:
    if schema is None and not (tools.required or tools.is_strict):
        return None
    parameters = [tool["function"].get("parameters") for tool in tools.enforced]
    check_schema_size("tools" if schema is None else "response_format", [schema, parameters])

    def compiled(enforced: list[Object]) -> Grammar:
        constraint = served.format.constraint(
            prompt,
            schema=schema,
            tools=enforced or None,
            call_required=tools.required,
            parallel=tools.parallel,
        )
        return served.grammars.compile(constraint)

    def compiles(tool: Object) -> bool:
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
