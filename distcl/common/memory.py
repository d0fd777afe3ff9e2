"""The memory that this process can really have, so that a job too large for it is refused before it allocates."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

import psutil

from distcl.errors import InputError

MEMBERSHIP = Path("/proc/self/cgroup")
CGROUPS = Path("/sys/fs/cgroup")
CGROUP_FILES = {
    # By controller (version 2 names none): its limit, its usage, and the lines of memory.stat that count cached files.
    "": ("memory.max", "memory.current", ("active_file", "inactive_file")),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
}
ALWAYS_FITS = 2**26


def available() -> int:
    """Bytes that are free on the machine, and within the limits of a container or a Slurm job."""
    return max(0, min([psutil.virtual_memory().available, *_room_in_cgroups()]))


def require(size: int, what: str, remedy: str) -> None:
    """Refuses a job in which `what` would take `size` bytes."""
    if size > ALWAYS_FITS and size > (free := available()):
        raise InputError(f"{what} would take {_gib(size)} of memory, but {_gib(free)} is available: {remedy}")


@contextmanager
def without_garbage_collection() -> Iterator[None]:
    """For importing torch, above all: a fifth of that time would go on collections that find nothing."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def _room_in_cgroups() -> Iterator[int]:
    """What is left under each limit, from this process's group up to the root. Cached files count as free."""
    for line in MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else ():
        _, controller, path = line.split(":", 2)
        if controller not in CGROUP_FILES:
            continue
        limit, usage, caches = CGROUP_FILES[controller]
        own = PurePosixPath(path.lstrip("/"))
        for group in (CGROUPS / controller / each for each in (own, *own.parents)):
            with suppress(OSError, ValueError):  # a group that is hidden from here, or whose limit is "max"
                statistics = dict(row.split() for row in (group / "memory.stat").read_text().splitlines())
                cached = sum(int(statistics.get(name, 0)) for name in caches)
                yield int((group / limit).read_text()) - int((group / usage).read_text()) + cached


def _gib(size: int) -> str:
    return f"{min(size, 2**200) / 2**30:,.1f} GiB"
