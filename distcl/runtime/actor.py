"""A worker inside a Ray actor."""

from contextlib import suppress
from functools import cache
from typing import NamedTuple

import ray
import torch
from ray.actor import ActorHandle
from ray.exceptions import NodeDiedError, ObjectLostError, OutOfMemoryError, RayActorError

from distcl.runtime import gpus
from distcl.runtime.packing import Message, Unpacker
from distcl.runtime.worker import Worker

LOSSES = (RayActorError, NodeDiedError, ObjectLostError, OutOfMemoryError)


class Fault(NamedTuple):
    """Of a worker's GPU. It is returned, since a relay would pass an error off as its own."""

    place: str
    cause: str


# Never restarted: it would be blank, and the pool would not know.
@ray.remote(max_restarts=0, concurrency_groups={"pulse": 1}, enable_task_events=False)  # type: ignore[call-overload]
class Actor:
    def __init__(self, name: str, cpus: int) -> None:
        self.name, self.worker = name, Worker(torch.device("cuda" if ray.get_gpu_ids() else "cpu"), cpus)
        self.unpacker = Unpacker()
        self.last_number = 0
        self.last_result: object = None

    def describe(self) -> str | Fault:
        try:
            gpus.check(self.worker.device)
        except gpus.GpuFault as error:
            return Fault(self._place(), str(error))
        return f"{self._place()}, {self.worker.describe()}"

    def run(self, message: Message) -> object:
        """A message comes twice if the actor that relayed it is lost, and must take effect once."""
        number, *_ = message
        if number > self.last_number:
            self.last_result = None
            try:
                self.last_result = self.worker.run(self.unpacker.unpack(message))
            except gpus.GpuFault as error:
                self.last_result = Fault(self._place(), str(error))
            self.last_number = number
        return self.last_result

    def relay(self, messages: dict[str, Message]) -> dict[str, object]:
        """Runs its own message, and passes the others to the actors of those names. Lost actors have no result."""
        passed_on: dict[str, ray.ObjectRef[object]] = {}
        for name in messages.keys() - {self.name}:
            with suppress(ValueError):  # there is no such actor any more
                passed_on[name] = _actor_named(name).run.remote(messages[name])
        results = {self.name: self.run(messages[self.name])}
        for name, reference in passed_on.items():
            with suppress(*LOSSES):
                results[name] = ray.get(reference)
        return results

    @ray.method(concurrency_group="pulse")
    def pulse(self) -> None:
        """Answers while `run` is busy, unless the process is frozen or cut off."""

    def _place(self) -> str:
        return f"node {ray.util.get_node_ip_address()}" + "".join(f", GPU {number}" for number in ray.get_gpu_ids())


@cache
def _actor_named(name: str) -> "ActorHandle[Actor]":
    return ray.get_actor(name)
