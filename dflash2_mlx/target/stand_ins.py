"""Changing what a module does in one view of a model. mlx-lm's own objects stay as they are."""

import copy
from collections.abc import Callable
from functools import cache
from types import FunctionType
from typing import Any

import mlx.nn as nn


def standing_in(module: nn.Module, call: Callable[..., Any]) -> nn.Module:
    """A module that passes for this one in every way, except that calling it calls `call`."""
    replica = copy.copy(module)
    object.__setattr__(replica, "__class__", _forwarding(type(module)))
    vars(replica)["_call"] = call
    return replica


def makes_call(layer: type, name: str, function: Callable[..., Any]) -> bool:
    """Whether the layer's own `__call__` calls that function by that name."""
    call = vars(layer).get("__call__")
    if not isinstance(call, FunctionType) or name not in call.__code__.co_names:
        return False
    return call.__globals__.get(name) is function


def rebound(layer: type, name: str, function: Callable[..., Any]) -> FunctionType:
    """The layer's own `__call__`, in which `name` means `function`."""
    call = vars(layer)["__call__"]
    names = call.__globals__ | {name: function}
    own = FunctionType(call.__code__, names, call.__name__, call.__defaults__, call.__closure__)
    own.__kwdefaults__ = call.__kwdefaults__
    return own


@cache
def _forwarding(kind: type) -> type:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    return type(kind.__name__, (kind,), {"__call__": forward})
