"""From parsed flags and the settings file to configs. Only `check_settings` imports MLX."""

import os
from argparse import Namespace
from collections.abc import Iterable, Iterator
from dataclasses import fields
from inspect import signature
from itertools import chain, permutations
from typing import Any, TypeVar

from ..config import (
    KEY_VARIABLE,
    SMALL_MODEL,
    Clash,
    ModelConfig,
    ServerConfig,
    SocketConfig,
    as_flag,
    clashes,
    is_given,
    refuse_given,
)
from ..errors import BadValue, DFlashError
from .parser import serve_parser
from .settings_file import Layer, Setting, SettingsFile, chosen_path

Config = TypeVar("Config")

# A model that nobody has named must not get these, least of all the leave to run its code.
_OF_ONE_CHECKPOINT = {
    *["model", "draft_model", "adapter_path", "chat_template", "tool_call_format"],
    *["extra_eos_token", "quantize_activations", "trust_remote_code"],
}
_MODEL_FIELDS = {each.name for each in fields(ModelConfig)}


def config_of(kind: type[Config], args: Namespace, **instead: Any) -> Config:
    """A config with each field from the flag of its name. It has the defaults for the rest."""
    values = vars(args) | instead
    names = (name for name in signature(kind).parameters if values.get(name) is not None)
    return kind(**{name: values[name] for name in names})


def model_config(args: Namespace, **instead: Any) -> ModelConfig:
    if "image" in args and not args.image:
        refuse_typed(args, ["max_image_pixels"], "has no use without --image")
    return config_of(ModelConfig, args, **instead)


def socket_config(args: Namespace) -> SocketConfig:
    return ServerSettings(args).socket()


def server_config(args: Namespace) -> ServerConfig:
    settings = ServerSettings(args)
    models = {name: settings.model(name)[0] for name in settings.tables}
    return ServerConfig(settings.socket(), models, settings.model(None)[0])


def check_settings(args: Namespace) -> None:
    """Refuses now, and with its line, a value that a model would refuse only as it loads."""
    from ..chat.reading.call_format import named_format
    from ..loaded import cache_options, check_values

    settings = ServerSettings(args)
    for name in settings.tables:
        config, layer = settings.model(name)
        try:
            check_values(config)
            cache_options(config)
            if config.tool_call_format is not None:
                named_format(config.tool_call_format)
        except DFlashError as error:
            raise settings.located(error, layer) from None


def refuse_typed(args: Namespace, names: Iterable[str], reason: str) -> None:
    refuse_given(vars(args), names, reason)


class ServerSettings:
    """Three layers, each of which beats the one before: the top of the file, a model's table, and
    the flags. `tables` has each model by its name, the default first."""

    def __init__(self, args: Namespace) -> None:
        self.file = SettingsFile(chosen_path(vars(args).get("config")))
        self._flags = {name: Setting(v) for name, v in vars(args).items() if is_given(v)}
        self._top, tables = dict(self.file.top), dict(self.file.tables)
        if "model" in self._top:  # then the keys of one checkpoint beside it are its own
            own = {name: self._top.pop(name) for name in self._top.keys() & _OF_ONE_CHECKPOINT}
            tables = {own["model"].value: own} | tables
        self.default = self.file.default or next(iter(tables), SMALL_MODEL)
        if asked := self._flags.pop("model", None):
            same = [name for name, table in tables.items() if table["model"].value == asked.value]
            self.default = asked.value if asked.value in tables or not same else same[0]
            self.default = os.fsencode(self.default).decode(errors="replace")
            tables.setdefault(self.default, {"model": asked})
        self.tables: dict[str, Layer] = {self.default: {}} | tables

    def socket(self) -> SocketConfig:
        key = os.environ.get(KEY_VARIABLE)
        layer = self._top | ({} if key is None else {"api_key": Setting(key)}) | self._flags
        values = _values(layer)
        origins = tuple(chain.from_iterable(values.get("allowed_origins", ())))
        try:
            return config_of(SocketConfig, Namespace(**values), allowed_origins=origins)
        except DFlashError as error:
            raise self.located(error, layer) from None

    def model(self, name: str | None) -> tuple[ModelConfig, Layer]:
        """The config of a table, or with None that of any other model, and where its values are
        from."""
        top = self._top if name is not None else _for_any_checkpoint(self._top)
        flags = self._flags if name == self.default else _for_any_checkpoint(self._flags)
        layers = [top, {} if name is None else self.tables[name], flags]
        layer = self._merged(layers)
        inherited = {key for key, each in layer.items() if each is top.get(key)}
        inherited |= layer.keys() & _for_any_checkpoint(flags).keys()
        if name is not None and len(self.tables) == 1 and not self.file.tables:
            inherited = set()  # a lone model can only have been meant
        try:
            return ModelConfig(**_values(layer), inherited=frozenset(inherited)), layer
        except DFlashError as error:
            raise self.located(error, layer) from None

    def located(self, error: DFlashError, layer: Layer) -> DFlashError:
        """The error, with the line of the key that it names if that is in the file."""
        for name, (_, place) in layer.items():
            if place and isinstance(error, BadValue) and error.name == name:
                return self.file.error(place, f"{place[-1]} {error.problem}")
        named = [each for name, each in layer.items() if as_flag(name) in str(error).split()]
        if named and named[0].place:
            return self.file.error(named[0].place, str(error))
        return error

    def _merged(self, layers: list[Layer]) -> Layer:
        """Of two settings that exclude each other, the stronger stays."""
        merged = {k: each for layer in layers for k, each in layer.items() if k in _MODEL_FIELDS}
        strength = {name: each.strength for name, each in merged.items()}
        if strength.get("draft_model", 0) > strength.get("no_draft", 0):
            merged.pop("no_draft", None)
        while clash := next(_clashes(_values(merged)), None):
            name, cause, reason = clash
            if reason.startswith("needs"):
                # It is passed over if what it needs was beaten, or if it serves another model.
                is_own = len(merged[name].place) > 1
                users = layers if is_own else [*layers, *self.tables.values()]
                loser, yields = name, any(is_given(_values(each).get(cause)) for each in users)
            else:
                loser = min(name, cause, key=strength.__getitem__)
                yields = strength[name] != strength[cause]
            if not yields:
                error = DFlashError(f"{as_flag(name)} {reason}. Drop it.")
                raise self.located(error, {name: merged[name]})
            del merged[loser]
        return merged


def _clashes(values: dict[str, Any]) -> Iterator[Clash]:
    yield from clashes(values)
    for group in serve_parser().exclusive_groups():
        for name, cause in permutations([each for each in group if is_given(values.get(each))], 2):
            yield Clash(name, cause, f"is not allowed with {as_flag(cause)}")


def _values(layer: Layer) -> dict[str, Any]:
    return {name: each.value for name, each in layer.items()}


def _for_any_checkpoint(layer: Layer) -> Layer:
    return {name: each for name, each in layer.items() if name not in _OF_ONE_CHECKPOINT}
