"""A request's bytes to a JSON object, within the limits."""

import asyncio
import re
from codecs import BOM_UTF8
from itertools import chain
from math import isfinite
from typing import Any

from fastapi import Request
from pydantic_core import from_json

from .. import limits
from ..errors import ApiError
from .attachments import PartedJson

_HIGH, _LOW = rb"\\ud[89ab][0-9a-f]{2}", rb"\\ud[c-f][0-9a-f]{2}"
_LONE_SURROGATE = re.compile(rb"(?i)%b(?!%b)|%b(?<!%b%b)" % (_HIGH, _LOW, _LOW, _HIGH, _LOW))


async def read_body(request: Request, attached_bytes: int) -> list[bytes]:
    """The body in pieces, with the latest `attached_bytes` of its images and files.

    A refused body is read to its end too, or a client that is still sending would see only a reset.
    """
    _check_sent(int(request.headers.get("content-length", 0)))
    body, sent, refusal = PartedJson(attached_bytes), 0, _encoding_refusal(request)
    try:
        async with asyncio.timeout(limits.BODY_SECONDS):
            async for chunk in request.stream():
                _check_sent(sent := sent + len(chunk))
                if not refusal:
                    body.add(chunk)
                    refusal = _size_refusal(body)
    except TimeoutError:
        message = f"The body did not arrive within {limits.BODY_SECONDS:g} seconds. Send it again."
        raise refusal or ApiError(408, "body_timeout", message) from None
    pieces = body.finish()
    if refusal := refusal or _size_refusal(body):
        raise refusal
    return pieces


def parse_object(body: bytes) -> dict[str, Any]:
    """The JSON object in a request's body.

    The parser itself refuses NaN, and whatever is not UTF-8.
    """
    if sum(map(body.count, (b",", b"[", b"{"))) > limits.JSON_VALUES:
        message = f"The body has over {limits.JSON_VALUES:,} commas and brackets. Shorten it."
        raise ApiError(413, "body_too_large", message)
    try:
        value = from_json(_surrogates_replaced(body.removeprefix(BOM_UTF8)), allow_inf_nan=False)
    except ValueError as error:
        if "recursion limit" in str(error):
            raise _too_deep() from None
        raise _not_json(str(error)) from None
    if not isinstance(value, dict):
        raise _not_json("it must be an object")
    _check_values(value)
    return value


def _surrogates_replaced(body: bytes) -> bytes:
    """Replaces lone surrogates, which no tokenizer takes.

    JavaScript clients cut an emoji in half, and then send it again with every turn.
    """
    if b"\\ud" not in body and b"\\uD" not in body:
        return body
    # With escaped backslashes respelled, each one that is left starts an escape.
    return _LONE_SURROGATE.sub("\ufffd".encode(), body.replace(b"\\\\", b"\\u005c"))


def _encoding_refusal(request: Request) -> ApiError | None:
    encoding = request.headers.get("content-encoding", "")
    if encoding.lower() in ("", "identity"):
        return None
    message = (
        f"The body is compressed (Content-Encoding {encoding!r:.40}), and the server reads only "
        "plain JSON. Turn off the client's compression of requests."
    )
    return ApiError(415, "unsupported_encoding", message)


def _size_refusal(body: PartedJson) -> ApiError | None:
    if body.text_bytes <= limits.BODY_BYTES:
        return None
    message = f"The body is over {limits.BODY_BYTES // 2**20} MiB, images aside. Shorten it."
    return ApiError(413, "body_too_large", message)


def _check_sent(size: int) -> None:
    if size > limits.SENT_BYTES:
        message = f"The body is over {limits.SENT_BYTES // 2**30} GiB. Remove earlier images."
        raise ApiError(413, "body_too_large", message)


def _check_values(root: dict[str, Any]) -> None:
    containers: list[Any] = [root]
    for _ in range(limits.NESTING):
        members = (each.values() if isinstance(each, dict) else each for each in containers)
        values = list(chain.from_iterable(members))
        if not all(isfinite(value) for value in values if isinstance(value, float)):
            raise _not_json("a number is too large")
        containers = [value for value in values if isinstance(value, dict | list)]
    if containers:
        raise _too_deep()


def _not_json(reason: str) -> ApiError:
    return ApiError(400, "invalid_json", f"The body is not valid JSON for a request: {reason}.")


def _too_deep() -> ApiError:
    message = f"The body is nested more than {limits.NESTING} levels deep. Flatten it."
    return ApiError(400, "nested_too_deeply", message)
