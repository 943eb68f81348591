"""Where a checkpoint keeps its vision tower, if not beside the language model's weights."""

from pathlib import Path, PurePosixPath

from ..errors import DFlashError
from ..system.files import read_json

TOWER_PREFIXES = ("vision_", "model.vision_", "model.visual.", "model.language_model.visual.")


def side_files(folder: Path) -> list[str]:
    """The files that the index names for the tower, other than `model*.safetensors`.

    They may be missing: conversions often keep the index of their source.
    """
    try:
        files = read_json(folder / "model.safetensors.index.json").get("weight_map")
    except DFlashError:  # the language model loads without an index
        return []
    if not isinstance(files, dict):
        return []
    names = {str(file) for tensor, file in files.items() if tensor.startswith(TOWER_PREFIXES)}
    return sorted(name for name in names if _is_side_file(PurePosixPath(name)))


def _is_side_file(path: PurePosixPath) -> bool:
    is_inside = not path.is_absolute() and ".." not in path.parts
    is_shard = len(path.parts) == 1 and path.name.startswith("model")
    return is_inside and not is_shard and path.suffix == ".safetensors"
