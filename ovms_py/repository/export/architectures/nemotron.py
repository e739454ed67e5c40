"""Nemotron-H, Nano v2 and Nemotron 3, as NVIDIA's own code computes them, but without that code and its CUDA kernels.

optimum's export floors Mamba's time step at `time_step_min`, which is meant only for initialising a model. Its bounds
are `time_step_limit`, and those of the published models bound nothing.
"""

from typing import Any

from ovms_py.repository.export.architectures.adapter import Adapter, Config


def _register() -> None:
    from optimum.exporters.openvino import model_configs, model_patcher

    from ovms_py.repository.export.architectures.experts import SparseExperts

    class Patcher(SparseExperts, model_patcher.NemotronHModelPatcher):  # type: ignore[misc]
        def __enter__(self) -> Any:
            self._mamba_time_step_limit = tuple(self._model.config.time_step_limit)
            self._mamba_clamp_single_token = True
            return super().__enter__()

    @model_configs.register_in_tasks_manager("nemotron_h", "text-generation", "text-generation-with-past")
    class Export(model_configs.NemotronHOpenVINOConfig):  # type: ignore[misc]
        _MODEL_PATCHER = Patcher


def _without_remote_code(config: Config) -> Config:
    return {key: value for key, value in config.items() if key != "auto_map"}


ADAPTER = Adapter(lambda config: config.get("model_type") == "nemotron_h", _without_remote_code, register=_register)
