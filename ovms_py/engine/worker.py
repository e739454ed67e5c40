"""A worker process: load one model, then step it until the server lets go."""

from multiprocessing.connection import Connection
from typing import Protocol

from ovms_py.engine.files import check_model_files
from ovms_py.engine.link import Link, cause
from ovms_py.engine.messages import Limits, LoadFailure
from ovms_py.settings import ModelSettings


class Backend(Protocol):
    limits: Limits

    def serve(self, link: Link) -> None:
        """Run jobs for ever. An exception means that the pipeline is broken: it ends the process."""


def main(connection: Connection, model: ModelSettings, context_length: int | None) -> None:
    try:
        backend = _load(model, context_length)
    except Exception as error:
        connection.send(LoadFailure(cause(error)))
        return
    connection.send(backend.limits)
    backend.serve(Link(connection))


def _load(model: ModelSettings, context_length: int | None) -> Backend:
    # Imported here, because the server imports this module and has no use for OpenVINO's memory.
    from ovms_py.engine import batching, devices, retrieval, stateful, tuning

    check_model_files(model.path, needs_detokenizer=model.task == "text_generation")
    # NPUW_DEVICES has the NPU pipeline run on other devices, so that no NPU need be present.
    is_emulated = model.device == "NPU" and "NPUW_DEVICES" in tuning.properties(model, "NPU")
    device = "NPU" if is_emulated else devices.choose(model.device)
    if model.task != "text_generation":
        return retrieval.Retrieval(model, device, context_length)
    if model.pipeline_type == "LM" or (model.pipeline_type == "AUTO" and devices.is_npu(device)):
        return stateful.Stateful(model, device)
    return batching.Batching(model, device, context_length)
