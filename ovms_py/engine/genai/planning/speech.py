"""Makes the load plan of a model that hears or speaks."""

from dataclasses import replace
from typing import Any

from ovms_py.engine.genai import configs, devices
from ovms_py.engine.genai.guards.at_load import first_that_applies
from ovms_py.engine.genai.load_plan import LoadPlan
from ovms_py.engine.genai.planning.base import ARITHMETIC, BasePlanner
from ovms_py.engine.genai.rewrites import snake, whisper_padding
from ovms_py.engine.genai.rewrites.store import Rewrite
from ovms_py.engine.protocol import Limits
from ovms_py.errors import SetupError
from ovms_py.kinds import describes_speecht5
from ovms_py.settings import is_npu

_THREADING = {"INFERENCE_NUM_THREADS", "NUM_STREAMS", "SCHEDULING_CORE_TYPE", "ENABLE_HYPER_THREADING"}
_PARALLEL_WINDOWS = 2
_MOST_COPIED_BYTES = 100_000_000  # of weights; whisper-base has 72 MB, and its copies take about 500


class SpeechPlanner(BasePlanner):
    def plan(self) -> LoadPlan:
        for name in ("prompt_lookup", "logits_hook"):  # `serve` gives its flags to every model
            self._properties.pop(name, None)
        self._properties = configs.plugin_properties(self._properties)
        speaks = self._settings.kind.audio == "output"
        rewrites = self._choose_for_synthesis() if speaks else self._choose_for_transcription()
        parallel = {} if speaks else self._choose_parallel_windows()
        running = _PARALLEL_WINDOWS if parallel else 1
        limits = Limits(self._device, "speech", running, gpu_bytes=devices.discrete_memory(self._device))
        plan = LoadPlan(self._load, self._device, self._properties, limits, tuple(self._decisions))
        return replace(plan, rewrites=rewrites, parallel_properties=parallel)

    def _choose_parallel_windows(self) -> dict[str, Any]:
        """The properties that give each a share of the cores, or none."""
        threads = devices.cpu_threads() // _PARALLEL_WINDOWS if self._device == "CPU" else 0
        obstacles = {
            "only a CPU's cores can be shared out": self._device != "CPU",
            "--plugin_config sets the threads": self._properties.keys() & _THREADING,
            "there is only one core": not threads,
            "further copies of this model would take too much memory": self._folder.weights_bytes > _MOST_COPIED_BYTES,
        }
        if obstacle := first_that_applies(obstacles):
            self._choose("Long recordings", "one window at a time", obstacle)
            return {}
        self._choose("Long recordings", f"{_PARALLEL_WINDOWS} windows at a time", "one cannot keep all cores busy")
        return {"INFERENCE_NUM_THREADS": threads, "ENABLE_CPU_PINNING": False}  # pinned, all would get the same cores

    def _choose_for_transcription(self) -> tuple[Rewrite, ...]:
        if self._device != "CPU":  # an NPU needs fixed shapes, and a GPU compiles anew for each
            return ()
        if devices.cpu_integers() is devices.Integers.VNNI:
            self._choose_8_bit_activations()
        if "CPU_RUNTIME_CACHE_CAPACITY" not in self._properties:
            self._properties["CPU_RUNTIME_CACHE_CAPACITY"] = "50"
            self._choose("Kernel cache", "50 kernels", "it grows by megabytes with each new length of audio or text")
        if self._properties.get("EXECUTION_MODE_HINT") == "ACCURACY" or not whisper_padding.suits(self._folder):
            return ()
        self._choose("Graph", f"a copy, {whisper_padding.REWRITE.name}", whisper_padding.REWRITE.purpose)
        return (whisper_padding.REWRITE,)

    def _choose_for_synthesis(self) -> tuple[Rewrite, ...]:
        is_speecht5 = describes_speecht5(self._folder.config)
        if is_npu(self._device) and is_speecht5:
            raise SetupError("SpeechT5 cannot run on an NPU, as its shapes are not fixed. Use a CPU or a GPU.")
        if not is_npu(self._device) and not self._properties.keys() & ARITHMETIC:
            self._properties["INFERENCE_PRECISION_HINT"] = "f32"
            self._choose("Arithmetic", "f32", "16 bits distort the voice")
        if self._device != "CPU" or is_speecht5:
            return ()
        if "CPU_RUNTIME_CACHE_CAPACITY" not in self._properties:
            self._properties["CPU_RUNTIME_CACHE_CAPACITY"] = "0"
            self._choose("Kernel cache", "none", "it grows by megabytes with each new length, and saves no time")
        self._choose("Graph", f"a copy, {snake.REWRITE.name}", snake.REWRITE.purpose)
        return (snake.REWRITE,)
