"""What the plans of all kinds of model decide alike: the device, and a CPU's arithmetic."""

from ovms_py.engine.genai import configs, devices
from ovms_py.engine.genai.guards.at_load import Decision
from ovms_py.engine.protocol import Load
from ovms_py.settings import ModelSettings, is_npu

ARITHMETIC = {"INFERENCE_PRECISION_HINT", "DYNAMIC_QUANTIZATION_GROUP_SIZE", "EXECUTION_MODE_HINT"}
_ACTIVATION_GROUPS = (128, 64, 32)  # of activations that share a scale: wider is faster, and rounds more
_FEWEST_GROUPS = 16  # in a token's activations, since a narrow model suffers more from rounding


class BasePlanner:
    def __init__(self, load: Load) -> None:
        self._load, self._settings, self._folder = load, load.settings, load.folder
        self._decisions: list[Decision] = []
        self._device = self._choose_device(load.settings)
        self._properties = load.settings.properties_for(self._device)
        if load.device_fault:
            self._properties = configs.known_to_cpu(self._properties)

    def _choose(self, topic: str, value: str, reason: str, *, overrules_user: bool = False) -> None:
        self._decisions.append(Decision(topic, value, reason, overrules_user))

    def _choose_device(self, settings: ModelSettings) -> str:
        if fault := self._load.device_fault:
            self._choose("Device", "on the CPU", fault.removesuffix("."), overrules_user=True)
            return "CPU"
        # NPUW_DEVICES has the NPU's pipeline run on other devices, so that no NPU need be present.
        is_emulated = is_npu(settings.device) and "NPUW_DEVICES" in settings.properties_for("NPU")
        device = "NPU" if is_emulated else devices.choose(settings.device)
        default = "no Intel GPU is present" if device == "CPU" else "it is the best GPU that is present"
        self._choose("Device", device, "it is asked for" if settings.device else default)
        return device

    def _choose_8_bit_activations(self) -> None:
        if not self._properties.keys() & ARITHMETIC and (group := self._activation_group()):
            self._properties |= {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": group}
            reason = "with VNNI and no AMX that is fastest, and OpenVINO has it only in f32"
            self._choose("Arithmetic", f"8-bit activations, in groups of {group}", reason)

    def _activation_group(self) -> int | None:
        """One that spans two groups of weights makes OpenVINO fall back on floats, at under half the speed."""
        graph = self._folder.graph
        if graph.precision not in ("int8", "int4"):
            return None
        widest = max(_ACTIVATION_GROUPS[-1], self._folder.text_config.get("hidden_size", 0) / _FEWEST_GROUPS)
        fitting = (group for group in _ACTIVATION_GROUPS if not any(size % group for size in graph.group_sizes))
        return next((group for group in fitting if group <= widest), None)
