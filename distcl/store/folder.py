"""A run's folder, through `pyarrow.fs`."""

import itertools
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from pyarrow import fs

from distcl.config import Config, Overrides, load_config
from distcl.errors import DistclError, InputError


class RunFolder:
    def __init__(self, location: str | os.PathLike[str]) -> None:
        if "://" in os.fspath(location):
            raise InputError(f"{location}: a run folder must be a local path")
        self.location = Path(location).expanduser()
        self.files, self.root = fs.LocalFileSystem(), self.location.absolute().as_posix()

    @classmethod
    def unused(cls, name: str) -> "RunFolder":
        """`runs/NAME`, or else `runs/NAME-2` and so on."""
        paths = (Path("runs", name if number == 1 else f"{name}-{number}") for number in itertools.count(1))
        return cls(next(path for path in paths if not path.exists()))

    def config(self, overrides: Overrides = ()) -> Config:
        if not self.has("config.yaml") or not self.has("checkpoints"):
            reason = "it lacks config.yaml or checkpoints/" if self.has("") else "it does not exist"
            raise InputError(f"{self.location} is not a run folder: {reason}")
        return load_config(f"{self.root}/config.yaml", overrides)

    @contextmanager
    def creating(self, config: Config) -> Iterator[None]:
        """Starts a run here. Bad input found before its first checkpoint leaves nothing behind."""
        self._refuse_contents()
        existed = self.has("")
        try:
            self.files.create_dir(f"{self.root}/checkpoints")
        except OSError as error:
            raise InputError(f"cannot create {self.location}: {error}") from None
        with self.locked():
            self._refuse_contents()  # another run may have come and gone meanwhile
            self.write("config.yaml", config.to_yaml().encode())
            try:
                yield
            except InputError:
                if self.list("checkpoints") == ["lock"]:
                    shutil.rmtree(self.location / "checkpoints")
                    self.delete("config.yaml")
                    (self.location / "log.txt").unlink(missing_ok=True)
                    if not existed:
                        self.location.rmdir()
                raise

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The system frees the lock when its process dies."""
        try:
            lock = FileLock(self.location / "checkpoints" / "lock").acquire(blocking=False)
        except Timeout:
            raise InputError(f"another process is writing to {self.location}") from None
        with lock:
            yield

    def has(self, name: str) -> bool:
        return self.files.get_file_info(f"{self.root}/{name}".rstrip("/")).type != fs.FileType.NotFound

    def list(self, name: str) -> list[str]:
        found = self.files.get_file_info(fs.FileSelector(f"{self.root}/{name}", allow_not_found=True))
        return sorted(info.base_name for info in found)

    def read(self, name: str) -> bytes:
        with self.files.open_input_stream(f"{self.root}/{name}", compression=None) as stream:
            return stream.read()

    def write(self, name: str, content: bytes) -> None:
        """The file appears whole or not at all."""
        path = f"{self.root}/{name}"
        try:
            with Path(f"{path}.partial").open("wb") as stream:
                stream.write(content)
                stream.flush()
                os.fsync(stream.fileno())
            self.files.move(f"{path}.partial", path)
        except OSError as error:
            raise DistclError(f"cannot write {self.location / name}: {error}") from None

    def write_json(self, name: str, value: Any) -> None:
        self.write(name, json.dumps(value, indent=2, ensure_ascii=False).encode() + b"\n")

    def delete(self, name: str) -> None:
        self.files.delete_file(f"{self.root}/{name}")

    def _refuse_contents(self) -> None:
        if self.location.is_file():
            raise InputError(f"{self.location} is a file, not a folder")
        if self.location.is_dir() and self.has("config.yaml") and self.has("checkpoints"):
            raise InputError(f"{self.location} already holds a run: choose another --out, or use `distcl resume`")
        # A run killed as it started leaves only these.
        contents = {*self.list(""), *self.list("checkpoints")} if self.location.is_dir() else set()
        if contents - {"checkpoints", "lock", "config.yaml.partial"}:
            raise InputError(f"{self.location} is not empty: choose another --out")
