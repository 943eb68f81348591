"""A tuning of a drafter: low-rank changes to some of its matrices, in one small file."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, cast, get_args

import mlx.core as mx

from ...errors import DFlashError
from ...system.backups import exclude_from_time_machine
from ...system.files import check_safetensors, whole_file

FILE_NAME = "drafter_adapter.safetensors"
# Raised only for a change that older releases would misread; see docs/formats.md.
FORMAT = 1
# Raised when a change of ours alters what some drafter computes, since its tuning then misleads.
ARITHMETIC = 2
_KEY = "dflash2_mlx_adapter"

# By a linear layer's path: `lora_a`, [inputs, rank], and `lora_b`, [rank, outputs].
Factors = dict[str, dict[str, mx.array]]
Maker = Literal["tune", "learn"]


class Tie(NamedTuple):
    """A checkpoint that an adapter was made with."""

    name: str
    mark: str  # of its weights' files


@dataclass(frozen=True)
class Adapter:
    factors: Factors
    drafter: Tie
    target: Tie
    made_by: Maker
    gain: float  # tokens a cycle over the stock drafter's, on text that it was not trained on
    arithmetic: int = ARITHMETIC  # under which it was trained

    def change_to(self, weight_name: str, dtype: mx.Dtype) -> mx.array | None:
        """What is added to that parameter."""
        if not (own := self.factors.get(weight_name.removesuffix(".weight"))):
            return None
        return own["lora_b"].T.astype(dtype) @ own["lora_a"].T.astype(dtype)

    def is_same_as(self, other: "Adapter | None") -> bool:
        """A measured gain has digits enough to tell two adapters apart."""
        return other is not None and (self.made_by, self.gain) == (other.made_by, other.gain)

    def write(self, folder: Path) -> None:
        """Only its owner may read the file, as what a drafter has learned can reveal the text."""
        ties = {"drafter": self.drafter._asdict(), "target": self.target._asdict()}
        notes = {"format": FORMAT, "made_by": self.made_by, "gain": self.gain, **ties}
        notes["arithmetic"] = self.arithmetic
        tensors = {f"{p}.{name}": x for p, own in self.factors.items() for name, x in own.items()}
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with whole_file(folder / FILE_NAME) as staged:
                staged.touch(mode=0o600)
                with staged.open("wb") as file:
                    mx.save_safetensors(file, tensors, {_KEY: json.dumps(notes)})
                check_safetensors(staged)  # a full disk may show only now
                exclude_from_time_machine(staged)
        except (OSError, RuntimeError, DFlashError) as error:
            raise DFlashError(
                f"Writing to {folder} failed, and nothing was changed: {error}. "
                "Check the free space and the permissions."
            ) from None

    @classmethod
    def read(cls, folder: Path) -> "Adapter":
        check_safetensors(path := folder / FILE_NAME)
        try:
            tensors, metadata = cast(Any, mx.load(str(path), return_metadata=True))
            notes = json.loads(metadata[_KEY])
            if notes["format"] != FORMAT:
                raise DFlashError(f"{path} is from a later release. Upgrade, or tune again.")
            ties = (
                Tie(str(notes[key]["name"]), notes[key]["mark"]) for key in ("drafter", "target")
            )
            if notes["made_by"] not in get_args(Maker):
                raise ValueError("it has no known maker")
            maker, gain = notes["made_by"], float(notes["gain"])
            arithmetic = int(notes.get("arithmetic", 1))
            return cls(_factors(tensors), next(ties), next(ties), maker, gain, arithmetic)
        except DFlashError:
            raise
        except (LookupError, TypeError, ValueError, OverflowError, RuntimeError) as error:
            raise DFlashError(f"{path} is damaged ({error}). Remove it, and tune again.") from None


def _factors(tensors: dict[str, mx.array]) -> Factors:
    paths = sorted({name.rpartition(".")[0] for name in tensors})
    factors = {p: {name: tensors[f"{p}.{name}"] for name in ("lora_a", "lora_b")} for p in paths}
    for path, own in factors.items():
        a, b = own.values()
        if (a.ndim, b.ndim) != (2, 2) or a.shape[1] != b.shape[0]:
            raise ValueError(f"the factors of {path!s:.100} do not fit each other")
        if not (mx.isfinite(a).all() and mx.isfinite(b).all()):
            raise ValueError(f"{path!s:.100} holds NaN or infinity")
    return factors
