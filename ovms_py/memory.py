"""The memory that this process may use, and how the server divides it among its models' KV caches."""

import ctypes
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

GIGABYTE = 2**30
WORKER_BYTES = 200 * 2**20  # what a worker process takes beside its weights and its KV cache

_OWN_CGROUPS, _CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# By controller, which cgroup v2 leaves unnamed: its files of limits, and its counters of what cannot be paged out.
_CGROUP_FILES = {
    "": (("memory.max", "memory.high"), ("anon", "shmem")),
    "memory": (("memory.limit_in_bytes",), ("total_rss", "total_shmem")),
}


@dataclass(frozen=True)
class Memory:
    """In bytes."""

    total: int
    free: int


def host_memory() -> Memory:
    """The machine's, within the limits of a container or a systemd unit, which psutil does not see."""
    machine = psutil.virtual_memory()
    bounds = [Memory(machine.total, machine.available), *_cgroup_limits()]
    return Memory(min(bound.total for bound in bounds), max(0, min(bound.free for bound in bounds)))


def release_freed_memory() -> None:
    """glibc keeps freed blocks of up to 32 MB for reuse. Windows returns large ones itself."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def _cgroup_limits() -> Iterator[Memory]:
    """A limit on this process's cgroup, or on any above it, binds."""
    memberships = _OWN_CGROUPS.read_text(encoding="utf-8").splitlines() if _OWN_CGROUPS.exists() else []
    for _, controller, own in (line.split(":", 2) for line in memberships):
        limits, counters = _CGROUP_FILES.get(controller, ((), ()))
        for group in (Path(own), *Path(own).parents):
            folder = _CGROUP_ROOT / controller / group.relative_to("/")
            for name in limits:
                with suppress(OSError, ValueError):  # the file says "max" where there is no limit
                    limit = int((folder / name).read_text(encoding="ascii"))
                    used = dict(map(str.split, (folder / "memory.stat").read_text(encoding="ascii").splitlines()))
                    yield Memory(limit, limit - sum(int(used.get(counter, 0)) for counter in counters))


@dataclass(frozen=True)
class Claim:
    """What one model takes of the budget, in bytes."""

    fixed: int  # its weights and working memory, and its KV cache once that has a size
    needs_cache: bool  # whether its KV cache is still to be sized
    on_host: bool = True
    on_gpu: bool = False  # on a discrete one. Both are true until the model's device is known
    is_certain: bool = True  # false for a model that only a request would load


@dataclass(frozen=True)
class MemoryShare:
    """What a worker needs to know to size its KV cache."""

    host_bytes: int  # for all models together
    others: Sequence[Claim] = ()

    def cache_bytes(self, weights: float, gpu_bytes: int | None = None) -> float:
        """What the weights leave is split evenly among the caches still to be sized, with one more part to spare.

        The spare part covers activations, and the second copy of a model's weights while it reloads. `gpu_bytes` is
        the memory of the discrete GPU that the model runs on.
        """
        worker = WORKER_BYTES if gpu_bytes is None else 0
        room, parts = (gpu_bytes or self.host_bytes) - worker - weights, 2
        neighbours = [claim for claim in self.others if (claim.on_gpu if gpu_bytes else claim.on_host)]
        for claim in sorted(neighbours, key=lambda claim: not claim.is_certain):
            if claim.is_certain or claim.fixed + worker < room:
                room, parts = room - claim.fixed - worker, parts + claim.needs_cache
        return max(0, room) / parts
