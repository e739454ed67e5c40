"""InternVL as transformers has it (the repositories that end in `-hf`), for which optimum has no exporter.

It is exported as a LLaVA with another projector, and then described as optimum describes its makers' own layout.
"""

import json
from functools import cache
from pathlib import Path
from typing import Any

from ovms_py.model_files.text import read_json
from ovms_py.repository.export.architectures.adapter import Adapter, Config


def _applies(config: Config) -> bool:
    return config.get("model_type") == "internvl"


def _config(config: Config) -> Config:
    defaults = {"downsample_ratio": 0.5, "vision_feature_layer": -1}  # where LLaVA's are others
    vision = config.get("vision_config", {}) | {"model_type": "internvl_vision"}
    llava = {"model_type": "llava", "architectures": ["LlavaForConditionalGeneration"], "vision_config": vision}
    return defaults | config | llava


@cache
def _register() -> None:
    """Gives InternVL's projector to a LLaVA whose config has a `downsample_ratio`."""
    from transformers.models.internvl.modeling_internvl import InternVLMultiModalProjector
    from transformers.models.llava import modeling_llava

    class Projector(InternVLMultiModalProjector):  # type: ignore[misc]
        def __init__(self, config: Any) -> None:
            super().__init__(config)
            vision, self._step = config.vision_config, round(1 / config.downsample_ratio)
            self._side = vision.image_size[0] // vision.patch_size[0] // self._step

        def forward(self, image_features: Any) -> Any:
            """It reads each square of neighbouring patches as one."""
            side, step, width = self._side, self._step, self.linear_1.in_features
            squares = image_features.reshape(-1, side, step, side, width // step).transpose(2, 3)
            return super().forward(squares.reshape(-1, side**2, width))

    def projector(config: Any, original: Any = modeling_llava.LlavaMultiModalProjector) -> Any:
        return Projector(config) if hasattr(config, "downsample_ratio") else original(config)

    modeling_llava.LlavaMultiModalProjector = projector


def _finish(output: Path) -> None:
    config, pixels = read_json(output / "config.json"), read_json(output / "preprocessor_config.json")
    vision = config["vision_config"]
    config |= {
        "model_type": "internvl_chat",
        "vision_config": vision | {key: vision[key][0] for key in ("image_size", "patch_size")},
        "dynamic_image_size": True,
        "use_thumbnail": True,
        "min_dynamic_patch": pixels.get("min_patches", 1),
        "max_dynamic_patch": pixels.get("max_patches", 12),
    }
    (output / "config.json").write_text(json.dumps(config, indent=2), encoding="utf-8")


ADAPTER = Adapter(_applies, _config, None, _register, _finish)
