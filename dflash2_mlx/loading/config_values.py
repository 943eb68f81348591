"""The values in a model's configs. mlx-lm checks none, so a bad one would crash the first pass or
give garbage."""

import math
import sys
from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from inspect import ismodule
from pathlib import Path
from typing import Any

from mlx_lm.utils import _get_classes

from ..checks import flag, number, whole_number
from ..errors import DFlashError
from ..system.files import read_json

_ROPE_SECTIONS = ("rope_parameters", "rope_scaling")
_SECTIONS = ("text_config", "vision_config", "quantization", "lora_parameters", *_ROPE_SECTIONS)
_POSITIVE = ("rope_theta", "factor", "rope_local_base_freq")
_EPSILONS = ("rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon", "norm_eps")
# mlx-lm takes these from plain dictionaries, so its classes do not state their types.
_UNDECLARED: dict[str, Any] = {
    **dict.fromkeys(["bits", "group_size", "original_max_position_embeddings"], int | None),
    **dict.fromkeys(["patch_size", "spatial_merge_size", "merge_size"], int | None),
    **dict.fromkeys(["rope_theta", "factor", "partial_rotary_factor"], float | None),
    **dict.fromkeys(["low_freq_factor", "high_freq_factor", "attention_factor"], float | None),
    **dict.fromkeys(["beta_fast", "beta_slow", "mscale", "mscale_all_dim"], float | None),
}
_OF_ADAPTERS = {"num_layers": int, "rank": int, "scale": float, "dropout": float}


def check_model_config(path: Path, config: dict[str, Any], strict: bool = False) -> None:
    """Refuses a value that cannot be right, if the architecture reads its key.

    mlx-lm's types are often narrower than what works. So only `strict` holds a config to them,
    which serves to find the cause once the model has failed to build.
    """
    _check(path, config, _UNDECLARED | _declared_types(config), strict)


def check_adapter_config(path: Path) -> None:
    _check(path, read_json(path), _OF_ADAPTERS, strict=True)


def check_end_tokens(where: str, config: dict[str, Any]) -> None:
    tokens = config.get("eos_token_id")
    for token in tokens if isinstance(tokens, list) else [tokens]:
        if token is not None:
            whole_number(f"{where}: eos_token_id", token, -math.inf)


def _check(path: Path, config: dict[str, Any], types: dict[str, Any], strict: bool) -> None:
    try:
        for name, key, value in _entries(config):
            _check_value(name, key, value, types.get(key), strict)
    except DFlashError as error:
        raise DFlashError(f"{path}: {error} Repair it or download it again.") from None


def _entries(section: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str, Any]]:
    """Each value, with its dotted name and its key."""
    for key, value in section.items():
        if key in _SECTIONS and value and not isinstance(value, dict):
            raise DFlashError(f"{prefix}{key} must be a JSON object, not {value!r:.60}.")
        if isinstance(value, dict) and value.keys() == {"__float__"}:  # transformers' NaN
            yield prefix + key, key, math.inf if value["__float__"] == "Infinity" else math.nan
        elif isinstance(value, dict) and (key in _SECTIONS or prefix):
            yield from _entries(value, f"{prefix}{key}.")
        elif value is not None or key != "rope_theta" or not section.get("rope_parameters"):
            yield prefix + key, key, value


def _check_value(name: str, key: str, value: Any, kind: Any, strict: bool) -> None:
    if kind is None or isinstance(value, list):
        return
    if value is None and not (kind in (int, float) and (strict or key in _POSITIVE + _EPSILONS)):
        return
    if kind in (bool, bool | None):
        if value not in (0, 1):
            flag(name, value)
    elif key in _POSITIVE:
        if number(name, value) <= 0:
            raise DFlashError(f"{name} must be above 0, not {value!r}.")
    elif key in _EPSILONS:
        number(name, value, 0)
    elif strict and kind in (int, int | None):
        whole_number(name, value, -math.inf)
    elif value != math.inf and not isinstance(value, bool):  # either can stand for no limit
        number(name, value)


def _declared_types(config: dict[str, Any]) -> dict[str, Any]:
    """The keys that the architecture's classes in mlx-lm declare as a number or a switch."""
    try:
        model_class, _ = _get_classes(config)
    except (KeyError, TypeError, ValueError):  # an unknown architecture has its own error
        return {}
    # A language model's arguments may be in the module of a base class, or in one that it imports.
    modules = [sys.modules[each.__module__] for each in model_class.__mro__]
    modules += [each for module in modules for each in vars(module).values() if ismodule(each)]
    own = [module for module in modules if module.__name__.startswith("mlx_lm.models.")]
    classes = [each for module in own for each in vars(module).values() if is_dataclass(each)]
    simple = (int, float, bool, int | None, float | None, bool | None)
    return {f.name: f.type for each in classes[::-1] for f in fields(each) if f.type in simple}
