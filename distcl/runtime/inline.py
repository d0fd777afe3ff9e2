"""One worker inside the driver's process, without Ray."""

import torch

from distcl.common.randomness import gpus_among
from distcl.common.torch_settings import threads
from distcl.errors import DistclError
from distcl.runtime.gpus import GpuFault
from distcl.runtime.requests import Request
from distcl.runtime.worker import Worker


class InlineBackend:
    def __init__(self, device: torch.device, cpus: int = 1) -> None:
        self.workers, self.cpus = [0], cpus
        self.device_here: torch.device | None = device
        self.worker = Worker(device, cpus)
        self.requests: dict[int, Request] = {}

    def send(self, requests: dict[int, Request], together: bool) -> None:
        self.requests = requests

    def receive(self) -> list[tuple[int, object]]:
        gpus = gpus_among(self.worker.device)
        with threads(self.worker.cpus), torch.random.fork_rng(gpus):  # the caller's random streams are theirs
            try:
                return [(0, self.worker.run(self.requests.pop(0)))]
            except GpuFault as error:
                raise DistclError(f"this machine's GPU has failed: {error}") from None

    def describe(self) -> list[str]:
        return [f"working in this process: {self.worker.describe()}"]

    def close(self) -> None:
        self.worker.units.clear()
