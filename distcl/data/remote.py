"""Lists and reads data in an object store."""

import io
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import IO, TYPE_CHECKING

import pyarrow as pa
from pyarrow import fs

from distcl.common.addresses import above, open_store, patiently
from distcl.data.listing import File, Listing, Parts, is_hidden, is_run_folder
from distcl.data.spool import Spool, Spooled
from distcl.errors import InputError

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

DOWNLOADS = 16
"""Objects that are fetched at once."""


@dataclass(slots=True)
class StoredObject:
    address: str
    """Any in its store."""
    store: fs.FileSystem
    path: str
    size: int
    fetched: Spooled | None = None

    def open(self) -> IO[bytes]:
        if self.fetched:
            return io.BytesIO(self.fetched.read())
        if not self.path.lower().endswith(".zip"):
            return io.BufferedReader(_Ranges(self), 2**20)
        copy = tempfile.TemporaryFile()  # noqa: SIM115 (or each member would cost several requests)
        shutil.copyfileobj(_Ranges(self), copy, 2**24)
        return copy


class _Ranges(io.RawIOBase):
    """An object as a file, each read of which outlasts an outage."""

    def __init__(self, stored: StoredObject) -> None:
        self.address = stored.address
        self.file = patiently(stored.address, lambda: stored.store.open_input_file(stored.path))

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        return self.file.seek(offset, whence)

    def readall(self) -> bytes:
        return patiently(self.address, self.file.read)

    def readinto(self, buffer: "WriteableBuffer") -> int:
        return patiently(self.address, lambda: self.file.readinto(buffer))


def list_address(address: str) -> Listing:
    store, root = open_store(address)
    shown, top = address.partition("?")[0].rstrip("/"), patiently(address, lambda: store.get_file_info(root))
    if top.type == fs.FileType.NotFound:
        raise InputError(f"data.source: {shown} does not exist")
    if top.is_file:
        file = File((top.base_name,), shown, StoredObject(address, store, root, top.size))
        return Listing(shown, [file], beside=lambda: list_address(above(address)))
    try:
        infos = patiently(address, lambda: store.get_file_info(fs.FileSelector(root, recursive=True)))
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"cannot list {shown}: {error}") from None

    found = {tuple(info.path.removeprefix(f"{root}/").split("/")): info for info in infos}
    names: dict[Parts, set[str]] = defaultdict(set)
    for parts in found:
        names[parts[:-1]].add(parts[-1])
    runs = {folder for folder, inside in names.items() if folder and is_run_folder(inside)}
    listing = Listing(shown)
    listing.left_out["run folders"] = len(runs)
    for parts, info in sorted(found.items()):
        if not info.is_file or any(parts[:depth] in runs for depth in range(len(parts))):
            continue
        if any(map(is_hidden, parts)):
            listing.left_out["hidden files and folders"] += 1
        else:
            stored = StoredObject(address, store, info.path, info.size)
            listing.files.append(File(parts, "/".join([shown, *parts]), stored))
    return listing


def download(images: Iterable[object]) -> None:
    """Fetches those that are in an object store, since each will be read several times."""
    spool = Spool()

    def fetch(file: File) -> None:
        assert isinstance(file.elsewhere, StoredObject)
        file.elsewhere.fetched = spool.add(file.read())

    files = [image for image in images if isinstance(image, File) and isinstance(image.elsewhere, StoredObject)]
    with ThreadPoolExecutor(DOWNLOADS) as threads:
        list(threads.map(fetch, files))
