"""Addresses in object stores, such as `s3://bucket/run`."""

import os
from urllib.parse import urlsplit

import pyarrow as pa
from pyarrow import fs

from distcl.errors import InputError


def is_remote(location: str | os.PathLike[str]) -> bool:
    return "://" in os.fspath(location)


def refuse_password(address: str) -> None:
    if urlsplit(address).password:
        raise InputError("this address would show its password in logs: give it in the environment")


def below(address: str, name: str) -> str:
    """The address of something inside a folder. It keeps the options that follow a `?`."""
    parts = urlsplit(address)
    return parts._replace(path=f"{parts.path.rstrip('/')}/{name}").geturl()


def above(address: str) -> str:
    parts = urlsplit(address)
    return parts._replace(path=parts.path.rstrip("/").rpartition("/")[0]).geturl()


def open_store(address: str) -> tuple[fs.FileSystem, str]:
    """The store, and the address's path in it."""
    refuse_password(address)
    try:
        store, path = fs.FileSystem.from_uri(address)
        store.get_file_info(path.rstrip("/"))  # shows at once whether the store answers
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"cannot open {address}: {error}") from None
    return store, path.rstrip("/")
