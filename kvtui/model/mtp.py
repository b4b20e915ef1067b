"""The multi-token prediction (MTP) head of Qwen3.5 and its successors, which transformers does not build."""

from typing import Any

import torch
from torch import Tensor, nn

from kvtui.errors import UsageError
from kvtui.model.families import FULL
from kvtui.model.hook import Attend

MODEL_TYPES = ("qwen3_5_text", "qwen3_5_moe_text")


class MtpHead(nn.Module):
    """One more decoder layer. It predicts the token after next, from a final hidden state and the next token.

    Its parts have the checkpoint's names, and the decoder's own classes, so they are loaded and fused like the rest.
    """

    def __init__(self, decoder: Any) -> None:
        super().__init__()
        config, like = decoder.config, decoder.config.layer_types.index(FULL)
        norms = (type(decoder.norm)(config.hidden_size, eps=config.rms_norm_eps) for _ in range(3))
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden, self.norm = norms
        self.fc = nn.Linear(2 * config.hidden_size, config.hidden_size, bias=False)
        self.layers = nn.ModuleList([type(decoder.layers[like])(config, like)])

    def forward(self, embedded: Tensor, hidden: Tensor, angles: tuple[Tensor, Tensor], attend: Attend) -> Tensor:
        """The tokens' embeddings and the hidden state before each, both [tokens, width] -> their own hidden states."""
        x = self.fc(torch.cat([self.pre_fc_norm_embedding(embedded), self.pre_fc_norm_hidden(hidden)], -1))
        return self.norm(self.layers[0](x[None], position_embeddings=angles, kvtui_attend=attend))[0]


def add_mtp_head(model: Any) -> None:
    """Attach the head to the decoder, so that it is loaded with it. The decoder's own forward never calls it."""
    decoder = model.get_decoder()
    decoder.mtp = MtpHead(decoder).to(model.dtype)


def mtp_head(model: Any) -> Any:
    """None if the model was loaded without one."""
    return getattr(model.get_decoder(), "mtp", None)


def no_mtp_head(name: str) -> UsageError:
    return UsageError(f"{name} has no MTP head that kvtui can run. Use --draft auto, which then drafts by lookup.")
