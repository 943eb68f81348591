"""The default pair, small enough for any CPU. Its drafter ships in the package."""

from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Named, because mirrors of the hub can serve these files and yet not list the repository.
MODEL_FILES = (
    "config.json",
    "generation_config.json",
    "model.safetensors",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
)
DRAFTER = Path(__file__).parent / "small_drafter"
