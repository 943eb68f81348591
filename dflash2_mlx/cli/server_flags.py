"""The flags that only `dflash2 serve` has."""

import math
import re
from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from ..config import ModelConfig, SocketConfig
from ..server.http.listening import host_name

_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://[^/\s*]+")
_SECONDS_IN = {"s": 1, "m": 60, "h": 3600, "d": 86400}


def add_server_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("server").add_argument
    add_config_flag(add)
    add("--host", help=f"the address to listen on (default: {SocketConfig.host})")
    add(
        "--port",
        type=_between(int, 0, 65535),
        metavar="N",
        help=f"0 takes a free one (default: {SocketConfig.port})",
    )
    add("--api-key", metavar="KEY", help="require this key (default: $DFLASH2_API_KEY)")
    add(
        "--allowed-origins",
        type=_origins,
        nargs="+",
        action="extend",
        metavar="ORIGIN",
        help="web pages that may use the server, such as http://localhost:3000, or *",
    )
    add(
        "--allowed-hosts",
        type=_host,
        nargs="+",
        action="extend",
        metavar="NAME",
        help="more names for this machine, such as host.docker.internal, or *",
    )
    add(
        "--idle-unload",
        type=_seconds,
        metavar="TIME",
        help="free a model's memory after this long unused: 90s, 15m, 2h (default: never)",
    )
    add(
        "--max-context",
        type=_between(int, 2, 2**31 - 1),
        metavar="N",
        help="tokens of a prompt and its reply (default: what fits in memory)",
    )
    add(
        "--prefix-cache-gb",
        type=_between(float, 0, 10**6),
        metavar="X",
        help="memory for prompts that may come again; 0 keeps none (default: from free memory)",
    )
    add(
        "--prefix-cache-disk-gb",
        type=_between(float, 0, 10**6),
        metavar="X",
        help="disk for them; 0 keeps none (default: 20, or a tenth of the free space if less)",
    )
    add_folder_flag(add)
    add("--learn", action="store_true", help="tune the drafter on recent replies while idle")
    add(
        "--learn-gb",
        type=_between(float, 0.001, 10**6),
        metavar="X",
        help="memory for those replies (default: 1)",
    )
    add(
        "--prefix-cache-days",
        type=_between(float, 0.001, 36500),
        metavar="X",
        help="remove a saved prompt that has not been used for this long (default: 7)",
    )
    add(
        "--prompt-cache-size",
        type=_between(int, 0, 1024),
        metavar="N",
        help="conversations that the prefix cache holds at most (default: 64)",
    )
    add(
        "--max-live",
        "--decode-concurrency",
        type=_between(int, 1, 1024),
        metavar="N",
        help=f"replies that are decoded together (default: {ModelConfig.max_live})",
    )
    add(
        "--max-waiting",
        type=_between(int, 0, 65536),
        metavar="N",
        help=f"replies that queue behind those; more get 429 (default: {ModelConfig.max_waiting})",
    )
    add(
        "--tool-call-format",
        metavar="NAME",
        help="how the model writes calls: json_tools, bare_json, qwen3_coder or another of "
        "mlx-lm's tool parsers (default: what the chat template shows)",
    )
    add(
        "--log-level",
        type=str.upper,
        choices=["DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL"],
        help="WARNING logs refusals and faults only, ERROR failed requests (default: INFO)",
    )
    add(
        "--log-file",
        type=Path,
        metavar="FILE",
        help="log here and not to stderr, with dates, keeping the last 15 to 20 MB",
    )
    # mlx_lm.server's.
    add("--prompt-cache-bytes", dest="prefix_cache_gb", type=_gigabytes, help=SUPPRESS)
    add("--prompt-concurrency", type=int, help=SUPPRESS)  # a hint: prompts take turns in chunks


def add_client_flags(parser: ArgumentParser) -> None:
    """For a command that asks a running server."""
    add = parser.add_argument_group("the server, unless the settings file says").add_argument
    add_config_flag(add)
    add("--host", help=f"its address (default: {SocketConfig.host})")
    add("--port", type=_between(int, 1, 65535), metavar="N", help=f"(default: {SocketConfig.port})")
    add("--api-key", metavar="KEY", help="its key (default: $DFLASH2_API_KEY)")


def add_config_flag(add: Callable[..., object]) -> None:
    add(
        "--config",
        metavar="FILE",
        help="serve's flags as TOML, or none (default: $DFLASH2_CONFIG, or else "
        "dflash2-mlx/config.toml in your config folder)",
    )


def add_folder_flag(add: Callable[..., object]) -> None:
    add(
        "--prefix-cache-dir",
        type=Path,
        metavar="PATH",
        help="the folder of saved prompts (default: prefixes in $DFLASH2_CACHE_DIR)",
    )


def _between(kind: Callable[[str], float], low: float, high: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not low <= (value := kind(text)) <= high:
            raise ArgumentTypeError(f"must be from {low} to {high}, not {text}")
        return value

    return number


def _seconds(text: str) -> float:
    if text == "never":
        return math.inf
    if not (match := re.fullmatch(r"(\d{1,6}(?:\.\d+)?) ?([smhd])", text)):
        raise ArgumentTypeError(f"{text!r} is no time: give one like 90s, 15m or 2h, or never")
    return float(match[1]) * _SECONDS_IN[match[2]]


def _gigabytes(text: str) -> float:
    from pydantic import ByteSize, TypeAdapter  # here, so that --help does not wait for it

    with suppress(ValueError, OverflowError):
        if re.fullmatch(r"\d*\.?\d+ ?[A-Za-z]*", text):  # pydantic would read 1,000MB as 1 byte
            return TypeAdapter(ByteSize).validate_python(text) / 1e9
    raise ArgumentTypeError(f"{text!r} is no size: give bytes, or one like 500MB or 8GB")


def _origins(text: str) -> list[str]:
    """mlx_lm.server takes several with commas between them."""
    return [_origin(each.strip()) for each in text.split(",")]


def _origin(text: str) -> str:
    """An origin, spelled as a browser writes it."""
    origin = text.lower().removesuffix("/")
    if origin not in ("*", "null") and not _ORIGIN.fullmatch(origin):
        raise ArgumentTypeError(f"{text!r} is no origin: give one like http://localhost:3000")
    return origin.removesuffix(":443" if origin.startswith("https:") else ":80")


def _host(text: str) -> str:
    if text == "*":
        return text
    if not (name := host_name(text) or host_name(f"[{text}]")):  # IPv6 may come bare
        raise ArgumentTypeError(f"{text!r} is no host: give a name like host.docker.internal")
    return name
