"""The model card of a quantized drafter."""

from huggingface_hub import ModelCardData, metadata_load

from dflash2_mlx.drafter.config import Kind
from dflash2_mlx.drafter.formats.tensors import Packing
from dflash2_mlx.system.hub import Repository

_LICENCE_KEYS = ("license", "license_name", "license_link")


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
