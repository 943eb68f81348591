"""`dflash2 rm`"""

import sys
from argparse import Namespace

from rich.filesize import decimal as size

from ..errors import DFlashError
from ..loading.removal import plan_removal
from ..system.files import folder_bytes
from ..system.hub import cache_folder_of, remove_from_cache
from .printing import note


def run(args: Namespace) -> int:
    removal = plan_removal(args.model, with_drafters=not args.keep_drafter)
    sizes = {name: folder_bytes(cache_folder_of(name)) for name in removal.names}
    note(args, f"To be removed from {cache_folder_of(removal.names[0]).parent}:")
    for name, byte_count in sizes.items():
        note(args, f"  {name} ({size(byte_count)})")
    for line in removal.notes:
        note(args, line)
    if not (args.yes or _is_confirmed()):
        note(args, "Nothing was removed.")
        return 1
    remove_from_cache(removal.names)
    print(f"Removed {', '.join(removal.names)} ({size(sum(sizes.values()))})")
    return 0


def _is_confirmed() -> bool:
    if not (sys.stdin and sys.stdin.isatty()):
        raise DFlashError("There is no terminal to ask on, so nothing was removed. Add --yes.")
    print("Remove? [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")
