"""What runs on a worker: it keeps units, and calls their methods."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from distcl.errors import DistclError

Invocation = tuple[str, tuple[Any, ...]]
"""A method's name and its arguments."""

KERNEL_CACHES = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "256", "LRU_CACHE_CAPACITY": "64"}
"""oneDNN, and torch's layer over it, each keep 1,024 compiled CPU kernels of up to 1 MB, one for each shape met.
Tasks of unequal sizes keep bringing new shapes. These limits still hold all that a training step needs."""
KEPT_HEAP_BYTES = 62 * 2**20
"""glibc keeps freed memory up to twice the largest block that it has freed, if that was below 32 MiB. A worker frees
such a block at its start; otherwise each step may return its activations' pages to the system, and fault them in."""


class Request(NamedTuple):
    unit: int
    recipe: tuple[type, tuple[Any, ...]] | None
    """The unit's class and arguments, if this worker has yet to build it."""
    invocations: list[Invocation]
    """The changes that this worker's copy has missed, then the call whose result is wanted."""
    forget: list[int]


class Worker:
    def __init__(self, device: torch.device, cpus: int, fetch: Callable[[Any], Any] = lambda value: value) -> None:
        self.device, self.cpus, self.fetch = device, cpus, fetch
        self.units: dict[int, Any] = {}
        for name, capacity in KERNEL_CACHES.items():
            os.environ.setdefault(name, capacity)  # read when the first kernel is compiled
        torch.empty(KEPT_HEAP_BYTES // 2, dtype=torch.uint8)

    def describe(self) -> str:
        device = "CPU"
        if self.device.type == "cuda":
            device = torch.cuda.get_device_name(self.device) if torch.cuda.is_available() else "no usable CUDA device"
        return f"{device}, pid {os.getpid()}"

    def run(self, request: Request) -> Any:
        try:
            with _repeatable_on_gpus():
                return self._run(request)
        except (MemoryError, RuntimeError) as error:
            if not _is_failed_allocation(error):
                raise
            where = "GPU memory" if isinstance(error, torch.OutOfMemoryError) else "memory"
            amount = re.search(r"allocate ([\d.]+ \w+)", str(error))
            asked = f" when it asked for {amount[1]}" if amount else ""
            raise DistclError(
                f"a worker ran out of {where}{asked}: lower the method's batch size or widths, or data.image_size"
            ) from None

    def _run(self, request: Request) -> Any:
        if torch.get_num_threads() != self.cpus:
            torch.set_num_threads(self.cpus)
        for unit in request.forget:
            del self.units[unit]
        if request.recipe:
            kind, arguments = request.recipe
            self.units[request.unit] = kind(self.device, *map(self.fetch, arguments))
        for method, arguments in request.invocations:
            result = getattr(self.units[request.unit], method)(*map(self.fetch, arguments))
        return result


@contextmanager
def _repeatable_on_gpus() -> Iterator[None]:
    """Or a resumed run would drift from the uninterrupted one as another seed does.

    On autograd's own thread, a gradient penalty's terms are summed in an order that depends on earlier work.
    """
    before, torch.backends.cudnn.deterministic = torch.backends.cudnn.deterministic, True
    try:
        with torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        torch.backends.cudnn.deterministic = before


def _is_failed_allocation(error: Exception) -> bool:
    """On a CPU, torch raises a plain RuntimeError."""
    on_cpu = "DefaultCPUAllocator" in str(error) or "bad_alloc" in str(error)
    return on_cpu or isinstance(error, MemoryError | torch.OutOfMemoryError)
