"""What a model's small files say of it. Only a load shows its abilities for sure."""

import re
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from dflash2_mlx.chat.infill import infill_of
from dflash2_mlx.errors import DFlashError
from dflash2_mlx.images.families import FAMILIES
from dflash2_mlx.loading.on_disk import bits_of
from dflash2_mlx.loading.target_files import TargetFiles
from dflash2_mlx.system.files import folder_bytes, read_json

_TOOLS, _REASONING = re.compile(r"\btools\b"), re.compile("<think>|thinking|reasoning")


class Outline(NamedTuple):
    family: str = "unknown"
    bits: int | None = None  # if it is quantized
    size: int = 0  # of its files, in bytes
    modified: float | None = None
    max_context: int | None = None
    calls_tools: bool = False
    reasons: bool = False
    reads_images: bool = False
    fills_in: bool = False


def outline_of(model: str, chat_template: str | None = None) -> Outline:
    """An empty one if the files cannot be read: a request for that model is then told why."""
    try:
        files = TargetFiles(model, downloads=False)
        path = files.repository.file("config.json")
        config, folder, modified = read_json(path), path.parent, path.stat().st_mtime
        family, template = str(config.get("model_type")), chat_template or _template(folder)
        has_tower = family in FAMILIES and "vision_config" in config
        return Outline(
            family,
            bits_of(config),
            folder_bytes(folder),
            modified,
            files.context_limit,
            calls_tools=bool(_TOOLS.search(template)),
            reasons=bool(_REASONING.search(template)),
            reads_images=has_tower and find_spec("mlx_vlm") is not None,
            fills_in=_fills_in(folder / "tokenizer.json", modified),
        )
    except (DFlashError, OSError):
        return Outline()


def _template(folder: Path) -> str:
    if (path := folder / "chat_template.jinja").exists():
        return path.read_text("utf-8", "replace")
    holders = filter(Path.exists, [folder / "tokenizer_config.json", folder / "chat_template.json"])
    return "".join(str(read_json(path).get("chat_template") or "") for path in holders)


@lru_cache(256)  # the file has tens of megabytes
def _fills_in(path: Path, modified: float) -> bool:
    match read_json(path) if path.exists() else None:
        case {"added_tokens": list(tokens)}:
            names = [str(token.get("content")) for token in tokens if isinstance(token, dict)]
            return infill_of(dict.fromkeys(names, 0)) is not None
    return False
