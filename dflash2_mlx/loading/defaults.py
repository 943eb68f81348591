"""Settings from named values, and the values that a model's own files suggest."""

from inspect import signature
from pathlib import Path
from typing import Any

from ..decoding.settings import Settings
from ..errors import DFlashError
from ..sampling.processors import make_logits_processors
from ..sampling.sampler import make_sampler
from ..system.files import read_json

_FROM_GENERATION_CONFIG = {
    "temperature": "temp",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
}
_OWN_SETTINGS = ("block_size", "proposal", "max_tokens", "end_tokens", "prefill_step_size")


def settings_from(values: dict[str, Any]) -> Settings:
    """Values are named as the library's arguments. Others are passed over."""

    def among(names: Any) -> dict[str, Any]:
        return {name: values[name] for name in names if name in values}

    return Settings(
        sampler=make_sampler(**among(signature(make_sampler).parameters)),
        processors=make_logits_processors(**among(signature(make_logits_processors).parameters)),
        **among(_OWN_SETTINGS),
    )


def model_defaults(folder: Path) -> dict[str, Any]:
    """The sampling values in the folder's `generation_config.json`, checked."""
    path = folder / "generation_config.json"
    config = read_json(path) if path.exists() else {}
    values = {
        name: config[key]
        for key, name in _FROM_GENERATION_CONFIG.items()
        if config.get(key) is not None
    }
    if config.get("do_sample") is not None:
        values["temp"] = values.get("temp", 1.0) if config["do_sample"] else 0.0
    try:
        settings_from(values)
    except DFlashError as error:
        raise DFlashError(f"{path}: {error}") from None
    return values
