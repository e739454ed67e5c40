"""A worker process: load one model, then step it until the server lets go."""

import ctypes
import logging
import mmap
import os
import re
import sys
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

import psutil

from ovms_py.engine.link import Link, cause
from ovms_py.engine.process import importing, set_title
from ovms_py.engine.protocol import Failure, Load, LoadFailure

logger = logging.getLogger(__name__)

_NO_JOB = -1
_WEIGHTS = r"openvino_\w*model\.bin"
# Read-only and shared, so a page that is still needed comes back from the file, or from the system's cache of it.
_MAPPED_WEIGHTS = re.compile(rf"^(\w+)-(\w+) r--s .*/{_WEIGHTS}$".encode(), re.MULTILINE)


def main(connection: Connection, heartbeat_seconds: float) -> None:
    try:
        # Imported here, because the server imports this module and has no use for OpenVINO's memory.
        with importing():
            from ovms_py.engine.genai.loading import load_backend

        load: Load = connection.recv()  # only now, so that a spare worker imports while the server does
        set_title(load.settings.name)
        backend = load_backend(load, connection.send)
    except Exception as error:
        connection.send(LoadFailure(cause(error)))
        return
    release_mapped_weights()
    connection.send(backend.limits)
    link = Link(connection, heartbeat_seconds)
    try:
        backend.serve(link)
    except (EOFError, ConnectionError):  # the server has let go
        raise
    except Exception as error:
        logger.exception("The pipeline of %s is broken", load.settings.name)
        link.send((_NO_JOB, Failure(cause(error))))
        os._exit(1)  # freeing the pipeline could hang in a driver that has failed


def release_mapped_weights() -> None:
    """Keep the weights in memory once. OpenVINO maps their file and repacks them, and the pages that it read stay.

    Call it only while no model is loading or being freed: an address could come to hold something else.
    """
    if sys.platform == "linux":
        for first, last in _MAPPED_WEIGHTS.findall(Path("/proc/self/maps").read_bytes()):
            start, end = int(first, 16), int(last, 16)
            ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)
    elif sys.platform == "win32":
        unlock = ctypes.windll.kernel32.VirtualUnlock  # pages that were not locked leave the working set
        with suppress(psutil.Error, OSError):
            for region in psutil.Process().memory_maps(grouped=False):
                if re.fullmatch(_WEIGHTS, Path(region.path).name):
                    unlock(ctypes.c_void_p(int(region.addr, 16)), ctypes.c_size_t(region.rss))  # here, its whole size
