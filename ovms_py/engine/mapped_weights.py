"""Keep the weights in memory once. OpenVINO maps their file and repacks them, and the pages that it read stay."""

import ctypes
import mmap
import re
import sys
from pathlib import Path

# Read-only and shared, so a page that is still needed comes back from the file, or from the system's cache of it.
_WEIGHTS = re.compile(rb"^(\w+)-(\w+) r--s .*/openvino_\w*model\.bin$", re.MULTILINE)


def release() -> None:
    """Only while no model is loading or being freed: an address could come to hold something else."""
    if sys.platform == "linux":
        for first, last in _WEIGHTS.findall(Path("/proc/self/maps").read_bytes()):
            start, end = int(first, 16), int(last, 16)
            ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)
