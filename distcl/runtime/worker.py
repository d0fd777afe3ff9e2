"""What runs on a worker: it keeps units, and calls their methods."""

import os
import re

import torch

from distcl.common.torch_settings import cudnn_flag
from distcl.errors import DistclError
from distcl.runtime import gpus
from distcl.runtime.requests import Request

KERNEL_CACHES = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "256", "LRU_CACHE_CAPACITY": "64"}
"""oneDNN, and torch's layer over it, each keep 1,024 compiled CPU kernels of up to 1 MB, one for each shape met.
Tasks of unequal sizes keep bringing new shapes. These limits still hold all that a training step needs."""
KEPT_HEAP_BYTES = 62 * 2**20
"""glibc keeps freed memory up to twice the largest block that it has freed, if that was below 32 MiB. A worker frees
such a block at its start; otherwise each step may return its activations' pages to the system, and fault them in."""


class Worker:
    def __init__(self, device: torch.device, cpus: int) -> None:
        self.device, self.cpus = device, cpus
        self.units: dict[int, object] = {}
        for name, capacity in KERNEL_CACHES.items():
            os.environ.setdefault(name, capacity)  # read when the first kernel is compiled
        torch.empty(KEPT_HEAP_BYTES // 2, dtype=torch.uint8)

    def describe(self) -> str:
        device = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else "CPU"
        return f"{device}, pid {os.getpid()}" + (f", {self.cpus} threads" if self.cpus > 1 else "")

    def run(self, request: Request) -> object:
        try:
            # Without these, a run that resumes on a GPU drifts from the uninterrupted one. On autograd's own thread,
            # a gradient penalty's terms are summed in an order that depends on earlier work.
            with cudnn_flag("deterministic", True), torch.autograd.set_multithreading_enabled(False):
                return self._run(request)
        except (MemoryError, RuntimeError) as error:
            gpus.raise_if_faulty(error)
            if not _is_failed_allocation(error):
                raise
            where = "GPU memory" if isinstance(error, torch.OutOfMemoryError) else "memory"
            amount = re.search(r"allocate ([\d.]+ \w+)", str(error))
            asked = f" when it asked for {amount[1]}" if amount else ""
            raise DistclError(
                f"a worker ran out of {where}{asked}: lower the method's batch size or widths, or data.image_size"
            ) from None

    def _run(self, request: Request) -> object:
        if torch.get_num_threads() != self.cpus:
            torch.set_num_threads(self.cpus)
        for unit in request.forget:
            del self.units[unit]
        if request.recipe:
            self.units[request.unit] = request.recipe.build(self.device)
        for call in request.invocations:
            result = getattr(self.units[request.unit], call.method)(*call.arguments, **call.keywords)
        return result


def _is_failed_allocation(error: Exception) -> bool:
    """On a CPU, torch raises a plain RuntimeError."""
    on_cpu = "DefaultCPUAllocator" in str(error) or "bad_alloc" in str(error)
    return on_cpu or isinstance(error, MemoryError | torch.OutOfMemoryError)
