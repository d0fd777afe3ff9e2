"""One worker inside the driver's process, without Ray."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from distcl.runtime.worker import Request, Worker


@contextmanager
def threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


class InlineBackend:
    def __init__(self, device: torch.device, cpus: int = 1) -> None:
        self.workers = [0]
        self.worker = Worker(device, cpus)
        self.requests: list[Request] = []

    def share(self, value: Any) -> Any:
        return value

    def send(self, worker: int, request: Request) -> None:
        self.requests.append(request)

    def receive(self) -> list[tuple[int, Any]]:
        gpus = [self.worker.device] if self.worker.device.type == "cuda" else []
        with threads(self.worker.cpus), torch.random.fork_rng(gpus):  # the caller's random streams are theirs
            return [(0, self.worker.run(self.requests.pop()))]

    def close(self) -> None:
        self.worker.units.clear()
