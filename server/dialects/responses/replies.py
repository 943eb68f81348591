"""Pieces to the wire, for `/v1/responses`."""

from itertools import count
from secrets import token_hex
from time import time
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from ...ask import Object
from ...errors import ApiError
from ...reply import Counts, Timings, Totals
from ..dialect import named_event
from ..passages import Passage, PassageReplies
from .stored import Save, item_id
from .tools import Functions

_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}


class InputDetails(BaseModel):
    cached_tokens: int
    cache_write_tokens: int  # always 0: caching costs nothing here


class OutputDetails(BaseModel):
    reasoning_tokens: int


class ResponseUsage(BaseModel):
    input_tokens: int
    input_tokens_details: InputDetails
    output_tokens: int
    output_tokens_details: OutputDetails
    total_tokens: int


class ModelResponse(BaseModel):
    model_config = ConfigDict(extra="allow")

    id: str
    object: Literal["response"] = "response"
    created_at: int
    model: str
    status: Literal["in_progress", "completed", "incomplete", "failed"] = "in_progress"
    output: list[Object] = []  # items of the types reasoning, message and function_call
    error: Object | None = None
    incomplete_details: Object | None = None
    usage: ResponseUsage | None = None
    timings: Timings | None = None


class DeletedResponse(BaseModel):
    id: str
    object: Literal["response"] = "response"
    deleted: bool = True


class InputTokens(BaseModel):
    object: Literal["response.input_tokens"] = "response.input_tokens"
    input_tokens: int


class ResponseReplies(PassageReplies):
    """A finished item has its reasoning twice: as a summary, which Codex shows, and as content.

    Only one of them is streamed, since clients join the deltas of both.
    """

    def __init__(self, model: str, echo: Object, functions: Functions, save: Save | None) -> None:
        super().__init__()
        self._response = ModelResponse(
            id=f"resp_{token_hex(12)}", created_at=int(time()), model=model, **echo
        )
        self._functions, self._save, self._numbers = functions, save, count()
        self._wants_summary = (echo.get("reasoning") or {}).get("summary") not in (None, "none")

    def opening(self, totals: Totals) -> str:
        return self._event("created", response=self._response) + self.sign_of_life()

    def sign_of_life(self) -> str:
        return self._event("in_progress", response=self._response)

    def closing(self, totals: Totals) -> str:
        self._body(totals)
        return self._event(self._response.status, response=self._response)

    def failure(self, error: ApiError) -> str:
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        self._response.status = "failed"
        self._response.error = {"code": code, "message": str(error)}
        fields = {"code": error.code, "message": str(error), "param": error.param}
        reported = named_event("error", **fields, sequence_number=next(self._numbers))
        return reported + self._event("failed", response=self._response)

    def _body(self, totals: Totals) -> str:
        """Finishes and stores the response, so that it is there before its client hears of it."""
        response = self._response
        response.status = "completed"
        if self._finish and self._finish.finish_reason == "length":
            response.status = "incomplete"
            response.incomplete_details = {"reason": "max_output_tokens"}
        response.usage, response.timings = _usage(totals.counts), totals.timings
        body = response.model_dump_json()
        if self._save:
            self._save(response.id, body.encode())
        return body

    def _opened(self, passage: Passage) -> str:
        item = self._item(passage, "in_progress")
        events = self._event("output_item.added", output_index=passage.index, item=item)
        if self._is_summary(passage):
            events += self._in_summary("part.added", passage, part=_summary(""))
        elif passage.kind != "call":
            events += self._in_content("content_part.added", passage, part=_content(passage))
        return events

    def _added(self, passage: Passage, text: str) -> str:
        if passage.kind == "call":
            return self._in_item("function_call_arguments.delta", passage, delta=text)
        if passage.kind == "text":
            return self._in_content("output_text.delta", passage, delta=text, logprobs=[])
        if self._is_summary(passage):
            return self._in_summary("text.delta", passage, delta=text)
        return self._in_content("reasoning_text.delta", passage, delta=text)

    def _closed(self, passage: Passage) -> str:
        text = passage.text
        item = self._item(passage, "incomplete" if passage.is_cut_off else "completed")
        self._response.output.append(item)
        if passage.kind == "call":
            fields = {"name": item["name"], "arguments": text}
            events = self._in_item("function_call_arguments.done", passage, **fields)
        elif passage.kind == "text":
            events = self._in_content("output_text.done", passage, text=text, logprobs=[])
        elif self._is_summary(passage):
            events = self._in_summary("text.done", passage, text=text)
            events += self._in_summary("part.done", passage, part=_summary(text))
        else:
            events = self._in_content("reasoning_text.done", passage, text=text)
        if passage.kind != "call" and not self._is_summary(passage):
            events += self._in_content("content_part.done", passage, part=_content(passage))
        return events + self._event("output_item.done", output_index=passage.index, item=item)

    def _is_summary(self, passage: Passage) -> bool:
        return passage.kind == "reasoning" and self._wants_summary

    def _item(self, passage: Passage, status: str) -> Object:
        item = {"id": self._id(passage), "status": status}
        if passage.kind == "call":
            call_id = item_id("call", self._response.id, passage.index)
            call = {"type": "function_call", "call_id": call_id, "arguments": passage.text}
            return item | call | self._functions.named(passage.name)
        is_open = status == "in_progress"  # its parts then come in events of their own
        content = [] if is_open else [_content(passage)]
        if passage.kind == "text":
            return item | {"type": "message", "role": "assistant", "content": content}
        summary = [] if is_open else [_summary(passage.text)]
        return item | {"type": "reasoning", "summary": summary, "content": content}

    def _id(self, passage: Passage) -> str:
        return item_id(_ID_PREFIXES[passage.kind], self._response.id, passage.index)

    def _in_summary(self, step: str, passage: Passage, **fields: Any) -> str:
        return self._in_item(f"reasoning_summary_{step}", passage, summary_index=0, **fields)

    def _in_content(self, step: str, passage: Passage, **fields: Any) -> str:
        return self._in_item(step, passage, content_index=0, **fields)

    def _in_item(self, step: str, passage: Passage, **fields: Any) -> str:
        return self._event(step, item_id=self._id(passage), output_index=passage.index, **fields)

    def _event(self, step: str, **fields: Any) -> str:
        return named_event(f"response.{step}", sequence_number=next(self._numbers), **fields)


def _content(passage: Passage) -> Object:
    if passage.kind == "reasoning":
        return {"type": "reasoning_text", "text": passage.text}
    return {"type": "output_text", "text": passage.text, "annotations": [], "logprobs": []}


def _summary(text: str) -> Object:
    return {"type": "summary_text", "text": text}


def _usage(counts: Counts) -> ResponseUsage:
    return ResponseUsage(
        input_tokens=counts.prompt,
        input_tokens_details=InputDetails(cached_tokens=counts.cached, cache_write_tokens=0),
        output_tokens=counts.written,
        output_tokens_details=OutputDetails(reasoning_tokens=counts.reasoning),
        total_tokens=counts.prompt + counts.written,
    )
