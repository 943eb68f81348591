"""A target's files: checked by us, loaded by mlx-lm."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from json import JSONDecodeError
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import mlx_lm
from mlx.utils import tree_map_with_path
from mlx_lm.tokenizer_utils import TokenizerWrapper
from mlx_lm.utils import DEFAULT_ALLOW_PATTERNS, _get_classes, load_config

from ..config import SMALL_MODEL
from ..decoding.settings import settings_from
from ..drafter.formats.mtp_config import SIDECAR_TYPE
from ..errors import DFlashError
from ..images.families import FAMILIES
from ..images.tower_files import side_files
from ..system.files import check_present, check_safetensors, read_json, shard_names
from ..system.hub import Repository, is_ollamas
from .clean_folder import clean_folder
from .config_values import check_end_tokens, check_model_config

# Named, because mirrors of the hub can serve these files and yet not list the repository.
_SMALL_MODEL_FILES = (
    "config.json",
    "generation_config.json",
    "model.safetensors",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
)
# Beside the config and the weights, these change a reply. The hub's cache may know of missing ones.
_SMALL_FILES = (
    *["tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab.json", "merges.txt"],
    *["chat_template.*", "generation_config.json", "*processor_config.json", "model*.index.json"],
)
_USE_A_CONVERSION = "Use an MLX conversion of the model, such as those of mlx-community on the hub."
_VOCABULARIES = ("tokenizer.json", "*.model", "*.tiktoken", "vocab.*")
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
    """A model in a folder or on the hub. Its config is read at once, its weights when asked for.

    Without `downloads`, the model and its drafter are taken from the disk or not at all.
    """

    def __init__(
        self, name: str | Path, revision: str | None = None, downloads: bool = True
    ) -> None:
        repository = Repository(name, revision, downloads)
        if repository.gguf:
            raise _gguf_error(repository)
        whole = None if repository.folder else repository.open_on_disk(_whole_upload)
        self.repository = whole or repository
        self.is_on_disk = bool(whole or repository.folder)
        if not (self.is_on_disk or downloads):
            raise repository.not_on_disk()
        self.config = read_target_config(self.repository)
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

    def check_values(self, overrides: dict[str, Any]) -> None:
        """Refuses a value in the config that the model cannot compute with, by its key."""
        path = self.repository.file("config.json")
        check_model_config(path, read_json(path) | overrides)

    def check_format(self) -> None:
        """Refuses a model whose weights are of a kind that mlx-lm does not read."""
        if self.repository.folder or not self.is_on_disk:
            _refuse_other_formats(self.repository)

    def empty_model(self) -> nn.Module | None:
        """The architecture from its config alone; None if the checkpoint brings its own code."""
        path = self.repository.file("config.json")
        with _explained(path), clean_folder(path.parent) as folder:
            config = load_config(folder)
            if "model_file" in config:
                return None
            model_class, arguments_class = _get_classes(config)
            try:
                return model_class(arguments_class.from_dict(config))
            except Exception:
                check_model_config(path, config, strict=True)
                raise

    def fetch(self) -> Path:
        """The model's folder, downloaded if need be, with its weights known to be whole."""
        self._folder = self._folder or self._checked_download()
        return self._folder

    def _checked_download(self) -> Path:
        if self.is_on_disk:
            folder = self.repository.file("config.json").parent
        elif self.repository.name == SMALL_MODEL:
            for name in _SMALL_MODEL_FILES:
                folder = self.repository.file(name).parent
        else:
            folder = self.repository.download(DEFAULT_ALLOW_PATTERNS)
        _check_weights(folder)
        if self._model_type in FAMILIES:
            for path in filter(None, map(self.repository.find, side_files(folder))):
                check_safetensors(path)
        for tokenizer_file in folder.glob("tokenizer*"):
            if tokenizer_file.is_file():
                check_present(tokenizer_file)
        return folder


def _check_weights(folder: Path) -> None:
    shards = [path.name for path in folder.glob("model*.safetensors")]
    # A head in a file of its own is fetched apart, and does not stand for the model.
    shards = [name for name in shards if name != "model-mtp.safetensors"] or ["model.safetensors"]
    for name in shard_names(shards):
        check_safetensors(folder / name)


def _whole_upload(upload: Repository) -> Repository:
    """Refuses an upload on disk unless its config, weights and tokenizer are there."""
    check_present(upload.file("config.json"))
    check_present(upload.file("tokenizer_config.json"))
    folder = upload.download([*_SMALL_FILES, "model-*-of-*.safetensors", "model.safetensors"])
    _check_weights(folder)
    if not any(path.exists() for pattern in _VOCABULARIES for path in folder.glob(pattern)):
        raise DFlashError(f"{folder} has no vocabulary.")
    return upload


def _refuse_other_formats(repository: Repository) -> None:
    names = repository.names("")
    if any(name.endswith(".safetensors") for name in names):
        return
    if repository.folder and "config.json" not in names and is_ollamas(repository.folder):
        raise _gguf_error(repository)
    if repository.has_gguf():
        raise _gguf_error(repository)
    if any(name.startswith("pytorch_model") or name.endswith(".pth") for name in names):
        raise DFlashError(
            f"{repository.name} has its weights in PyTorch's format, and mlx-lm reads only "
            f"safetensors. {_USE_A_CONVERSION}"
        )


def _gguf_error(repository: Repository) -> DFlashError:
    is_ollama = repository.folder and is_ollamas(repository.folder)
    what = "belongs to Ollama, whose models are" if is_ollama else "is"
    return DFlashError(
        f"{repository.name} {what} in GGUF format, which mlx-lm cannot run. {_USE_A_CONVERSION}"
    )


def is_supported(model_type: str) -> bool:
    """Whether the installed mlx-lm has this architecture."""
    try:
        _get_classes({"model_type": model_type})
    except ValueError:
        return False
    return True


def read_target_config(repository: Repository) -> dict[str, Any]:
    """`config.json`, with the language model's keys at the top level."""
    if not repository.find("config.json"):
        _refuse_other_formats(repository)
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
    adapter_path: str | None = None,
    **options: Any,
) -> tuple[nn.Module, TokenizerWrapper]:
    """Opens a model with `mlx_lm.load` and its options. Weights are read when evaluated."""
    # Left unsaid, transformers would ask on the terminal whether to run the checkpoint's code.
    defaults = {"trust_remote_code": trust_remote_code} | _template_beside(folder)
    with (
        _explained(folder),
        clean_folder(folder) as clean,
        clean_folder(Path(adapter_path)) if adapter_path else nullcontext() as adapters,
    ):
        config = load_config(clean)
        check_end_tokens(f"{folder}, in config.json or generation_config.json", config)
        model, tokenizer, *_ = mlx_lm.load(
            str(clean),
            defaults | (tokenizer_config or {}),
            adapter_path=str(adapters) if adapters else None,
            lazy=True,
            trust_remote_code=trust_remote_code,
            **options,
        )
    tokenizer.name_or_path = str(folder)
    tokenizer.chat_template = _without_mark(tokenizer.chat_template)
    _add_end_tokens(tokenizer, config)
    return model, tokenizer


def _without_mark(template: Any) -> Any:
    """Conversions copy a file's byte-order mark into the template's text, as `$(cat FILE)` does."""
    if isinstance(template, dict):
        return {name: _without_mark(each) for name, each in template.items()}
    return template.lstrip("\ufeff") if isinstance(template, str) else template


def _add_end_tokens(tokenizer: TokenizerWrapper, config: dict[str, Any]) -> None:
    """Adds those in `text_config`, where mlx-lm does not look, if it has found none."""
    match config:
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
    except DFlashError:
        raise
    except Exception as error:  # mlx-lm and transformers raise many kinds for a bad checkpoint
        if isinstance(error, JSONDecodeError | UnicodeError):  # neither names its file
            for each in sorted(path.glob("[!.]*.json")):
                read_json(each)
        cause = " ".join(map(str.strip, str(error).splitlines()))[:400]
        raise DFlashError(
            f"mlx-lm cannot load {path} ({type(error).__name__}: {cause}). "
            "Check that the checkpoint is whole, and of a model that mlx-lm supports."
        ) from error


def cast_target(model: nn.Module, dtype: mx.Dtype) -> None:
    # A model may name parameters that must keep their precision.
    may_cast = getattr(getattr(model, "language_model", model), "cast_predicate", lambda _: True)

    def cast(path: str, array: mx.array) -> mx.array:
        floating = mx.issubdtype(array.dtype, mx.floating)
        # On the CPU, which also reads the file: a GPU that waits for a slow disk times out.
        return array.astype(dtype, stream=mx.cpu) if floating and may_cast(path) else array

    model.update(tree_map_with_path(cast, model.parameters()))
