"""A quantized copy of a drafter. docs/formats.md describes the format, which is a stored one."""

import json
import shutil
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path

import mlx.core as mx
from huggingface_hub import ModelCardData, metadata_load

from dflash2_mlx.drafter.config import Kind
from dflash2_mlx.drafter.formats.checkpoint import Checkpoint
from dflash2_mlx.drafter.formats.keys import FORMAT_KEY, FORMAT_VERSION
from dflash2_mlx.drafter.formats.source import DrafterSource
from dflash2_mlx.drafter.formats.tensors import PACKINGS, Matrix, Packing
from dflash2_mlx.errors import DFlashError
from dflash2_mlx.system.files import whole_folder
from dflash2_mlx.system.hub import Repository

_LICENCE_FILES = ("LICENSE", "NOTICE")
# The error is measured in float32, so on a slice of a large matrix at a time.
_VALUES_AT_ONCE = 2**20

_LICENCE_KEYS = ("license", "license_name", "license_link")


@dataclass(frozen=True)
class Quantized:
    bytes_before: int
    bytes_after: int
    errors: dict[str, float]  # of each quantized layer, relative, in the Frobenius norm
    skipped: list[str]  # linear layers whose width does not divide into groups


def choose_packing(mode: str, bits: int | None, group_size: int | None) -> Packing:
    of_mode = [packing for packing in PACKINGS if packing.mode == mode]
    for packing in of_mode:
        if bits in (None, packing.bits) and group_size in (None, packing.group_size):
            return packing
    all_bits, groups = sorted({p.bits for p in of_mode}), sorted({p.group_size for p in of_mode})
    raise DFlashError(f"--q-mode {mode} takes --q-bits in {all_bits}, --q-group-size in {groups}.")


def check_destination(source: DrafterSource, destination: Path, force: bool) -> None:
    if not destination.exists():
        return
    origin = source.config_path.parent.resolve()
    if any(destination.samefile(folder) for folder in (origin, *origin.parents)):
        raise DFlashError(f"{destination} holds the source. Choose another --mlx-path.")
    if not destination.is_dir():
        raise DFlashError(f"{destination} is a file. Choose another --mlx-path.")
    if any(
        path.resolve().parent == destination for path in [source.config_path, *origin.iterdir()]
    ):
        raise DFlashError(f"The source links into {destination}. Choose another --mlx-path.")
    if any(destination.iterdir()) and not force:
        raise DFlashError(
            f"{destination} already exists. Add --force to replace the drafter in it."
        )
    if others := {path.name for path in destination.glob("*.safetensors")} - {"model.safetensors"}:
        raise DFlashError(
            f"{destination} holds other weights, such as {min(others)}, which would mix with the "
            "new ones. Choose another --mlx-path."
        )


def quantize_drafter(
    source: DrafterSource,
    destination: Path,
    packing: Packing,
    force: bool = False,
    progress: Callable[[int, int], None] = lambda *_: None,
) -> Quantized:
    """Writes a quantized copy of a drafter.

    `progress` gets the weights converted and their total.
    """
    try:
        destination = destination.expanduser().resolve()
        check_destination(source, destination, force)
        checkpoint = Checkpoint(source)
        widths = checkpoint.linear_widths
        skipped = sorted(name for name, width in widths.items() if width % packing.group_size)
        if len(skipped) == len(widths):
            raise DFlashError(f"No layer divides into groups of {packing.group_size}. Use smaller.")
        with whole_folder(destination) as folder:  # first, so that a bad path fails at once
            tensors, errors = _convert(checkpoint, widths.keys() - skipped, packing, progress)
            _write(folder, source, tensors, packing)
    except (OSError, RuntimeError) as error:  # MLX reports a failed write as the latter
        raise DFlashError(
            f"Writing {destination} failed, and nothing was changed: {error}. "
            "Check the free space and the permissions."
        ) from None
    after = (destination / "model.safetensors").stat().st_size
    return Quantized(checkpoint.stored_bytes, after, errors, skipped)


def _convert(
    checkpoint: Checkpoint, chosen: set[str], packing: Packing, progress: Callable[[int, int], None]
) -> tuple[dict[str, Matrix], dict[str, float]]:
    converted, errors, done = {}, {}, 0
    for name, matrix in checkpoint.matrices():
        kept = matrix.packing if matrix.packing in PACKINGS else None  # the format has only MLX's
        converted[name] = matrix.repacked(packing if name in chosen else kept, checkpoint.dtype)
        mx.eval(converted[name].arrays)
        if name in chosen:
            errors[name.removesuffix(".weight")] = _relative_error(matrix, converted[name])
        done += checkpoint.sizes[name]
        progress(done, sum(checkpoint.sizes.values()))
    return converted, errors


def _relative_error(original: Matrix, packed: Matrix) -> float:
    error = norm = 0.0
    rows = max(_VALUES_AT_ONCE // original.arrays[0][0].size, 1)
    for start in range(0, len(original.arrays[0]), rows):
        before, after = (
            matrix.rows(start, start + rows).cast(mx.float32).unpacked().astype(mx.float32)
            for matrix in (original, packed)
        )
        error += float(mx.square(after - before).sum())
        norm += float(mx.square(before).sum())
    return (error / norm) ** 0.5 if norm else 0.0


def _write(
    folder: Path, source: DrafterSource, tensors: dict[str, Matrix], packing: Packing
) -> None:
    arrays = {key: a for name, matrix in tensors.items() for key, a in matrix.named(name).items()}
    mx.save_safetensors(str(folder / "model.safetensors"), arrays, metadata={"format": "mlx"})

    # As MLX does it: the common packing, and under its own path each module that differs.
    quantization = asdict(packing) | {
        name.removesuffix(".weight"): asdict(matrix.packing)
        for name, matrix in tensors.items()
        if matrix.packing and matrix.packing != packing
    }
    config = {key: value for key, value in source.raw_config.items() if key != "auto_map"} | {
        "quantization": quantization,
        "quantization_config": quantization,
        FORMAT_KEY: FORMAT_VERSION,
    }
    (folder / "config.json").write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")
    card = model_card(source.repository, source.config.kind, packing)
    (folder / "README.md").write_text(card, encoding="utf-8")
    for name in _LICENCE_FILES:
        if path := source.repository.find(name):
            shutil.copyfile(path, folder / name)
    try:
        Checkpoint(DrafterSource(folder))
    except DFlashError as error:
        raise OSError("the files did not read back whole") from error


def model_card(source: Repository, kind: Kind, packing: Packing) -> str:
    licence = _licence(source)
    # Of a local source only the last name: the card may be published.
    name = source.gguf or source.folder.resolve().name if source.folder else source.name
    header = ModelCardData(
        base_model=None if source.folder else "/".join(name.partition("@")[0].split("/")[:2]),
        library_name="mlx",
        tags=["mlx", kind.split()[0].lower(), "speculative-decoding"],
    )
    for key, value in licence.items():
        header[key] = value
    stated = licence.get("license_name") or licence.get("license")
    return (
        f"---\n{header.to_yaml()}\n---\n\n"
        f"# A quantized {kind} drafter\n\n"
        f"- Source: `{name}`\n"
        f"- Licence: that of the source, {stated or 'whose card does not state one'}\n"
        f"- Quantization: {packing.bits} bits, {packing.mode}, in groups of {packing.group_size}, "
        "by `dflash2 quantize`\n\n"
        "It is no language model by itself. Give it to dflash2-mlx with its target:\n\n"
        "    dflash2 generate --model TARGET --draft-model THIS --prompt Hello\n"
    )


def _licence(source: Repository) -> dict[str, str]:
    card = source.find("README.md")
    try:
        metadata = (metadata_load(card) if card else None) or {}
    except Exception:  # a card that does not parse states no licence
        return {}
    return {key: metadata[key] for key in _LICENCE_KEYS if metadata.get(key)}
