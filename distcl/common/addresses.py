"""Addresses in object stores, such as `s3://bucket/run`."""

import logging
import os
import re
from collections.abc import Callable
from typing import TypeVar
from urllib.parse import urlsplit

import pyarrow as pa
from pyarrow import fs

from distcl.errors import InputError

log = logging.getLogger(__name__)

OUTAGE_SECONDS = 300
OUTAGES = re.compile(
    r"AWS Error (NETWORK_CONNECTION|REQUEST_TIMEOUT|SLOW_DOWN|THROTTLING|SERVICE_UNAVAILABLE|INTERNAL_FAILURE)"
    r"|HTTP status (429|5\d\d)|Status\((UNAVAILABLE|DEADLINE_EXCEEDED|RESOURCE_EXHAUSTED|INTERNAL)"
)
"""Arrow's words, for S3 and for Google's store. A refusal, such as a missing permission, is not among them."""

R = TypeVar("R")

_answering: set[str] = set()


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

    def reach() -> tuple[fs.FileSystem, str]:
        store, path = fs.FileSystem.from_uri(address)
        store.get_file_info(path.rstrip("/"))  # shows at once whether the store answers
        return store, path.rstrip("/")

    try:
        return patiently(address, reach)
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"cannot open {address}: {error}") from None


def patiently(address: str, request: Callable[[], R]) -> R:
    """Repeats a request through an outage, if the store has answered before: a mistyped address fails at once."""
    import tenacity

    store = "://".join(urlsplit(address)[:2])

    def say(state: tenacity.RetryCallState) -> None:
        if state.attempt_number == 1:
            log.warning("%s does not answer: trying for %d s", store, OUTAGE_SECONDS)

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(lambda error: store in _answering and _is_outage(error)),
        stop=tenacity.stop_after_delay(OUTAGE_SECONDS),
        wait=tenacity.wait_random(0.5, 2),
        before_sleep=say,
        reraise=True,
    )
    try:
        answer = retrying(request)
    except OSError as error:
        if _is_outage(error):
            _answering.discard(store)  # so that each step of the clean-up does not wait as long again
        raise
    _answering.add(store)
    return answer


def _is_outage(error: BaseException) -> bool:
    return isinstance(error, OSError) and bool(OUTAGES.search(str(error)))
