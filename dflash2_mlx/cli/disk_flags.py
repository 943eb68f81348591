"""From `serve`'s flags to its saved points on disk."""

from argparse import Namespace
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

from rich.filesize import decimal as size

from ..decoding.decoder import Decoder
from ..engine.disk.archive import Archive
from ..engine.disk.fingerprint import fingerprint
from ..engine.disk.folder import USUAL_DAYS, Folder
from ..engine.disk.points import StoredPoints
from ..errors import DFlashError, warn
from ..loading.target_files import TargetFiles
from ..system.files import read_json
from ..target.options import CacheOptions
from .options import refuse_typed
from .output import note

_USUAL_BUDGET, _SHARE_OF_FREE_SPACE = 20 * 10**9, 0.1


def prepared_folder(args: Namespace) -> Folder | None:
    """The folder, if it is wanted and can be had. Call it before the model loads."""
    folder = Folder(args.prefix_cache_dir, args.prefix_cache_days or USUAL_DAYS)
    if is_off := args.prefix_cache_disk_gb == 0:
        refuse_typed(args, ["prefix_cache_dir"], "has no use with --prefix-cache-disk-gb 0")
    is_asked_for = args.prefix_cache_dir or args.prefix_cache_disk_gb
    if is_off or (args.prompt_cache_size == 0 and not is_asked_for):  # mlx-lm's way to keep none
        with suppress(OSError):
            folder.expire()  # or what earlier runs saved would stay for ever
        return None
    try:
        folder.prepare()
    except OSError as error:
        problem = f"{folder.path} cannot hold saved prompts ({error.strerror})."
        if args.prefix_cache_dir:
            raise DFlashError(f"{problem} Name another --prefix-cache-dir.") from None
        warn(f"{problem} None will outlast this run, unless --prefix-cache-dir names a folder.")
        return None
    if not folder.is_all_ours:
        warn(
            f"{folder.path} holds other files too, so it is not marked for backups to skip. "
            "Give --prefix-cache-dir a folder of its own."
        )
    return folder


def open_archive(
    args: Namespace, folder: Folder, decoder: Decoder, caching: CacheOptions, files: TargetFiles
) -> Archive:
    if args.prefix_cache_disk_gb is None:
        # What we hold counts as free, or the budget would shrink with each start.
        budget = min(_USUAL_BUDGET, int(_SHARE_OF_FREE_SPACE * folder.possible_bytes()))
    else:
        budget = int(args.prefix_cache_disk_gb * 1e9)
    with suppress(OSError):  # a folder that we may only read still serves
        folder.shrink(budget)  # an earlier run may have had a larger one
    adapter = args.adapter_path and read_json(Path(args.adapter_path, "adapter_config.json"))
    settings = [files.config, adapter, args.quantize_activations, version("mlx-lm")]
    own = fingerprint(decoder, caching, settings)
    note(
        args,
        f"Prompts are saved in {folder.path}, up to {size(budget)} and for {folder.days:g} days. "
        "--prefix-cache-disk-gb 0 turns that off.",
    )
    points = [name for name in folder.names() if name.kind == "point"]
    if foreign := sum(name.fingerprint != own for name in points):
        note(args, f"Of its {len(points)} saved points, {foreign} are for other models or flags.")
    return Archive(StoredPoints(folder, budget, own, files.repository.name))
