"""The MTP head's network. Attributes are named as the checkpoint's tensors."""

from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import qwen3_5
from mlx_lm.models.switch_layers import SwitchLinear

from .config import MtpConfig
from .network import DraftNetwork


class MtpHead(DraftNetwork):
    """From the target's row at one token, and the next token, to a row that predicts the third."""

    config: MtpConfig

    def __init__(self, config: MtpConfig) -> None:
        super().__init__()
        self.config = config
        width, eps = config.hidden_size, config.layer.rms_norm_eps
        self.pre_fc_norm_embedding = nn.RMSNorm(width, eps)
        self.pre_fc_norm_hidden = nn.RMSNorm(width, eps)
        self.fc = nn.Linear(2 * width, width, bias=False)
        self.layers = [qwen3_5.DecoderLayer(config.layer, layer_idx=0)]
        self.norm = nn.RMSNorm(width, eps)

    def __call__(self, hidden: mx.array, following: mx.array, mask: Any, cache: Any) -> mx.array:
        """`following` is the embedded token after each row. All three are `[rows, hidden]`."""
        halves = [
            self.pre_fc_norm_embedding(following.astype(self.dtype)),
            self.pre_fc_norm_hidden(hidden.astype(self.dtype)),
        ]
        x = self.fc(mx.concatenate(halves, axis=-1))
        return self.norm(self.layers[0](x[None], mask, cache)).squeeze(0)

    @property
    def context_layout(self) -> list[Any]:
        config, layer = self.config, self.config.layer
        return [config.kind, config.reads_normed, layer.rms_norm_eps, layer.rope_parameters]

    @property
    def context_modules(self) -> list[nn.Module]:
        norm, attention = self.layers[0].input_layernorm, self.layers[0].self_attn
        joining = [self.pre_fc_norm_embedding, self.pre_fc_norm_hidden, self.fc]
        return [*joining, norm, attention.k_proj, attention.k_norm, attention.v_proj]

    def is_worth_packing(self, path: str, module: nn.Module) -> bool:
        # The two gates among the experts are tiny, and rounding them would choose other experts.
        return isinstance(module, nn.Linear | SwitchLinear) and not path.endswith("gate")
