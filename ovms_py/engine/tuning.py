"""The OpenVINO properties that a language model is compiled with."""

from typing import Any

from ovms_py.settings import ModelSettings


def properties(model: ModelSettings, device: str) -> dict[str, Any]:
    """The user's properties, with those nested under this device lifted to the top, where GenAI looks for them."""
    chosen = dict(model.plugin_config)
    nested = dict(chosen.pop("DEVICE_PROPERTIES", {}))
    chosen |= nested.pop(device, None) or nested.pop(device.partition(".")[0], {})
    return chosen | ({"DEVICE_PROPERTIES": nested} if nested else {})
