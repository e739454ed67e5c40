"""GLM-4.5 to 4.7, which export as Llama does but for their experts, and GLM-4.7-Flash with its latent attention.

No architecture that optimum lists has their router beside their attention, so they cannot be renamed to one.
Their extra layer for draft tokens is left out, and Flash caches whole keys and values, not its smaller latent ones.
"""

from ovms_py.repository.export.architectures.adapter import Adapter

_TASKS = ("text-generation", "text-generation-with-past")


def _register() -> None:
    from optimum.exporters.openvino import input_generators, model_configs, model_patcher

    from ovms_py.repository.export.architectures.experts import SparseExperts

    class Patcher(SparseExperts, model_patcher.OVDecoderModelPatcher):  # type: ignore[misc]
        pass

    @model_configs.register_in_tasks_manager("glm4_moe", *_TASKS)
    class Export(model_configs.LlamaOpenVINOConfig):  # type: ignore[misc]
        _MODEL_PATCHER = Patcher

    @model_configs.register_in_tasks_manager("glm4_moe_lite", *_TASKS)
    class FlashExport(Export):
        # Its keys and values have widths of their own, as MiniCPM3's have.
        DUMMY_PKV_GENERATOR_CLASS = input_generators.OVMiniCPM3DummyPastKeyValuesGenerator
        DUMMY_INPUT_GENERATOR_CLASSES = (model_configs.DummyTextInputGenerator, DUMMY_PKV_GENERATOR_CLASS)


ADAPTER = Adapter(lambda config: config.get("model_type") in ("glm4_moe", "glm4_moe_lite"), dict, register=_register)
