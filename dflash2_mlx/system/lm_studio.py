"""Where LM Studio keeps its models: each in `owner/name`, with the files that the hub has."""

import os
from contextlib import suppress
from pathlib import Path

from ..errors import DFlashError
from .files import read_json

FOLDER_VARIABLE = "DFLASH2_LM_STUDIO_MODELS"


def lm_studio_names() -> set[str]:
    """`owner/name` of all that it has, of any format, whole or not."""
    return {f"{p.parent.name}/{p.name}" for root in _roots() for p in root.glob("*/*")}


def lm_studio_copies(hub_id: str) -> list[Path]:
    """Its folders of that name, but for those that it is still downloading into."""
    folders = [root / hub_id for root in _roots()] if hub_id.count("/") == 1 else []
    return [p for p in folders if os.path.isdir(p) and not any(p.glob("*.part"))]  # noqa: PTH112


def _roots() -> list[Path]:
    if named := os.environ.get(FOLDER_VARIABLE):
        roots = [Path(named)]
    else:
        roots = [root for home in _homes() for root in _roots_of(home)]
    return [root for root in dict.fromkeys(roots) if os.path.isdir(root)]  # noqa: PTH112


def _homes() -> list[Path]:
    """The one that its pointer names, the usual one, and that of its early versions."""
    homes = [Path.home() / ".lmstudio", Path.home() / ".cache/lm-studio"]
    with suppress(OSError, ValueError):
        homes.insert(0, Path((Path.home() / ".lmstudio-home-pointer").read_text("utf-8").strip()))
    return [home for home in homes if home.is_absolute()]


def _roots_of(home: Path) -> list[Path]:
    with suppress(DFlashError, ValueError):
        chosen = Path(str(read_json(home / "settings.json").get("downloadsFolder")))
        if chosen.is_absolute():
            return [chosen, home / "models"]
    return [home / "models"]
