"""A worker process: load one model, then step it until the server lets go."""

from multiprocessing.connection import Connection
from typing import Protocol

from ovms_py.engine import mapped_weights
from ovms_py.engine.link import Link, cause
from ovms_py.engine.protocol import Limits, LoadFailure
from ovms_py.settings import ModelSettings


class Backend(Protocol):
    limits: Limits

    def serve(self, link: Link) -> None:
        """Run jobs for ever. An exception means that the pipeline is broken: it ends the process."""


def main(connection: Connection, model: ModelSettings, context_length: int | None) -> None:
    try:
        # Imported here, because the server imports this module and has no use for OpenVINO's memory.
        from ovms_py.engine.genai.loading import load

        backend: Backend = load(model, context_length)
    except Exception as error:
        connection.send(LoadFailure(cause(error)))
        return
    mapped_weights.release()
    connection.send(backend.limits)
    backend.serve(Link(connection))
