"""A process that drives a sweep's runs, one after another. It reads each from stdin, and answers when it is finished.

It ends at the first failure, with the cause on stderr, so no run starts in what another has left broken.
"""

import gc
import json
import os
import queue
import signal
import sys
import threading
from contextlib import closing

from distcl.api import resume_run
from distcl.common.memory import without_garbage_collection
from distcl.common.signals import interrupt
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

    with closing(Cluster(address, modules)) as cluster:
        for order in iter(orders.get, b""):
            path, changes = json.loads(order)
            gc.collect()  # the last run's data
            resume_run(RunFolder(path), changes, cluster, progress=False, trust_code=trust_code)
            orders.task_done()
            answers.write(b"\n")


def _listen(orders: "queue.Queue[bytes]") -> None:
    for line in os.fdopen(sys.stdin.fileno(), "rb", buffering=0):
        orders.put(line)
    if orders.unfinished_tasks:  # the sweep has been killed
        os._exit(1)
    orders.put(b"")


if __name__ == "__main__":
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, interrupt)
    try:
        serve(*json.loads(sys.argv[1]))
    except (DistclError, OSError) as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit("interrupted")
    finally:
        gc.freeze()
