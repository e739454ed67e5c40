"""Tracing a mixture of experts so that a token runs only its chosen ones, and their weights stay 16 bits wide."""

from typing import Any

import torch
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

_IMPLEMENTATION = "ovms_py"


class SparseExperts:
    """To be mixed into one of optimum's model patchers."""

    _model: Any

    def __enter__(self) -> Any:
        super().__enter__()  # type: ignore[misc]
        ALL_EXPERTS_FUNCTIONS.register(_IMPLEMENTATION, _forward)
        self._model.config._experts_implementation = _IMPLEMENTATION
        for module in self._model.modules():
            if hasattr(module, "has_gate"):
                # OpenVINO widens every parameter that it finds outside a Linear, which would be most of the model.
                module.parameters = lambda recurse=True: iter(())


def _forward(experts: Any, states: torch.Tensor, chosen: torch.Tensor, shares: torch.Tensor) -> torch.Tensor:
    """Each token is copied for each of its experts, and the copies are multiplied in groups, one for each expert."""
    order = chosen.flatten().argsort()
    tokens = torch.arange(chosen.size(0))[:, None].expand_as(chosen).flatten()
    ones = torch.ones_like(order, dtype=torch.int32)
    counts = torch.zeros(experts.num_experts, dtype=torch.int32).scatter_add(0, chosen.flatten(), ones)
    ends = counts.cumsum(0, dtype=torch.int32)

    def project(rows: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.grouped_mm(rows, weights.float().transpose(1, 2), offs=ends)

    copies = states[tokens[order]]
    if experts.has_gate:
        inner = experts._apply_gate(project(copies, experts.gate_up_proj))
    else:
        inner = experts.act_fn(project(copies, experts.up_proj))
    results = project(inner, experts.down_proj)[order.argsort()]
    return (results.view(-1, chosen.size(1), states.size(1)) * shares[..., None]).sum(1)
