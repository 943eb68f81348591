"""`dflash2 models`"""

from argparse import Namespace
from collections.abc import Iterator
from importlib.metadata import version
from itertools import zip_longest

from rich.filesize import decimal as size

from ..loading.known_pairs import known_pairs, pair_of
from ..loading.on_disk import OnDisk, models_on_disk
from ..loading.pairing import drafters_on_disk
from ..loading.target_files import TargetFiles, is_supported

Row = tuple[str, ...]


def run(_: Namespace) -> None:
    if models := models_on_disk():
        rows = [row for model in models for row in _rows_on_disk(model)]
        _print_table([("ON DISK", "SIZE", "WHERE", "DRAFTERS ON DISK, BEST FIRST"), *rows], 1)
    else:
        print("No model is on disk yet. `dflash2 pull MODEL` fetches one, with its drafter.")
    print()
    _print_known_pairs()


def _rows_on_disk(model: OnDisk) -> Iterator[Row]:
    files = TargetFiles(model.location, downloads=False)
    drafters = [
        f"{label} ({source.config.kind}, {size(source.file_bytes)})"
        for label, source in drafters_on_disk(files.repository, files.config)
    ]
    if not drafters:
        is_known = pair_of(files.repository, files.config)[0]
        drafters = [f"none; {files.repository.pull_command}" if is_known else "none is known"]
    yield model.name, size(model.size), model.store, drafters[0]
    yield from (("", "", "", drafter) for drafter in drafters[1:])


def _print_known_pairs() -> None:
    rows: list[Row] = [("KNOWN MODEL", "KIND", "GB", "DRAFTERS, BEST FIRST")]
    for pair in known_pairs():
        name = pair.target + ("" if is_supported(pair.model_type) else " *")
        for first, (drafter, kind, gigabytes, licence) in zip_longest([name], pair.drafters):
            drafter += f" ({licence}: no commercial use)" if licence else ""
            rows.append((first or "", kind, f"{gigabytes:.2f}" if gigabytes else "?", drafter))
    _print_table(rows, 2)
    print()
    print("GB is the memory that its weights take on a Mac; ? means that it is not known.")
    if any(row[0].endswith("*") for row in rows):
        print(f"* The installed mlx-lm, {version('mlx-lm')}, cannot load this model.")
    print("Only licences known to forbid commercial use are named; each repository has its terms.")
    print("Any conversion of these works as --model, such as mlx-community/Qwen3.8-27B-4bit.")


def _print_table(rows: list[Row], number_column: int) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = [cell.ljust(width) for cell, width in zip(row, widths, strict=True)]
        cells[number_column] = row[number_column].rjust(widths[number_column])
        print("  ".join(cells).rstrip())
