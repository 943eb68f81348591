"""Puts other tokens in place of the target's picks, at places that the reply so far decides.

A token that is replaced ends its block, so every later row is picked after what was really emitted.
"""

from collections.abc import Iterator
from typing import Protocol

import mlx.core as mx

from .acceptance import Token


class Steering(Protocol):
    """One reply's. The properties are about its next token."""

    catches_end_token: bool  # whether it may yet replace one

    @property
    def forced(self) -> int | None:
        """The token that comes next, whatever is picked."""

    @property
    def instead_of_end(self) -> int | None:
        """The token that comes next if an end token is picked."""

    def advance(self, token: int, replaced_an_end: bool) -> None:
        """Takes the token that was emitted, unless that is an end token."""


def steered(
    steering: Steering, accepted: Iterator[Token], end_tokens: frozenset[int]
) -> Iterator[Token]:
    for token in accepted:
        other, replaces_an_end = steering.forced, False
        if other is None and token.id in end_tokens:
            other = steering.instead_of_end
            replaces_an_end = other is not None
        emitted = token
        if other is not None and other != token.id:
            emitted = token._replace(id=other, row=None)
        if emitted.id not in end_tokens:
            steering.advance(emitted.id, replaces_an_end)
        yield emitted
        if emitted is not token:
            return


def steered_on_device(steering: Steering, picked: mx.array, end_tokens: frozenset[int]) -> mx.array:
    """What `steered` will make of one pick, for a step that starts before the host has read it."""
    if steering.forced is not None:
        return mx.array([steering.forced], picked.dtype)
    if (other := steering.instead_of_end) is None:
        return picked
    is_end = mx.equal(picked, mx.array(sorted(end_tokens), picked.dtype)).any()
    return mx.where(is_end, mx.array(other, picked.dtype), picked)
