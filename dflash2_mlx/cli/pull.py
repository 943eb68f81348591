"""`dflash2 pull`"""

from argparse import Namespace
from functools import partial
from pathlib import Path

from rich.filesize import decimal as size

from ..config import Say
from ..drafter.formats.checkpoint import Checkpoint
from ..drafter.formats.source import DrafterSource
from ..errors import DFlashError
from ..loading.capacity import Room
from ..loading.known_pairs import pair_of
from ..loading.pairing import find_drafter, named_drafter
from ..loading.target_files import TargetFiles
from ..system.files import folder_bytes
from ..target.options import CacheOptions
from .printing import note


def run(args: Namespace) -> None:
    say = partial(note, args)
    files = TargetFiles(args.model)
    # All that loading would refuse by the configs is refused before the weights are fetched.
    files.check_values({})
    files.check_format()
    files.empty_model()
    drafter = None
    if args.draft_model is not None:
        drafter = named_drafter(args.draft_model, files.repository, files.config, say)

    if not files.is_on_disk:
        say(f"Downloading the model {files.repository.name}.")
    folder = files.fetch()
    if earlier_upload := files.repository.note_on_upload:
        say(earlier_upload)
    _report("Model", folder_bytes(folder), folder)

    if drafter:
        Checkpoint(drafter)  # fetches the weights, and checks their names and shapes
    elif not args.no_draft:
        drafter = _fetch_known_drafter(files, say)
    if drafter:
        _report("Drafter", drafter.file_bytes, drafter.config_path.parent)


def _fetch_known_drafter(files: TargetFiles, say: Say) -> DrafterSource | None:
    room = Room(files, "auto", CacheOptions())
    if drafter := find_drafter(files.repository, files.config, say, room.lack, fetch=True):
        return drafter
    if pair_of(files.repository, files.config)[0]:  # a warning has said why
        raise DFlashError(
            "The model is on disk, but no drafter is. Run again, or name one with --draft-model."
        )
    say("No drafter is known for this model, so its drafts will be copied from the context.")
    return None


def _report(what: str, byte_count: int, folder: Path) -> None:
    print(f"{what}: {size(byte_count)} in {folder}", flush=True)
