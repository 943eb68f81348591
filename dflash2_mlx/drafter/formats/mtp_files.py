"""Finding an MTP head among a model's files, and reading any of its layouts as mlx-lm's."""

import re
from functools import cache
from pathlib import PurePosixPath

import mlx.core as mx

from ...errors import DFlashError
from ...system.files import read_json
from ...system.hub import Repository
from .keys import Keys, section
from .mtp_config import CONTRACT_KEY
from .tensors import TensorFiles

_OWN_FILES = ("mtp.safetensors", "mtp/weights.safetensors", "model-mtp.safetensors")
_PREFIX = re.compile(r"((?:model|language_model)\.)*mtp\.")
_EXPERTS = "layers.0.mlp.experts."
_ONE_EXPERT = re.compile(re.escape(_EXPERTS) + r"(\d{1,6})\.(.+)")

# The means that tell gains from gains minus one. Those of the last norm overlap between the two.
_HEAD_NORMS, _HEAD_NORM_BOUND = ("self_attn.q_norm", "self_attn.k_norm"), 1.25
_ROW_NORMS, _ROW_NORM_BOUND = ("layernorm", "pre_fc_norm"), 0.5


class NoHeadError(DFlashError):
    """A model's files hold no head, whatever its config says."""


def is_head_tensor(name: str) -> bool:
    """Whether a tensor among a model's belongs to its head."""
    return bool(_PREFIX.match(name))


def own_file(repository: Repository, raw: Keys) -> str | None:
    """The file beside a model's weights that holds its head alone, if there is one."""
    if (named := section(raw, "mlx_lm_extra_tensors").get("mtp_file")) is None:
        return next((name for name in _OWN_FILES if repository.find(name)), None)
    is_name = isinstance(named, str) and re.fullmatch(r"\w[\w./ +-]{0,200}", named)
    if not is_name or ".." in PurePosixPath(named).parts:
        raise DFlashError(
            f"{repository.name}: mtp_file must name a file in that folder, not {named!r:.60}."
        )
    return named


def runtime_keys(repository: Repository, raw: Keys) -> Keys:
    """What an MTPLX pack says of the head's wiring, in its config `raw` and beside it."""
    path = repository.find("mtplx_runtime.json")
    runtime = read_json(path) if path else {}
    wiring = {key: value for key, value in runtime.items() if key.endswith("hidden_variant")}
    contract = section(raw, CONTRACT_KEY) | wiring | section(runtime, "mtp_contract")
    return {CONTRACT_KEY: contract} if contract else {}


def no_head_in(repository: Repository) -> NoHeadError:
    return NoHeadError(
        f"{repository.name} has no MTP head, which most conversions drop, and an ordinary language "
        "model cannot draft. Use --draft-model mtp, or see `dflash2 models`."
    )


def head_tensors(files: TensorFiles, is_sidecar: bool) -> TensorFiles:
    """The head's tensors alone, if there are any: under our names, and with whole gains."""
    prefixed = {n: array for n, array in files.outlines.items() if is_head_tensor(n)}
    if prefixed:
        arrays = {_PREFIX.sub("", name, count=1): array for name, array in prefixed.items()}
    else:  # without its prefix, a head can be told from a model only by its first matrix
        arrays = dict(files.outlines) if is_sidecar or "fc.weight" in files.outlines else {}
    try:
        arrays = _with_switch_layers(arrays)
    except ValueError:
        raise DFlashError(
            f"{files.path}: the experts' tensors do not fit together. Download it again."
        ) from None
    norms = {name: array for name, array in arrays.items() if "norm" in name}

    @cache
    def lacks_one() -> bool:
        return (bool(prefixed) or not is_sidecar) and _are_minus_one(norms)

    def read(name: str) -> mx.array:
        array = arrays.pop(name)
        return array.astype(mx.float32) + 1 if name in norms and lacks_one() else array

    return TensorFiles(files.path, arrays, read)


def _are_minus_one(norms: dict[str, mx.array]) -> bool:
    """Whether these are Qwen's own. Tensor by tensor that cannot be told, so it holds for all."""

    def means(kinds: tuple[str, ...]) -> list[float]:
        chosen = (array for name, array in norms.items() if any(kind in name for kind in kinds))
        return [float(array.astype(mx.float32).mean()) for array in chosen]

    return max(means(_HEAD_NORMS)) < _HEAD_NORM_BOUND and min(means(_ROW_NORMS)) < _ROW_NORM_BOUND


def _with_switch_layers(arrays: dict[str, mx.array]) -> dict[str, mx.array]:
    """Turns the experts of either original layout into one stack for each projection."""
    stacks: dict[str, mx.array] = {}
    single: dict[str, dict[int, mx.array]] = {}
    others = {}
    for name, array in arrays.items():
        if expert := _ONE_EXPERT.fullmatch(name):
            single.setdefault(expert[2], {})[int(expert[1])] = array
        elif name == f"{_EXPERTS}gate_up_proj":
            stacks["gate_proj.weight"], stacks["up_proj.weight"] = mx.split(array, 2, axis=-2)
        elif name == f"{_EXPERTS}down_proj":
            stacks["down_proj.weight"] = array
        else:
            others[name] = array
    for name, experts in single.items():
        stacks[name] = mx.stack([experts[number] for number in sorted(experts)])
    return others | {f"layers.0.mlp.switch_mlp.{name}": array for name, array in stacks.items()}
