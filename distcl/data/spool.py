"""Keeps encoded images that cannot be read one by one where they are: in memory if they are few, else on disk."""

import os
import tempfile
import threading
import weakref
from dataclasses import dataclass

from distcl.errors import DistclError

IN_MEMORY_BYTES = 2**27


class Spool:
    """Its file has no name, so it goes with the process."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(IN_MEMORY_BYTES)  # noqa: SIM115
        self._lock = threading.Lock()
        weakref.finalize(self, self._file.close)

    def add(self, content: bytes) -> "Spooled":
        try:
            with self._lock:
                start = self._file.seek(0, os.SEEK_END)
                self._file.write(content)
        except OSError as error:
            where = tempfile.gettempdir()
            raise DistclError(f"cannot keep the encoded images in {where} ({error.strerror}): set TMPDIR") from None
        return Spooled(self, start, len(content))

    def read(self, start: int, size: int) -> bytes:
        with self._lock:
            self._file.seek(start)
            return self._file.read(size)


@dataclass(frozen=True, slots=True)
class Spooled:
    spool: Spool
    start: int
    size: int

    def read(self) -> bytes:
        return self.spool.read(self.start, self.size)
