"""SIGTERM, which Slurm and Kubernetes send, stops a run as Ctrl-C does."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


def interrupt(number: int, frame: object) -> None:
    """A handler. Later signals are ignored, so that they cannot cut the last checkpoint short."""
    for each in (signal.SIGINT, signal.SIGTERM):
        if signal.getsignal(each) is interrupt:
            signal.signal(each, signal.SIG_IGN)
    raise KeyboardInterrupt


def interrupt_on_signals() -> None:
    """For a process that is distcl's own."""
    for each in (signal.SIGINT, signal.SIGTERM):
        signal.signal(each, interrupt)


@contextmanager
def interrupting_on_sigterm() -> Iterator[None]:
    """Unless the calling program handles it itself."""
    with keeping_sigterm():
        if _on_main_thread() and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
            signal.signal(signal.SIGTERM, interrupt)
        yield


@contextmanager
def keeping_sigterm() -> Iterator[None]:
    """Puts the handler back after the block. Ray installs one of its own, which aborts the process."""
    before = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if _on_main_thread() and before is not None:
            signal.signal(signal.SIGTERM, before)


@contextmanager
def holding_back_sigterm() -> Iterator[None]:
    """A process that is started in the block never gets it."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
