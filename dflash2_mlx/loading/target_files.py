"""A target's files: checked by us, loaded by mlx-lm."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import mlx_lm
from mlx.utils import tree_map_with_path
from mlx_lm.tokenizer_utils import TokenizerWrapper
from mlx_lm.utils import DEFAULT_ALLOW_PATTERNS, _get_classes, load_config

from ..decoding.settings import settings_from
from ..drafter.formats.mtp_config import SIDECAR_TYPE
from ..errors import DFlashError
from ..images.families import FAMILIES
from ..images.tower_files import side_files
from ..system.files import check_present, check_safetensors, read_json, shard_names
from ..system.hub import Repository
from .pairing import SMALL_MODEL

# Named, because mirrors of the hub can serve these files and yet not list the repository.
_SMALL_MODEL_FILES = (
    "config.json",
    "generation_config.json",
    "model.safetensors",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
)
_FROM_GENERATION_CONFIG = {
    "temperature": "temp",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
}


class TargetFiles:
    """A model in a folder or on the hub. Its config is read at once, its weights when asked for."""

    def __init__(self, name: str | Path, revision: str | None = None) -> None:
        # The shipped drafter is trained on the small model as it is, so no update is asked for.
        self.repository = Repository(name, revision, updates=name != SMALL_MODEL)
        self.config = _read_config(self.repository)
        self._folder: Path | None = None

    @property
    def context_limit(self) -> int | None:
        return _context_limit(self.config)

    @property
    def _model_type(self) -> str:
        """The whole model's. In `config`, the language model's stands in its place."""
        return str(read_json(self.repository.file("config.json")).get("model_type"))

    def sampling_values(self) -> dict[str, Any]:
        """Those in `generation_config.json`, checked, and named as the library's arguments."""
        path = self.fetch() / "generation_config.json"
        config = read_json(path) if path.exists() else {}
        values = {
            name: config[key]
            for key, name in _FROM_GENERATION_CONFIG.items()
            if config.get(key) is not None
        }
        if config.get("do_sample") is not None:
            values["temp"] = values.get("temp", 1.0) if config["do_sample"] else 0.0
        try:
            settings_from(**values)
        except DFlashError as error:
            raise DFlashError(f"{path}: {error}") from None
        return values

    def empty_model(self) -> nn.Module | None:
        """The architecture from its config alone; None if the checkpoint brings its own code."""
        path = self.repository.file("config.json")
        with _explained(path):
            config = load_config(path.parent)
            if "model_file" in config:
                return None
            model_class, arguments_class = _get_classes(config)
            return model_class(arguments_class.from_dict(config))

    def fetch(self) -> Path:
        """The model's folder, downloaded if need be, with its weights known to be whole."""
        self._folder = self._folder or self._checked_download()
        return self._folder

    def _checked_download(self) -> Path:
        if self.repository.name == SMALL_MODEL:
            for name in _SMALL_MODEL_FILES:
                folder = self.repository.file(name).parent
        else:
            folder = self.repository.download(DEFAULT_ALLOW_PATTERNS)
        shards = [path.name for path in folder.glob("model*.safetensors")]
        for name in shard_names(shards) or ["model.safetensors"]:
            check_safetensors(folder / name)
        if self._model_type in FAMILIES:
            for path in filter(None, map(self.repository.find, side_files(folder))):
                check_safetensors(path)
        for tokenizer_file in folder.glob("tokenizer*"):
            if tokenizer_file.is_file():
                check_present(tokenizer_file)
        return folder


def is_supported(model_type: str) -> bool:
    """Whether the installed mlx-lm has this architecture."""
    try:
        _get_classes({"model_type": model_type})
    except ValueError:
        return False
    return True


def _read_config(repository: Repository) -> dict[str, Any]:
    """`config.json`, with the language model's keys at the top level."""
    if repository.gguf:
        raise DFlashError(f"mlx-lm cannot run {repository.name}. Use an MLX conversion of it.")
    path = repository.file("config.json")
    config = read_json(path)
    architectures, model_type = str(config.get("architectures")), config.get("model_type")
    if "DFlash" in architectures or "DSpark" in architectures or model_type == SIDECAR_TYPE:
        raise DFlashError(f"{path} describes a drafter. Give it as the draft model, not the model.")
    text_config = config.get("text_config")
    return config | text_config if isinstance(text_config, dict) else config


def _context_limit(config: dict[str, Any]) -> int | None:
    limit = config.get("max_position_embeddings")
    if not isinstance(limit, int) or limit < 1:
        return None
    # Switching YaRN on stretches the context, and configs keep the old limit beside it.
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    if "yarn" in (rope.get("type"), rope.get("rope_type")):
        stretched = rope.get("factor", 1) * rope.get("original_max_position_embeddings", limit)
        return max(limit, int(stretched))
    return limit


def open_target(
    folder: Path,
    tokenizer_config: dict[str, Any] | None = None,
    trust_remote_code: bool = False,
    **options: Any,
) -> tuple[nn.Module, TokenizerWrapper]:
    """Opens a model with `mlx_lm.load` and its options. Weights are read when evaluated."""
    # Left unsaid, transformers would ask on the terminal whether to run the checkpoint's code.
    defaults = {"trust_remote_code": trust_remote_code} | _template_beside(folder)
    tokenizer_config = defaults | (tokenizer_config or {})
    with _explained(folder):
        model, tokenizer, *_ = mlx_lm.load(
            str(folder), tokenizer_config, lazy=True, trust_remote_code=trust_remote_code, **options
        )
    _add_end_tokens(tokenizer, folder)
    return model, tokenizer


def _add_end_tokens(tokenizer: TokenizerWrapper, folder: Path) -> None:
    """Adds those in `text_config`, where mlx-lm does not look, if it has found none."""
    match load_config(folder):
        case {"eos_token_id": int() | [_, *_]}:
            pass
        case {"text_config": {"eos_token_id": int(token)}}:
            tokenizer.eos_token_ids.add(token)
        case {"text_config": {"eos_token_id": list(tokens)}}:
            tokenizer.eos_token_ids.update(token for token in tokens if isinstance(token, int))


def _template_beside(folder: Path) -> dict[str, Any]:
    """The template in `chat_template.json`, where it is the only one, as a tokenizer's option."""
    path, config = folder / "chat_template.json", folder / "tokenizer_config.json"
    if not path.exists() or (folder / "chat_template.jinja").exists():
        return {}
    if config.exists() and read_json(config).get("chat_template"):
        return {}
    return {"chat_template": read_json(path).get("chat_template")}


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # mlx-lm and transformers raise many kinds for a bad checkpoint
        cause = " ".join(str(error).split())[:400]
        raise DFlashError(
            f"mlx-lm cannot load {path} ({type(error).__name__}: {cause}). "
            "Check that the checkpoint is whole, and of a model that mlx-lm supports."
        ) from error


def cast_target(model: nn.Module, dtype: mx.Dtype) -> None:
    # A model may name parameters that must keep their precision.
    may_cast = getattr(getattr(model, "language_model", model), "cast_predicate", lambda _: True)

    def cast(path: str, array: mx.array) -> mx.array:
        floating = mx.issubdtype(array.dtype, mx.floating)
        return array.astype(dtype) if floating and may_cast(path) else array

    model.update(tree_map_with_path(cast, model.parameters()))
