"""`distcl serve` beside `Model.predict`, and a long load with a killed replica."""

import http.client
import re
import shutil
import statistics
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psutil

import distcl
from benchmarks.common import in_turns, seconds
from benchmarks.photos.features import HERE, flat, images_of, write_folders

CLIENTS, LONG_LOAD = 8, 10_000


@contextmanager
def serving(run):
    """The server's process, and a function that sends it an image and gives the status."""
    log, own = HERE / "serving/log", threading.local()
    with log.open("w") as errors:
        server = psutil.Popen([sys.executable, "-m", "distcl", "serve", run.path, "--port", "0"], stderr=errors)
    try:
        while not (port := re.search(r"127.0.0.1:(\d+)\n", log.read_text())):
            assert server.poll() is None, log.read_text()
            time.sleep(0.2)

        def ask(content):
            connection = vars(own).setdefault("connection", http.client.HTTPConnection("127.0.0.1", int(port[1])))
            connection.request("POST", "/predict", content)
            with connection.getresponse() as response:
                response.read()
                return response.status

        yield server, ask
    finally:
        server.terminate()
        server.wait()


def from_clients(ask, files):
    with ThreadPoolExecutor(CLIENTS) as clients:
        return Counter(clients.map(ask, files))


def speed(run, files):
    model = distcl.load(run)

    def median_seconds(label):
        return statistics.median(seconds(lambda: label(file)) for file in files[:10])  # noqa: B023

    with serving(run) as (_, ask), ThreadPoolExecutor(1) as client:
        one = {
            "bare": lambda: median_seconds(model.predict),
            "served": lambda: client.submit(median_seconds, ask).result(),
        }
        latencies = in_turns(one, 5)
        many = {
            "bare": lambda: seconds(lambda: model.predict(files)),
            "served": lambda: seconds(lambda: from_clients(ask, files)),
        }
        return {
            "milliseconds": {name: 1000 * each for name, each in latencies.items()},
            "images_a_second": {name: len(files) / each for name, each in in_turns(many, 3).items()},
        }


def long_load(run, files):
    """In tenths. The replica is killed during the fifth."""
    statuses, megabytes, tenth = Counter(), [], (files * LONG_LOAD)[: LONG_LOAD // 10]
    with serving(run) as (server, ask):
        for part in range(10):
            family = [server, *server.children(recursive=True)]
            if part == 4:
                threading.Timer(2, next(each for each in family if "ServeReplica" in str(each.cmdline())).kill).start()
            statuses += from_clients(ask, tenth)
            megabytes.append(sum(each.memory_full_info().pss for each in [server, *server.children(True)]) / 2**20)
    return {"statuses": statuses, "megabytes": megabytes}


def measure():
    root, classes = HERE / "serving", {name: files[:8] for name, files in list(images_of("grocery").items())[:12]}
    shutil.rmtree(root, ignore_errors=True)
    changes, (files, _) = [f"data.source={write_folders(root / 'data', classes)}", "cluster.workers=0"], flat(classes)
    default = distcl.run("photos", changes, out=root / "default", progress=False)
    quick = distcl.run("photos", [*changes, "data.image_size=56"], out=root / "quick", progress=False)
    return speed(default, files) | long_load(quick, files)
