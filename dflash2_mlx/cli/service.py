"""`dflash2 service`: `serve` as a launchd agent, with the settings file for its flags."""

import os
import platform
import re
import subprocess
import sys
from argparse import Namespace
from pathlib import Path

from platformdirs import user_log_path

from ..agents.given import matches
from ..config import CONFIG_VARIABLE, KEY_VARIABLE, ServerConfig
from ..errors import DFlashError, warn
from ..server.http.listening import listen, url_of
from ..system import launchd
from ..system.hub import Repository
from ..system.store import expanded
from .flags import ServerSettings, check_settings, server_config
from .logs import LogFile
from .parser import parse
from .settings_file import usual_path

# With -P, no folder but the environment's own is searched for the package.
_PYTHON_FLAGS = ["-P", "-m", "dflash2_mlx"]
# launchd passes on nothing of the shell's.
_CARRIED = [
    *["HOME", "PYTHONPATH", "XDG_*_HOME", "SSL_CERT_*", "*_proxy", "*_PROXY"],
    *["DFLASH2_*", "HF_*", "HUGGING*", "MLX_*", "AGX_*"],
]
_PATHS = ["*_HOME", "*_CACHE", "*_DIR", "*_FILE", "*_MODELS", "*PATH"]
_SECRETS = ["*_KEY", "*_TOKEN", "*_SECRET", "*_PASSWORD"]
_SYSTEM_PATH = "/usr/bin:/bin:/usr/sbin:/sbin"


def run(args: Namespace) -> int | None:
    if platform.system() != "Darwin" and not vars(args).get("print"):
        raise DFlashError(
            "The service needs macOS's launchd. Elsewhere, give your service manager the command "
            "that `dflash2 service install --print` shows."
        )
    actions = {"install": _install, "uninstall": _uninstall, "restart": _restart, "logs": _logs}
    return actions[args.action](args)


def _install(args: Namespace) -> None:
    _refuse_passing_python()
    settings = ServerSettings(args)
    path, key = settings.file.path, settings.file.top.get("api_key")
    if os.environ.get(KEY_VARIABLE) not in (None, key and key.value):
        raise DFlashError(
            f"The service would not get the key in ${KEY_VARIABLE}. "
            f"Write it as api-key in {path or usual_path()}, or unset it."
        )
    log = settings.socket().log_file or user_log_path("dflash2-mlx") / "server.log"
    serve = ["serve", "--config", str(path or "none"), "--log-file", str(log)]
    plist = launchd.plist_of([sys.executable, *_PYTHON_FLAGS, *serve], _environment())
    config = _checked(serve)
    if config.default.model is None:
        warn(
            f"It serves the small pair. Name a model in {path or usual_path()}, and install again."
        )
    if args.print:
        print(plist.decode(), end="")
        return
    LogFile(log)  # one that cannot be written could not tell of that
    _make_way(config)
    launchd.write_plist(plist)
    launchd.load()
    print(f"Installed {launchd.plist_path()}, which starts the server at each login.")
    _tell_of_start(config)


def _uninstall(_: Namespace) -> None:
    path = launchd.plist_path()
    if not (path.exists() or launchd.is_loaded()):
        print("The service is not installed.")
        return
    launchd.unload()
    path.unlink(missing_ok=True)
    print(f"Stopped the server, and removed {path}. Your settings, models and log stay.")


def _restart(_: Namespace) -> None:
    config = _checked(_installed_serve())
    _make_way(config)
    launchd.load()
    _tell_of_start(config)


def _logs(args: Namespace) -> int:
    log = parse(_installed_serve()).log_file
    if not log or not log.exists():
        raise DFlashError("The service has no log. Start it with `dflash2 service install`.")
    # -F goes on with the new file when the log is rotated.
    return subprocess.call(["tail", "-n", str(args.lines), *(["-F"] if args.follow else []), log])


def _installed_serve() -> list[str]:
    return launchd.installed_command()[1 + len(_PYTHON_FLAGS) :]


def _checked(serve: list[str]) -> ServerConfig:
    """Refuses what would end that command as it starts, as far as is known without a download."""
    config = server_config(args := parse(serve))
    check_settings(args)
    if config.default.model:
        Repository(config.default.model)
    return config


def _make_way(config: ServerConfig) -> None:
    """Stops the service. If it is not there to stop, the port must be free."""
    if launchd.is_loaded():
        print("Stopping the server, which saves its prompts first.", flush=True)
        launchd.unload()
    else:
        listen(config.socket.host, config.socket.port).close()


def _tell_of_start(config: ServerConfig) -> None:
    url = url_of(config.socket.host, config.socket.port)
    print(f"It is starting at {url}. See `dflash2 status`, or `dflash2 service logs -f`.")


def _environment() -> dict[str, str]:
    environment = {"PATH": _SYSTEM_PATH}
    for name, value in sorted(os.environ.items()):
        if not (value and matches(name, _CARRIED)) or name in (KEY_VARIABLE, CONFIG_VARIABLE):
            continue
        if matches(name, _SECRETS) or re.search(r":[^/]*@", value):  # a password in an address
            remedy = " For a gated model, run `hf auth login`." if name == "HF_TOKEN" else ""
            warn(f"${name} holds a secret, so the service does not get it.{remedy}")
        elif matches(name, _PATHS):
            paths = (expanded(each).absolute() for each in value.split(":") if each)
            environment[name] = ":".join(map(str, paths))
        else:
            environment[name] = value
    return environment


def _refuse_passing_python() -> None:
    """`uvx` and `pipx run` make their environment within a cache, which says so by its tag."""
    if any((folder / "CACHEDIR.TAG").exists() for folder in Path(sys.prefix).parents):
        raise DFlashError(
            f"This dflash2 runs from a cache, {sys.prefix}, which can be cleared at any time. "
            "Install it to stay, as with `uv tool install`, and run that one."
        )
