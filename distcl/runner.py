"""A process that drives a sweep's runs, one after another.

It reads each from stdin, and answers with why it failed, or with null.
"""

import gc
import json
import os
import queue
import sys
import threading
from contextlib import closing

from distcl.api import resume_run
from distcl.common.memory import without_garbage_collection
from distcl.common.signals import interrupt_on_signals
from distcl.errors import DistclError
from distcl.store.run_folder import RunFolder


def serve(address: str | None, modules: list[str], trust_code: bool) -> None:
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "wb", buffering=0)
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # a user's method may print
    orders: queue.Queue[bytes] = queue.Queue()
    threading.Thread(target=_listen, args=[orders], daemon=True).start()
    with without_garbage_collection():
        from distcl.runtime.connect import Cluster
    gc.freeze()  # so that no collection searches torch

    with closing(Cluster(address, modules, resuming=True)) as cluster:
        for order in iter(orders.get, b""):
            path, changes = json.loads(order)
            gc.collect()  # the last run's data
            failure = None
            try:
                resume_run(RunFolder(path), changes, cluster, progress=False, trust_code=trust_code)
            except (DistclError, OSError) as error:
                failure = str(error)
            except Exception as error:
                failure = f"{type(error).__name__}: {error}"
            orders.task_done()
            answers.write(json.dumps(failure).encode() + b"\n")


def _listen(orders: "queue.Queue[bytes]") -> None:
    for line in os.fdopen(sys.stdin.fileno(), "rb", buffering=0):
        orders.put(line)
    if orders.unfinished_tasks:  # the sweep has been killed
        os._exit(1)
    orders.put(b"")


if __name__ == "__main__":
    interrupt_on_signals()
    try:
        serve(*json.loads(sys.argv[1]))
    except KeyboardInterrupt:
        sys.exit("interrupted")
    finally:
        gc.freeze()
