"""Writes to a local disk that survive a kill, a full disk and a power cut."""

import errno
import os
import shutil
import tempfile
from pathlib import Path

PARTIAL = ".partial"


def write_whole(path: Path, content: bytes) -> None:
    """The file has its new content or its old one, never a part."""
    partial = path.with_name(path.name[:60] + PARTIAL)
    try:
        partial.unlink(missing_ok=True)
        with partial.open("xb") as file:
            if path.exists():
                shutil.copymode(path, partial)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    sync_folder(path.parent)


def make_folder(path: Path) -> None:
    for folder in reversed([each for each in (path, *path.parents) if not each.is_dir()]):
        folder.mkdir(exist_ok=True)
        sync_folder(folder.parent)


def has_locks(folder: Path) -> bool:
    """Some Lustre and NFS mounts have none."""
    if os.name != "posix":
        return True
    import fcntl

    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
    except OSError as error:
        return error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
    return True


def sync_folder(path: Path) -> None:
    """A new name is only in memory until its folder is synced too."""
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
