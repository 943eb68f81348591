"""Which adapter belongs to a drafter and a target, and where those are stored."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from ..drafter.config import DrafterConfig
from ..drafter.formats.adapter import FILE_NAME, Adapter, Tie
from ..drafter.formats.block_dialects import flatten
from ..drafter.formats.checkpoint import Checkpoint
from ..drafter.formats.source import DrafterSource
from ..errors import DFlashError, warn
from ..system.digest import files_mark
from ..system.store import cache_folder
from ..target.parts import find_parts
from .pairing import lasting_name
from .target_files import TargetFiles


class Pair(NamedTuple):
    drafter: Tie
    target: Tie

    @classmethod
    def of(cls, source: DrafterSource, files: TargetFiles, lora_folder: str | None) -> "Pair":
        """`lora_folder` holds the target's own adapter, which makes it another model."""
        weights = sorted(files.fetch().glob("model*.safetensors"))
        weights += [Path(lora_folder, "adapters.safetensors")] if lora_folder else []
        target = Tie(lasting_name(files.repository), files_mark(weights))
        return cls(Tie(lasting_name(source.repository), source.mark), target)

    @property
    def folder(self) -> Path:
        """Of the adapter that is stored for it."""
        return tuned_folder() / f"{self.drafter.mark[:6]}{self.target.mark[:6]}"


def tuned_folder() -> Path:
    return cache_folder() / "tuned"


def stored_folders() -> list[Path]:
    return sorted(path.parent for path in tuned_folder().glob(f"*/{FILE_NAME}"))


def remove_stored(folder: Path) -> None:
    (folder / FILE_NAME).unlink(missing_ok=True)
    if folder.is_dir() and not any(folder.iterdir()):
        folder.rmdir()


def with_its_adapter(
    source: DrafterSource,
    files: TargetFiles,
    lora_folder: str | None,
    announce: Callable[[str], None],
) -> DrafterSource:
    """The drafter with the adapter that it was named by, or else the one stored for the pair."""
    if not source.adapter and not stored_folders():
        return source
    pair = Pair.of(source, files, lora_folder)
    if source.adapter:
        _refuse_outdated(source.adapter, source, files)
        if source.adapter.target.mark != pair.target.mark:
            warn(
                f"The drafter was tuned for {source.adapter.target.name}, which had other weights "
                "than this model. The text is right, but may come no faster. Tune it again."
            )
        return source
    if not (pair.folder / FILE_NAME).exists():
        return source
    try:
        tuned = source.with_adapter(adapter := Adapter.read(pair.folder))
        Checkpoint(tuned)  # checks that it fits
        _refuse_outdated(adapter, source, files)
    except DFlashError as error:
        warn(f"The stored tuning is skipped. {error}")
        return source
    announce(
        f"The drafter is tuned, for {adapter.gain:.2f} times the tokens a cycle on your text. "
        "--no-tuned skips that."
    )
    return tuned


def _refuse_outdated(adapter: Adapter, source: DrafterSource, files: TargetFiles) -> None:
    """Arithmetic 1 gave every drafter its target's scale, knew no mask row and no other RoPE, and
    took `use_swa` as causal. An adapter of then has learned to make up for that."""
    config = source.config
    if adapter.arithmetic > 1 or not isinstance(config, DrafterConfig):
        return
    model = None if config.takes_target_scale else files.empty_model()
    was_scaled = model is not None and find_parts(model).embedding_scale != 1
    keys = flatten(source.raw_config)
    was_causal = keys.get("use_swa") and "is_causal" not in keys and not any(config.causal)
    if was_scaled or was_causal or config.has_mask_embedding or not config.has_usual_rope:
        raise DFlashError(
            "The adapter is from a release that computed this drafter wrongly. Tune it again."
        )
