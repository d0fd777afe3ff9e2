"""What runs on a worker: it keeps units, and calls their methods."""

import os
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

Invocation = tuple[str, tuple[Any, ...]]
"""A method's name and its arguments."""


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

    def describe(self) -> str:
        device = "CPU"
        if self.device.type == "cuda":
            device = torch.cuda.get_device_name(self.device) if torch.cuda.is_available() else "no usable CUDA device"
        return f"{device}, pid {os.getpid()}"

    def run(self, request: Request) -> Any:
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
