"""Using PyTorch's CUDA build without NVIDIA's libraries, for an index that has no other build for Linux.

That build depends on 3.5 GB of them. It calls three small ones when it is imported, and the others only for a tensor on
a GPU. The dynamic linker still wants a file of each name, but with lazy binding it looks for no function in it. So an
empty library stands in for each.
"""

import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from packaging.requirements import Requirement

_FOR_GPUS = re.compile(r"(nvidia|cuda)[-_].*|triton", re.IGNORECASE)
_CALLED_ON_IMPORT = re.compile(r"cudart|cuda.runtime|cupti|nvshmem")
_MISSING_LIBRARY = re.compile(r"ImportError: (lib(?:cu|nv|nccl)\w*\.so[.\d]*): ")

# Python runs a sitecustomize.py on its path at every start.
_START = """\
import os, sys
sys.setdlopenflags(os.RTLD_LAZY)
os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
"""


def needed(requirements: Iterable[Requirement]) -> Iterator[Requirement]:
    """Those of PyTorch's requirements that a conversion on the CPU cannot do without."""
    for requirement in requirements:
        if not _FOR_GPUS.fullmatch(requirement.name) or _CALLED_ON_IMPORT.search(requirement.name):
            yield requirement
        elif parts := set(filter(_CALLED_ON_IMPORT.search, requirement.extras)):  # of cuda-toolkit
            requirement.extras = parts
            yield requirement


def stand_in(packages: Path, import_error: str) -> bool:
    """For the library that the error misses. False if it has another cause."""
    libraries, missing = packages / "torch/lib", _MISSING_LIBRARY.match(import_error)
    if not missing or (libraries / missing[1]).exists():
        return False
    shutil.copyfile(libraries / "libtorch_global_deps.so", libraries / missing[1])  # PyTorch's own empty library
    (packages / "sitecustomize.py").write_text(_START, encoding="ascii")
    return True
