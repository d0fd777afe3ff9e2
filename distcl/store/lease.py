"""One writer for a folder where there are no locks, as in an object store: the writer keeps rewriting a file."""

import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from itertools import count

from distcl.errors import DistclError, InputError

BEAT_SECONDS = 3.0
MISSED_BEATS = 4


class Lease:
    def __init__(self, name: str, read: Callable[[], bytes], write: Callable[[bytes], None]) -> None:
        """`read` gives the file's content, which is empty if the folder is free."""
        self.name, self.read, self.write = name, read, write
        self.owner = uuid.uuid4().hex.encode()
        self._released = threading.Event()
        self._beating = threading.Thread(target=self._beat, daemon=True)

    def acquire(self) -> None:
        """Takes over from a writer that has stopped beating."""
        before = self.read()
        for _ in range(MISSED_BEATS if before else 0):
            time.sleep(BEAT_SECONDS)
            if self.read() != before:
                raise InputError(f"another process is writing to {self.name}")
        self.write(self.owner)
        time.sleep(BEAT_SECONDS / 3)  # of two that came at once, the later write wins
        if not self.held():
            raise InputError(f"another process is writing to {self.name}")
        self._beating.start()

    def held(self) -> bool:
        return self.read().startswith(self.owner)

    def check(self) -> None:
        if not self.held():
            raise DistclError(f"another process has taken over {self.name}")

    def release(self) -> None:
        self._released.set()
        self._beating.join()
        with suppress(OSError, DistclError):
            if self.held():
                self.write(b"")

    def _beat(self) -> None:
        for beat in count():
            if self._released.wait(BEAT_SECONDS):
                return
            with suppress(OSError, DistclError):  # the next real write reports it
                if self.held():
                    self.write(b"%s %d" % (self.owner, beat))
