"""Marks that tell backup programs to leave a folder or a file out."""

import ctypes
import os
import plistlib
import sys
from pathlib import Path

from .files import write_whole

TAG_NAME = "CACHEDIR.TAG"
# The Cache Directory Tagging Specification fixes the first line. Borg, restic and tar read it.
_TAG = (
    "Signature: 8a477f597d28d172789f06886806bc55\n"
    "# This folder holds prompts that dflash2 has saved. Leave it out of backups.\n"
)
# What `tmutil addexclusion` sets. That command itself can take seconds.
_ATTRIBUTE = b"com.apple.metadata:com_apple_backup_excludeItem"
_VALUE = plistlib.dumps("com.apple.backupd", fmt=plistlib.FMT_BINARY)


def exclude_folder(folder: Path) -> None:
    """Marks a folder, with all that is or will be in it."""
    exclude_from_time_machine(folder)
    if not (tag := folder / TAG_NAME).exists():
        write_whole(tag, _TAG)


def remove_tag(folder: Path) -> None:
    """Removes the folder's tag, unless another program wrote it."""
    tag = folder / TAG_NAME
    if tag.is_file() and tag.read_bytes() == _TAG.encode():
        tag.unlink()


def exclude_from_time_machine(path: Path) -> None:
    """Marks a file or a folder. The mark follows it when it is renamed.

    It fails only on a volume with no extended attributes, which Time Machine does not back up.
    """
    if sys.platform == "darwin":  # where Python has no `os.setxattr`
        size, position, options = ctypes.c_size_t(len(_VALUE)), 0, 0
        ctypes.CDLL(None).setxattr(os.fsencode(path), _ATTRIBUTE, _VALUE, size, position, options)
