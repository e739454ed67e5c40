"""On import, gives SmolVLM's connector to any LLaVA whose config has a `scale_factor`, in place of the projector."""

from typing import Any

import torch
from transformers.models.idefics3.modeling_idefics3 import Idefics3Connector
from transformers.models.llava import modeling_llava

_Projector = modeling_llava.LlavaMultiModalProjector


class _Connector(Idefics3Connector):  # type: ignore[misc]
    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.norm = torch.nn.LayerNorm(config.vision_config.hidden_size, config.vision_config.layer_norm_eps)

    def forward(self, states: torch.Tensor) -> torch.Tensor:
        return super().forward(self.norm(states))


def _projector(config: Any) -> Any:
    return _Connector(config) if hasattr(config, "scale_factor") else _Projector(config)


modeling_llava.LlavaMultiModalProjector = _projector
