"""Lists and reads data in an object store."""

import io
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import IO

import pyarrow as pa
from pyarrow import fs

from distcl.common.addresses import above, open_store
from distcl.data.listing import File, Listing, Parts, is_hidden, is_run_folder
from distcl.data.spool import Spool, Spooled
from distcl.errors import InputError

DOWNLOADS = 16
"""Objects that are fetched at once."""


@dataclass(slots=True)
class StoredObject:
    store: fs.FileSystem
    path: str
    size: int
    fetched: Spooled | None = None

    def open(self) -> IO[bytes]:
        if self.fetched:
            return io.BytesIO(self.fetched.read())
        if not self.path.lower().endswith(".zip"):
            return io.BufferedReader(self.store.open_input_file(self.path), 2**20)
        copy = tempfile.TemporaryFile()  # noqa: SIM115 (or each member would cost several requests)
        with self.store.open_input_file(self.path) as stream:
            shutil.copyfileobj(stream, copy, 2**24)
        return copy


def list_address(address: str) -> Listing:
    store, root = open_store(address)
    shown, top = address.partition("?")[0].rstrip("/"), store.get_file_info(root)
    if top.type == fs.FileType.NotFound:
        raise InputError(f"data.source: {shown} does not exist")
    if top.is_file:
        file = File((top.base_name,), shown, StoredObject(store, root, top.size))
        return Listing(shown, [file], beside=lambda: list_address(above(address)))
    try:
        infos = store.get_file_info(fs.FileSelector(root, recursive=True))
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
            listing.files.append(File(parts, "/".join([shown, *parts]), StoredObject(store, info.path, info.size)))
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
