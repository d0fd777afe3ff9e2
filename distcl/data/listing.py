"""Lists the files below a folder or inside a `.zip`, and counts what is left out."""

import io
import os
import zipfile
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Protocol

from distcl.common import memory
from distcl.errors import DistclError, InputError

Parts = tuple[str, ...]

SYSTEM_NAMES = {"__macosx", "@eadir", "$recycle.bin", "system volume information", "thumbs.db", "desktop.ini"}


class Elsewhere(Protocol):
    """A file's content inside an archive or an object store."""

    @property
    def size(self) -> int: ...

    def open(self) -> IO[bytes]: ...


@dataclass(frozen=True, slots=True)
class Member:
    archive: zipfile.ZipFile
    info: zipfile.ZipInfo

    @property
    def size(self) -> int:
        return self.info.file_size

    def open(self) -> IO[bytes]:
        memory.require(self.size, self.info.filename, "it is too large to read; unpack the archive")
        return io.BytesIO(self.archive.read(self.info))


@dataclass(frozen=True, eq=False, slots=True)
class File:
    parts: Parts
    """Its folders and its name, below the top of the listing."""
    path: str
    elsewhere: Elsewhere | None = None
    """Unless it is on a disk."""

    @property
    def name(self) -> str:
        return "/".join(self.parts)

    @property
    def suffix(self) -> str:
        return os.path.splitext(self.parts[-1])[1].lower()  # noqa: PTH122 (a Path for each file is slow)

    def open(self) -> IO[bytes]:
        if self.elsewhere is None:
            return open(self.path, "rb")  # noqa: PTH123
        with self._blamed():
            return self.elsewhere.open()

    def read(self) -> bytes:
        with self._blamed():
            size = self.elsewhere.size if self.elsewhere else os.stat(self.path).st_size  # noqa: PTH116
            memory.require(size, self.path, "it is too large to read")
            with self.open() as stream:
                return stream.read()

    @contextmanager
    def _blamed(self) -> Iterator[None]:
        try:
            yield
        except DistclError:
            raise
        except Exception as error:  # each of an archive's compressions has its own, and so has a password
            raise InputError(f"cannot read {self.path}: {getattr(error, 'strerror', None) or error}") from None


@dataclass
class Listing:
    path: str
    files: list[File] = field(default_factory=list)
    """Sorted by name."""
    empty: list[Parts] = field(default_factory=list)
    """Folders with nothing in them."""
    left_out: Counter[str] = field(default_factory=Counter)
    beside: Callable[[], "Listing"] | None = None
    """If it is of one file alone: lists that file's folder."""


def list_path(path: Path) -> Listing:
    if path.is_dir():
        return list_folder(path)
    return Listing(str(path), [File((path.name,), str(path))], beside=lambda: list_folder(path.parent))


def list_folder(root: Path) -> Listing:
    """Linked folders are followed, but no folder is listed twice, and none that holds the link itself."""
    listing, seen = Listing(str(root)), {str(each) for each in root.resolve().parents}
    waiting: deque[tuple[Parts, str]] = deque([((), str(root))])
    while waiting:
        parts, path = waiting.popleft()
        real = os.path.realpath(path)
        if real in seen:
            listing.left_out["links to a folder that is read already"] += 1
            continue
        seen.add(real)
        try:
            with os.scandir(path) as scan:
                entries = sorted(scan, key=lambda entry: entry.name, reverse=True)
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from None
        names = {entry.name for entry in entries}
        if parts and is_run_folder(names):
            listing.left_out["run folders"] += 1
            continue
        visible = [entry for entry in entries if not is_hidden(entry.name)]
        listing.left_out["hidden files and folders"] += len(entries) - len(visible)
        if parts and not visible:
            listing.empty.append(parts)
        for entry in visible:
            below = (*parts, entry.name)
            if entry.is_symlink() and os.path.isdir(entry.path):  # noqa: PTH112
                if Path(entry.path).resolve() in Path(real).parents:
                    listing.left_out["links to a folder that is read already"] += 1
                else:
                    waiting.append((below, entry.path))  # last, so that a folder is known by its real name
            elif entry.is_dir(follow_symlinks=False):
                waiting.appendleft((below, entry.path))
            elif entry.is_symlink() or entry.is_file():
                listing.files.append(File(below, entry.path))
            else:
                listing.left_out["special files"] += 1
    listing.files.sort(key=lambda file: file.parts)
    return listing


def list_archive(file: File) -> Listing:
    path = file.path
    listing = Listing(path)
    try:
        archive = zipfile.ZipFile(file.elsewhere.open() if file.elsewhere else path, metadata_encoding="utf-8")
    except UnicodeDecodeError:
        raise InputError(f"the names in {path} are not in UTF-8: unpack it, and give the folder") from None
    except (OSError, zipfile.BadZipFile, NotImplementedError) as error:
        raise InputError(f"{path} is cut off or not a .zip: {error}") from None
    folders = set()
    for info in archive.infolist():
        parts = split_path(info.filename)
        is_folder = info.filename.endswith(("/", "\\"))
        if any(map(is_hidden, parts)):
            listing.left_out["hidden files and folders"] += 0 if is_folder else 1
        elif is_folder:
            folders.add(parts)
        elif parts:
            listing.files.append(File(parts, f"{path}/{'/'.join(parts)}", Member(archive, info)))
    listing.files.sort(key=lambda file: file.parts)
    filled = {parts[:depth] for parts in [*folders, *(f.parts for f in listing.files)] for depth in range(len(parts))}
    listing.empty = sorted(folders - filled - {()})
    return listing


def split_path(path: str) -> Parts:
    """Windows writes backslashes."""
    return tuple(part for part in path.replace("\\", "/").split("/") if part not in ("", "."))


def shared_depth(files: Iterable[File]) -> int:
    """How many folders, from the top down, hold all of these files."""
    return len(os.path.commonprefix(list({file.parts[:-1] for file in files})))  # noqa: RUF071 (of tuples)


def kinds_of(files: Iterable[File]) -> Counter[str]:
    return Counter(f"{file.suffix} files" if file.suffix else "files without a suffix" for file in files)


def describe(left_out: Counter[str]) -> str:
    return ", ".join(f"{kind}: {count:,}" for kind, count in left_out.most_common() if count) or "nothing"


def is_run_folder(names: set[str]) -> bool:
    return "sweep.json" in names or {"checkpoints", "config.yaml"} <= names


def is_hidden(name: str) -> bool:
    return name.startswith((".", "~$")) or name.lower() in SYSTEM_NAMES
