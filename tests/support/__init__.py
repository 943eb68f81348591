import json
from pathlib import Path

DATA = Path(__file__).parents[1] / "data"
CHECKPOINTS = DATA / "checkpoints"
SMALL_DRAFTER = DATA / "SmolLM2-135M-Instruct-DFlash2"


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
