"""A folder on a disk or in an object store, through `pyarrow.fs`."""

import json
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock, Timeout
from pyarrow import fs

from distcl.common.addresses import above, below, is_remote, open_store, patiently
from distcl.errors import DistclError, InputError, refuse_non_utf8
from distcl.store.disk import has_locks, make_folder, write_whole
from distcl.store.lease import Lease

Location = str | os.PathLike[str]
R = TypeVar("R")

LOCK_SECONDS = 1
"""A writer that has just been killed may hold its lock for a moment."""


class Folder:
    lock_name = "lock"
    cache_name = "shared cache"
    """Holds what the workers have found in each image. No run of a sweep can have this name."""

    def __init__(self, location: Location) -> None:
        self.remote = is_remote(location)
        self.location = os.fspath(location) if self.remote else str(Path(location).expanduser())
        self._lease: Lease | None = None
        self._log: Path | None = None
        if not self.remote:
            self.files, self.root = fs.LocalFileSystem(), Path(self.location).absolute().as_posix()
            refuse_non_utf8(self.root)
            return
        self.files, self.root = open_store(self.location)

    @property
    def address(self) -> str:
        """The location, as any process can open it."""
        return self.location if self.remote else self.root

    def child(self, name: str) -> str:
        return below(self.location, name) if self.remote else str(Path(self.location, name))

    def enclosing_sweep(self) -> "Folder | None":
        with suppress(InputError, OSError):  # the folder above may be closed to this user
            parent = Folder(above(self.location) if self.remote else Path(self.root).parent)
            return parent if parent.has("sweep.json") else None
        return None

    def has(self, name: str) -> bool:
        return self._kind(name) != fs.FileType.NotFound

    def list(self, name: str) -> list[str]:
        found = self._ask(lambda: self.files.get_file_info(fs.FileSelector(self._path(name), allow_not_found=True)))
        return sorted(info.base_name for info in found)

    def read(self, name: str) -> bytes:
        def download() -> bytes:
            with self.files.open_input_stream(self._path(name), compression=None) as stream:
                return stream.read()

        return self._ask(download)

    def read_json(self, name: str) -> Any:
        try:
            return json.loads(self.read(name))
        except (ValueError, RecursionError) as error:
            raise InputError(f"{self.child(name)} is damaged: {error}") from None

    def write(self, name: str, content: bytes) -> None:
        """The file appears whole or not at all."""
        try:
            self._put(name, content)
        except OSError as error:
            raise DistclError(f"cannot write {self.child(name)}: {error.strerror or error}") from None

    def write_json(self, name: str, value: Mapping[str, Any]) -> None:
        """A line for each key. Indenting each number too would make a large summary slow, and several times larger."""
        lines = (f"  {json.dumps(key)}: {json.dumps(each, ensure_ascii=False)}" for key, each in value.items())
        self.write(name, ("{\n" + ",\n".join(lines) + "\n}\n").encode())

    def delete(self, name: str) -> None:
        def remove() -> None:
            self._check_lease()
            kind = self.files.get_file_info(self._path(name)).type
            if kind == fs.FileType.Directory:
                self.files.delete_dir(self._path(name))
            elif kind != fs.FileType.NotFound:
                self.files.delete_file(self._path(name))

        self._ask(remove)

    def make(self, name: str) -> None:
        """An object store needs no folders, and making one would take a permission on the whole bucket."""
        if self._kind("") == fs.FileType.File:
            raise InputError(f"{self.location} is a file, not a folder")
        try:
            if not self.remote:
                make_folder(Path(self._path(name)))
        except OSError as error:
            raise InputError(f"cannot create {self.location}: {error.strerror or error}") from None

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Admits one writer. A dead one's lock is freed by the system or, where there are no locks, runs out."""
        if self.remote or not has_locks(Path(self.root)):
            lease = Lease(
                self.location, lambda: self.read(self.lock_name) if self.has(self.lock_name) else b"", self._beat
            )
            try:
                lease.acquire()
            except OSError as error:
                raise InputError(f"cannot write to {self.location}: {error}") from None
            self._lease = lease
            try:
                yield
            finally:
                lease.release()
                self._lease = None
            return
        try:
            lock = FileLock(self._path(self.lock_name)).acquire(timeout=LOCK_SECONDS)
        except Timeout:
            raise InputError(f"another process is writing to {self.location}") from None
        except OSError as error:
            raise InputError(f"cannot write to {self.location} ({error.strerror}): copy it to where you can") from None
        with lock:
            yield

    @contextmanager
    def log_file(self) -> Iterator[Path]:
        """A file to append to. Objects cannot grow, so an object store gets a copy with each beat of the lease."""
        if not self.remote:
            yield Path(self._path("log.txt"))
            return
        with tempfile.TemporaryDirectory() as scratch:
            log = Path(scratch, "log.txt")
            log.write_bytes(self.read("log.txt") if self.has("log.txt") else b"")
            self._log = log
            try:
                yield log
            finally:
                self._log = None
                with suppress(DistclError):
                    self.write("log.txt", log.read_bytes())

    def _beat(self, content: bytes) -> None:
        self._put(self.lock_name, content)
        if log := self._log:
            self._put("log.txt", log.read_bytes())

    def _path(self, name: str) -> str:
        return f"{self.root}/{name}" if name else self.root

    def _check_lease(self) -> None:
        """Before each attempt at a change, since another writer may have taken over during an outage."""
        if self._lease:
            self._lease.check()

    def _kind(self, name: str) -> fs.FileType:
        return self._ask(lambda: self.files.get_file_info(self._path(name)).type)

    def _ask(self, request: Callable[[], R]) -> R:
        return patiently(self.location, request) if self.remote else request()

    def _put(self, name: str, content: bytes) -> None:
        def upload() -> None:
            self._check_lease()
            with self.files.open_output_stream(self._path(name), compression=None) as stream:
                stream.write(content)

        if self.remote:
            self._ask(upload)
        else:
            self._check_lease()
            write_whole(Path(self._path(name)), content)
