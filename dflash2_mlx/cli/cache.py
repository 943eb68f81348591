"""`dflash2 cache`"""

import time
from argparse import Namespace
from collections import defaultdict
from contextlib import suppress

from rich import box
from rich.console import Console
from rich.filesize import decimal as size
from rich.table import Table
from rich.text import Text

from ..engine.disk.file import unchecked_notes
from ..engine.disk.folder import Folder, Listed
from ..system.store import measurement_files, measurements_folder
from .flags import server_config


def run(args: Namespace) -> None:
    folder = Folder(args.prefix_cache_dir or server_config(args).default.prefix_cache_dir)
    listing, measurements = folder.listing(), measurement_files()
    points = _counted(sum(each.name.kind == "point" for each in listing), "saved point")
    saved = f"{points}, {size(sum(each.size for each in listing))}, in {folder.path}"
    measured = _counted(len(measurements), "measurement")
    measured += f" of this machine, in {measurements_folder()}"
    if args.action == "clear":
        folder.clear()
        for path in measurements:
            path.unlink(missing_ok=True)
        print(f"Removed {saved}\nRemoved {measured}")
        return
    print(saved)
    if listing:
        Console(width=200).print(_by_model(folder, listing))
    print(measured)


def _counted(count: int, thing: str) -> str:
    return f"1 {thing}" if count == 1 else f"{count} {thing}s"


def _by_model(folder: Folder, listing: list[Listed]) -> Table:
    """A row for each fingerprint, the last used first."""
    groups: dict[str, list[Listed]] = defaultdict(list)
    for each in reversed(listing):
        groups[each.name.fingerprint].append(each)
    table = Table("model", "points", "longest", "size", "last used", box=box.MARKDOWN)
    for files in groups.values():
        points = [each for each in files if each.name.kind == "point"]
        table.add_row(
            Text(_model_name(folder, points)),
            str(len(points)),
            f"{max((each.name.length for each in points), default=0):,} tokens",
            size(sum(each.size for each in files)),
            time.strftime("%Y-%m-%d %H:%M", time.localtime(files[0].used_at / 1e9)),
        )
    return table


def _model_name(folder: Folder, points: list[Listed]) -> str:
    for point in points:
        with suppress(OSError, KeyError):
            name = unchecked_notes(folder.path_of(point.name))["model"]
            return "".join(filter(str.isprintable, name))[:120]
    return "unknown"
