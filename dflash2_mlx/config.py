"""What a command or a server is asked to do. Nothing here imports MLX.

A field is named as its long flag. None leaves the choice to the model or to the machine.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from .checks import whole_number
from .errors import DFlashError

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
KEY_VARIABLE = "DFLASH2_API_KEY"
CONFIG_VARIABLE = "DFLASH2_CONFIG"
# The default model, small enough for any CPU. Its drafter ships in the package.
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEED_A_TEMPLATE = [
    *["system_prompt", "prefill_response", "chat_template_config", "use_default_chat_template"],
    *["reasoning_effort", "reasoning_budget", "tool_call_format"],
]

Say = Callable[[str], None]  # tells the user one line on what was chosen or is going on


@dataclass(frozen=True)
class ModelConfig:
    """One model: its weights, the defaults of its replies, and its share of a server."""

    model: str | None = None  # None for the small pair
    draft_model: str | None = None
    draft_bits: Literal["4", "8", "none"] | None = None
    no_tuned: bool = False
    dtype: str | None = None
    adapter_path: str | None = None
    trust_remote_code: bool = False
    quantize_activations: bool = False
    pipeline: bool = False

    proposal: Literal["walk", "tree", "auto", "copy"] | None = None
    block_size: int | Literal["auto"] | None = None
    num_draft_tokens: int | None = None
    no_draft: bool = False

    chat_template: str | None = None  # its text, or its file
    use_default_chat_template: bool = False
    chat_template_config: dict[str, Any] | None = None
    tool_call_format: str | None = None
    max_image_pixels: int | None = None

    max_tokens: int = -1
    extra_eos_token: Sequence[str] = ()
    reasoning_effort: str | None = None
    reasoning_budget: int | None = None
    allow_end_in_reasoning: bool = False

    temp: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    min_tokens_to_keep: int | None = None
    xtc_probability: float | None = None
    xtc_threshold: float | None = None
    seed: int | None = None
    exact: bool | None = None
    no_exact: bool = False
    repetition_penalty: float | None = None
    repetition_context_size: int | None = None
    presence_penalty: float | None = None
    presence_context_size: int | None = None
    frequency_penalty: float | None = None
    frequency_context_size: int | None = None

    prefill_step_size: int = 2048
    max_kv_size: int | None = None
    kv_bits: int | None = None
    kv_group_size: int | None = None
    quantized_kv_start: int | None = None
    no_wired_limit: bool = False

    max_context: int | None = None
    max_live: int = 8
    max_waiting: int = 64
    prompt_cache_size: int | None = None
    prefix_cache_gb: float | None = None
    prefix_cache_disk_gb: float | None = None
    prefix_cache_dir: Path | None = None
    prefix_cache_days: float | None = None
    learn: bool = False
    learn_gb: float | None = None
    idle_unload: float | None = None  # seconds; None or infinity for never

    # The fields that were set for all of a server's models. One that cannot use them goes without.
    inherited: frozenset[str] = frozenset()

    def __post_init__(self) -> None:
        for clash in clashes(vars(self)):
            self.refuse([clash.name], clash.reason)
        if self.reasoning_budget not in (None, -1):
            whole_number("reasoning_budget", self.reasoning_budget, 0, besides="-1 for no limit")
        if self.max_image_pixels is not None:
            whole_number("--max-image-pixels", self.max_image_pixels, 0)

    @property
    def wants_drafter(self) -> bool:
        return not self.no_draft and self.proposal != "copy"

    @property
    def values(self) -> dict[str, Any]:
        """The fields that are not left open."""
        values = {name: value for name, value in vars(self).items() if value is not None}
        return values | {"exact": False} if self.no_exact else values

    @property
    def template_variables(self) -> dict[str, Any]:
        effort = {"reasoning_effort": self.reasoning_effort} if self.reasoning_effort else {}
        return (self.chat_template_config or {}) | effort

    def refuse(self, names: Iterable[str], reason: str) -> None:
        refuse_given(vars(self), (name for name in names if name not in self.inherited), reason)


@dataclass(frozen=True)
class SocketConfig:
    """Where a server listens, who may use it, and what it logs."""

    host: str = "127.0.0.1"
    port: int = 8080
    api_key: str | None = field(default=None, repr=False)
    allowed_origins: Sequence[str] = ()
    allowed_hosts: Sequence[str] = ()
    log_level: str = "INFO"
    log_file: Path | None = None

    def __post_init__(self) -> None:
        key = self.api_key
        if key is not None and not (key and key.isascii() and key.isprintable() and " " not in key):
            raise DFlashError(
                f"The key in --api-key or {KEY_VARIABLE} is empty, or has spaces or characters "
                "beyond ASCII, which a header cannot carry. Choose another."
            )


@dataclass(frozen=True)
class ServerConfig:
    socket: SocketConfig
    models: Mapping[str, ModelConfig]  # by the names that requests use; the default comes first
    others: ModelConfig  # for any other model on disk, whose own name goes in `model`

    @property
    def default(self) -> ModelConfig:
        return next(iter(self.models.values()))


class Clash(NamedTuple):
    """A field that has no use, given the value that the field `cause` has or lacks."""

    name: str
    cause: str
    reason: str


def clashes(values: Mapping[str, Any]) -> Iterator[Clash]:
    def among(names: list[str], cause: str, reason: str) -> Iterator[Clash]:
        return (Clash(name, cause, reason) for name in names if is_given(values.get(name)))

    if values.get("no_draft"):
        names = ["draft_bits", "proposal", "learn"]
        yield from among(names, "no_draft", "has no use with --no-draft")
    if values.get("proposal") == "copy":
        names = ["draft_model", "draft_bits", "learn"]
        yield from among(names, "proposal", "has no use with --proposal copy")
    if values.get("no_tuned"):
        yield from among(["learn"], "no_tuned", "would replace the tuning that --no-tuned skips")
    if values.get("chat_template"):
        names = ["use_default_chat_template"]
        yield from among(names, "chat_template", "has no use with --chat-template")
    if values.get("prefix_cache_disk_gb") == 0:
        reason = "has no use with --prefix-cache-disk-gb 0"
        yield from among(["prefix_cache_dir"], "prefix_cache_disk_gb", reason)
    if values.get("kv_bits") is None:
        yield from among(["kv_group_size", "quantized_kv_start"], "kv_bits", "needs --kv-bits")
    if not values.get("learn"):
        yield from among(["learn_gb"], "learn", "needs --learn")


def is_given(value: Any) -> bool:
    return value is not None and value is not False


def is_template_text(chat_template: str) -> bool:
    """Whether `--chat-template` is the template itself, and not the name of its file."""
    return "{{" in chat_template or "{%" in chat_template


def as_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def refuse_given(values: Mapping[str, Any], names: Iterable[str], reason: str) -> None:
    """Refuses the first of these flags that has been given."""
    for name in names:
        if is_given(values.get(name)):
            raise DFlashError(f"{as_flag(name)} {reason}. Drop it.")
