import json
from pathlib import Path

from dflash2_mlx.drafter.formats.source import parse_config

DATA = Path(__file__).parents[1] / "data"
CHECKPOINTS = DATA / "checkpoints"
SMALL_DRAFTER = DATA / "SmolLM2-135M-Instruct-DFlash2"


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def read_config(path):
    return parse_config(json.loads(path.read_text()), path)
