"""Starts a server: its socket, then Ray, then the replicas."""

import socket
from collections.abc import Callable

from distcl.errors import InputError
from distcl.runtime.connect import connected
from distcl.settings.config import Config
from distcl.store.run_folder import RunFolder


def serve_forever(
    folder: RunFolder, read_config: Callable[[], Config], where: tuple[str, int], most_bytes: float, address: str | None
) -> None:
    config = read_config()
    with _listening(*where) as listener, connected(config.cluster, address, config.method.own_code()) as capacity:
        # Only now, since Ray reads as it is imported whether to keep to loopback.
        from distcl.inference.replica import deployed
        from distcl.inference.server import Server, run_server

        with deployed(config.cluster, capacity) as replicas:
            run_server(Server(folder, read_config, replicas, most_bytes), listener)


def _listening(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise InputError(f"cannot listen on {host}, port {port}: {error}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each answer's body waits 40 ms for an ACK
    return listener
