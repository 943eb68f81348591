"""The settings file. Each key is one of `serve`'s flags, and is read as that flag is."""

import json
import os
import tomllib
from argparse import Action, ArgumentTypeError
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import fields
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple

from platformdirs import user_config_path

from ..config import CONFIG_VARIABLE, SocketConfig, is_template_text
from ..errors import DFlashError, warn
from .parser import serve_parser

Place = tuple[str, ...]  # of a key: the names of its tables, and then its own

_MOST_BYTES = 2**17
_OF_THE_PROCESS = {"no_wired_limit", "pipeline", *(each.name for each in fields(SocketConfig))}


class Setting(NamedTuple):
    value: Any
    place: Place = ()  # empty for a flag

    @property
    def strength(self) -> int:
        """A flag beats a model's table, which beats the top of the file."""
        return {0: 2, 1: 0}.get(len(self.place), 1)


Layer = dict[str, Setting]  # by the name of a config's field


def usual_path() -> Path:
    return user_config_path("dflash2-mlx") / "config.toml"


def chosen_path(flag: str | None) -> Path | None:
    """The file that `--config` or the variable names, or else the usual one if it is there."""
    if name := flag or os.environ.get(CONFIG_VARIABLE):
        return None if name == "none" else Path(os.path.expanduser(name)).absolute()  # noqa: PTH111
    return usual_path() if os.path.lexists(usual_path()) else None


class SettingsFile:
    """The checked keys of a file: those at its `top`, and each model's in `tables`."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self._text = _text_of(path) if path else ""
        self._flags = serve_parser().long_flags(but=["help", "config"])
        keys = self._parsed()
        models, self.default = keys.pop("models", {}), keys.pop("default", None)
        self.top = self._layer(keys, ())
        self.tables = dict(self._tables(models))
        if self.default not in (None, *self.tables):
            names = f"Choose from: {', '.join(self.tables)}" if self.tables else "Add one"
            raise self.error(("default",), f"default names no table [models.NAME]. {names}.")
        if path and "api_key" in self.top and _is_open_to_others(path):
            warn(f"Other users can read the key in {path}. Give the file mode 600, with chmod.")

    def error(self, place: Place, problem: str) -> DFlashError:
        return DFlashError(f"{self.path}, line {_line_of(place, self._text)}: {problem}")

    def _parsed(self) -> dict[str, Any]:
        try:
            return tomllib.loads(self._text)
        except (ValueError, RecursionError) as error:
            raise DFlashError(
                f"{self.path} is not valid TOML: {error}. {_remedy(self._text, str(error))}"
            ) from None

    def _tables(self, models: Any) -> Iterator[tuple[str, Layer]]:
        if not isinstance(models, dict):
            raise self.error(("models",), "Give each model a table, headed [models.NAME].")
        for name, keys in models.items():
            if not isinstance(keys, dict):
                raise self.error(("models", name), "Give each model a table, headed [models.NAME].")
            yield from self._tables_at(("models", name), keys)

    def _tables_at(self, place: Place, keys: dict[str, Any]) -> Iterator[tuple[str, Layer]]:
        """To TOML, [models.qwen3.8] is a table `8` within `qwen3`. To its writer it is a name."""
        name = ".".join(place[1:])
        inner = [k for k, v in keys.items() if isinstance(v, dict) and not self._nearest(k, 0.8)]
        own = {key: value for key, value in keys.items() if key not in inner}
        if own or not inner:
            if not (name.strip() and name.isprintable()) or set(name) & set('"\\'):
                raise self.error(place, f"{name!r} cannot be a model's name. Choose a plain one.")
            if "model" not in (layer := self._layer(own, place)):
                raise self.error(place, f'The table of {name} needs model = "FOLDER or HUB ID".')
            yield name, layer
        for key in inner:
            yield from self._tables_at((*place, key), keys[key])

    def _layer(self, keys: dict[str, Any], table: Place) -> Layer:
        layer: Layer = {}
        for key, value in keys.items():
            place, flag = (*table, key), self._flags.get(key.replace("_", "-"))
            if table and (key == "default" or (flag and flag.dest in _OF_THE_PROCESS)):
                raise self.error(
                    place, f"{key} is for the whole server. Move it above the first table."
                )
            if flag is None:
                raise self.error(place, f"There is no key {key!r}. {self._hint(key, value)}")
            if flag.dest in layer:
                earlier = layer[flag.dest].place[-1]
                raise self.error(place, f"{key} is the same as {earlier}. Drop one.")
            try:
                layer[flag.dest] = Setting(self._anchored(flag, _value_of(flag, value)), place)
            except ArgumentTypeError as error:
                raise self.error(place, f"{key}: {error}.") from None
        return layer

    def _nearest(self, key: str, cutoff: float) -> list[str]:
        return get_close_matches(key.lower(), [*self._flags, "default"], n=1, cutoff=cutoff)

    def _hint(self, key: str, value: Any) -> str:
        if isinstance(value, dict) and not self._nearest(key, 0.8):
            return "A model's table is headed [models.NAME], and there are no other tables."
        guesses = [f"Did you mean {name}?" for name in self._nearest(key, 0.5)]
        return " ".join([*guesses, "The keys are the flags of `dflash2 serve --help`."])

    def _anchored(self, flag: Action, value: Any) -> Any:
        """A path starts at the file's folder, so that it means the same wherever we are run."""
        if not self.path or not isinstance(value, str | Path):
            return value
        whole = self.path.parent / os.path.expanduser(value)  # noqa: PTH111
        match flag.dest:
            case "model" | "draft_model":  # or else it is a hub id
                is_path = str(value).startswith((".", "~")) or os.path.lexists(whole)
            case "chat_template":
                is_path = not is_template_text(str(value))
            case name:
                is_path = name == "adapter_path" or isinstance(value, Path)
        return type(value)(whole) if is_path else value


def _value_of(flag: Action, value: Any) -> Any:
    """What argparse would make of the same on a command line."""
    if flag.nargs == 0:
        if not isinstance(value, bool):
            raise ArgumentTypeError("must be true or false, without quotes")
        return value
    if flag.nargs == "+":
        return [_converted(flag, each) for each in (value if isinstance(value, list) else [value])]
    result = _converted(flag, value)
    if isinstance(value, str) and flag.metavar in ("N", "X") and not isinstance(result, str):
        raise ArgumentTypeError("must be a number, without quotes")
    if not isinstance(value, str) and isinstance(result, str | Path) and not flag.choices:
        raise ArgumentTypeError("must be text, in quotes")
    return result


def _converted(flag: Action, value: Any) -> Any:
    if isinstance(value, dict) and flag.metavar == "JSON":
        value = json.dumps(value, default=str)
    if type(value) not in (str, int, float) or value == "":
        kinds = {bool: "true or false", list: "a list", dict: "a table", str: "empty"}
        hint = ". A model's table is headed [models.NAME]" if isinstance(value, dict) else ""
        raise ArgumentTypeError(f"cannot be {kinds.get(type(value), 'a date or a time')}{hint}")
    if "\0" in str(value):  # nor could a command line
        raise ArgumentTypeError("cannot hold a null character")
    try:
        result = flag.type(str(value)) if callable(flag.type) else str(value)
    except ValueError:
        kind = "a whole number" if flag.metavar == "N" else "a number"
        raise ArgumentTypeError(f"must be {kind}, not {value!r:.60}") from None
    if flag.choices and result not in flag.choices:
        raise ArgumentTypeError(f"must be one of {', '.join(flag.choices)}, not {value!r:.60}")
    return result


def _text_of(path: Path) -> str:
    try:
        if path.exists() and (not path.is_file() or path.stat().st_size > _MOST_BYTES):
            raise DFlashError(f"{path} is no settings file. Name a TOML file of up to 128 KiB.")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise DFlashError(
            f"The settings file {path} cannot be read: {error.strerror}. "
            f"Check it, or name another with --config or ${CONFIG_VARIABLE}."
        ) from None
    except UnicodeError:
        raise DFlashError(f"{path} is not UTF-8 text. Save it again in that encoding.") from None


def _remedy(text: str, error: str) -> str:
    if text.startswith("{\\rtf"):
        return "It is rich text. In TextEdit, choose Format > Make Plain Text."
    lines = enumerate(text.split("\n"), start=1)
    line = next((line for number, line in lines if f"at line {number}," in error), text)
    if set(line) & set("\u201c\u201d\u201e\u2018\u2019"):
        return 'It has curly quotes. Use straight ones: "'
    if "\u00a0" in line:
        return "It has a no-break space. Use a plain one."
    if error.startswith("Cannot"):
        return "A key or a table may be given only once."
    return 'Lines look like model = "owner/name", learn = true and [models."any name"].'


def _line_of(place: Place, text: str) -> int:
    """tomllib keeps no positions. A key begins after the longest start of the text that is valid
    without it."""
    lines, before = text.split("\n"), 0
    for count in range(1, len(lines) + 1):
        with suppress(tomllib.TOMLDecodeError):
            found: Any = tomllib.loads("\n".join(lines[:count]))
            for key in place:
                found = found.get(key) if isinstance(found, dict) else None
            if found is not None:
                break
            before = count
    return before + 1


def _is_open_to_others(path: Path) -> bool:
    path = path.resolve()
    return bool(path.stat().st_mode & 0o004) and all(p.stat().st_mode & 0o001 for p in path.parents)
