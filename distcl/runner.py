"""A process that drives a sweep's runs, one after another. It reads `Order`s from stdin, and answers with `News`."""

import base64
import gc
import json
import os
import pickle
import queue
import sys
import threading
from contextlib import closing, nullcontext
from typing import TYPE_CHECKING

from distcl.api.training import Caller, resume_run
from distcl.common.memory import without_garbage_collection
from distcl.common.plugins import GIVEN
from distcl.common.signals import interrupt_on_signals
from distcl.engine.sweep_runner import News, Order
from distcl.errors import DistclError, DivergedError
from distcl.reporting.trackers import TaskReport
from distcl.store.run_folder import RunFolder

if TYPE_CHECKING:
    from distcl.runtime.connect import Cluster


class StoppedEarly(Exception):
    pass


class Link:
    """To the sweep. If that is killed in the middle of a run, this process ends at once."""

    def __init__(self) -> None:
        self._answers = os.fdopen(os.dup(sys.stdout.fileno()), "wb", buffering=0)
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # a user's method may print
        self.lines: queue.Queue[bytes] = queue.Queue()
        threading.Thread(target=self._listen, daemon=True).start()

    def tell(self, news: News) -> None:
        self._answers.write(json.dumps(news).encode() + b"\n")

    def ask_to_go_on(self, report: TaskReport) -> None:
        if report["task"] + 1 < report["tasks"]:
            self.tell(News("task", tasks=report["task"] + 1, accuracy=report["validation_accuracy"]))
            goes_on = json.loads(self.lines.get())
            self.lines.task_done()
            if not goes_on:
                raise StoppedEarly

    def _listen(self) -> None:
        for line in os.fdopen(sys.stdin.fileno(), "rb", buffering=0):
            self.lines.put(line)
        if self.lines.unfinished_tasks:
            os._exit(1)
        self.lines.put(b"")


def serve(address: str | None, modules: list[str], trust_code: bool) -> None:
    link = Link()
    with without_garbage_collection():
        from distcl.runtime.connect import Cluster
    gc.freeze()  # so that no collection searches torch

    with closing(Cluster(address, modules, resuming=True)) as cluster:
        for line in iter(link.lines.get, b""):
            gc.collect()  # the last run's data
            news = _carry_out(Order(*json.loads(line)), cluster, link, trust_code)
            link.lines.task_done()
            link.tell(news)


def _carry_out(order: Order, cluster: "Cluster", link: Link, trust_code: bool) -> News:
    caller = Caller(progress=False, on_task_end=link.ask_to_go_on if order.is_judged else None)
    try:
        GIVEN.update(pickle.loads(base64.b64decode(order.code)))
        resume_run(RunFolder(order.path), order.changes, trust_code, lambda _: nullcontext(cluster), caller)
    except StoppedEarly:
        return News("stopped early")
    except DivergedError as error:
        return News("diverged", str(error))
    except (DistclError, OSError) as error:
        return News("failed", str(error))
    except Exception as error:
        return News("failed", f"{type(error).__name__}: {error}")
    return News("finished")


if __name__ == "__main__":
    interrupt_on_signals()
    try:
        serve(*json.loads(sys.argv[1]))
    except KeyboardInterrupt:
        sys.exit("interrupted")
    finally:
        gc.freeze()
