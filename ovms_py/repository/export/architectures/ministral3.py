"""Ministral 3 and Devstral 2 scale their queries by how many original contexts a position is past.

transformers counts those in floats. A GPU runs the graph in float16, which ends at 65,504: a quarter of their context.
"""

from functools import cache
from typing import Any

from ovms_py.repository.export.architectures.adapter import Adapter, Config


def applies(config: Config) -> bool:
    return config.get("model_type") == "ministral3"


@cache
def _count_in_integers() -> None:
    from transformers.models.ministral3 import modeling_ministral3

    original = modeling_ministral3.get_llama_4_attn_scale

    def scale(positions: Any, beta: float, context: int) -> Any:
        return original(positions.div(context, rounding_mode="trunc"), beta, 1)

    modeling_ministral3.get_llama_4_attn_scale = scale


ADAPTER = Adapter(applies, lambda config: config, register=_count_in_integers)
