"""A worker process: load one model, then step it until the server lets go."""

import ctypes
import mmap
import re
import sys
from multiprocessing.connection import Connection
from pathlib import Path

from ovms_py.engine.link import Link, cause
from ovms_py.engine.protocol import Load, LoadFailure

# Read-only and shared, so a page that is still needed comes back from the file, or from the system's cache of it.
_MAPPED_WEIGHTS = re.compile(rb"^(\w+)-(\w+) r--s .*/openvino_\w*model\.bin$", re.MULTILINE)


def main(connection: Connection) -> None:
    load: Load = connection.recv()
    try:
        # Imported here, because the server imports this module and has no use for OpenVINO's memory.
        from ovms_py.engine.genai.loading import load_backend

        backend = load_backend(load)
    except Exception as error:
        connection.send(LoadFailure(cause(error)))
        return
    release_mapped_weights()
    connection.send(backend.limits)
    backend.serve(Link(connection))


def release_mapped_weights() -> None:
    """Keep the weights in memory once. OpenVINO maps their file and repacks them, and the pages that it read stay.

    Call it only while no model is loading or being freed: an address could come to hold something else.
    """
    if sys.platform == "linux":
        for first, last in _MAPPED_WEIGHTS.findall(Path("/proc/self/maps").read_bytes()):
            start, end = int(first, 16), int(last, 16)
            ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)
