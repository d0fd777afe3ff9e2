"""The `distcl` command, but after each SIGUSR2 a worker's next call meets an error that a failing GPU would raise."""

import signal

from distcl.cli import main
from distcl.runtime.ray_backend import ActorBackend
from distcl.runtime.requests import Recipe

due, send = [], ActorBackend.send


def fail(device):
    raise RuntimeError("CUDA error: uncorrectable ECC error encountered")


def send_with_faults(backend, requests, together):
    if due:
        due.pop()
        worker = min(requests)
        requests[worker] = requests[worker]._replace(recipe=Recipe(fail))
    send(backend, requests, together)


ActorBackend.send = send_with_faults
signal.signal(signal.SIGUSR2, lambda *_: due.append(True))
main()
