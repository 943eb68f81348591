"""A request's bytes to a JSON object, within the limits."""

import asyncio
from itertools import chain
from math import isfinite
from typing import Any

from fastapi import Request
from pydantic_core import from_json

from . import limits
from .errors import ApiError


async def read_body(request: Request) -> bytes:
    _check_size(int(request.headers.get("content-length", 0)))
    body = bytearray()
    try:
        async with asyncio.timeout(limits.BODY_SECONDS):
            async for chunk in request.stream():
                body += chunk
                _check_size(len(body))
    except TimeoutError:
        message = f"The body did not arrive within {limits.BODY_SECONDS:g} seconds. Send it again."
        raise ApiError(408, "body_timeout", message) from None
    return bytes(body)


def parse_object(body: bytes) -> dict[str, Any]:
    """The parser itself refuses NaN, lone surrogates and whatever else is not UTF-8."""
    if sum(map(body.count, (b",", b"[", b"{"))) > limits.JSON_VALUES:
        message = f"The body has over {limits.JSON_VALUES:,} commas and brackets. Shorten it."
        raise ApiError(413, "body_too_large", message)
    try:
        value = from_json(body, allow_inf_nan=False)
    except ValueError as error:
        if "recursion limit" in str(error):
            raise _too_deep() from None
        raise _not_json(f"{error}. NaN, Infinity and lone surrogates are not allowed") from None
    if not isinstance(value, dict):
        raise _not_json("it must be an object")
    _check_values(value)
    return value


def _check_size(size: int) -> None:
    if size > limits.BODY_BYTES:
        message = f"The body is over {limits.BODY_BYTES // 2**20} MiB. Shorten it."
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
