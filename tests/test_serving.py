"""`distcl serve`, on real Ray Serve."""

import http.client
import json
import re
import signal
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import psutil
import pytest

import distcl
from tests.helpers import digits, encoded, wait_for

IMAGES, _ = digits()


class Served(NamedTuple):
    process: psutil.Popen
    port: int
    link: Path
    log: Path

    def ask(self, path="/predict", body=None, verb="POST", **headers):
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)) as connection:
            connection.request(verb, path, body, {key.replace("_", "-"): value for key, value in headers.items()})
            response = connection.getresponse()
            return response.status, json.load(response)

    def point_to(self, run):
        self.link.with_name("next").symlink_to(run)
        self.link.with_name("next").replace(self.link)


@pytest.fixture(scope="module")
def served(reference, tmp_path_factory):
    root = tmp_path_factory.mktemp("served")
    (root / "current").symlink_to(reference("lda"))
    with (root / "log").open("w") as log:
        arguments = [root / "current", "--port", "0", "--max-megabytes", "1", "cluster.cpus_per_worker=1"]
        process = psutil.Popen([sys.executable, "-m", "distcl", "serve", *arguments], stderr=log)
    try:
        found = wait_for(lambda: re.search(r"127.0.0.1:(\d+)\n", (root / "log").read_text()) or process.poll())
        assert process.poll() is None, (root / "log").read_text()
        yield Served(process, int(found[1]), root / "current", root / "log")
    finally:
        family = process.children(recursive=True)
        process.send_signal(signal.SIGTERM)
        process.wait(60)
    assert not re.search("Traceback|Warning", (root / "log").read_text())
    assert all(each.status() == psutil.STATUS_ZOMBIE for each in psutil.wait_procs(family, 30)[1])


def test_it_answers_as_predict_does_to_many_clients(served, reference):
    expected = distcl.predict(reference("lda"), IMAGES, top_k=2, reject=True)
    paths = ["/predict", "/predict?top_k=2&reject=true"] * (len(IMAGES) // 2)
    with ThreadPoolExecutor(8) as clients:
        answers = list(clients.map(served.ask, paths, map(encoded, IMAGES)))
    for path, (status, answer), prediction in zip(paths, answers, expected):
        columns = prediction.columns() if "?" in path else dict(zip(("label", "confidence"), prediction.top[0]))
        columns.pop("input", None)
        assert status == 200 and answer == pytest.approx(columns, abs=5e-3)  # other batches round otherwise
    assert served.ask("/health", verb="GET")[0] == 200


@pytest.mark.parametrize(
    ("request_", "status", "message"),
    [
        ({"body": b""}, 400, "empty or not an image"),
        ({"body": encoded(IMAGES[0], "BMP")[:-40]}, 400, "cannot read the body"),
        ({"content_length": str(2**20 + 1)}, 413, "1,048,576 bytes"),
        ({"body": [bytes(2**20), b"x"]}, 413, "over the limit"),
        ({"content_type": "multipart/form-data"}, 415, "--data-binary"),
        ({"path": "/predict?top_k=many"}, 400, "top_k"),
        ({"path": "/predict?top_k=0"}, 400, "?top_k=0: it must be at least 1"),
        ({"path": "/predict?topk=2"}, 400, "did you mean 'top_k'"),
        ({"path": "/predict?task=9"}, 400, "from 0 to 2"),
        ({"path": "/"}, 404, "Not Found"),
    ],
)
def test_a_bad_request_gets_a_message(request_, status, message, served):
    found, answer = served.ask(**request_)
    assert found == status and message in answer["error"]


def test_every_socket_is_on_loopback(served):
    family = [served.process, *served.process.children(recursive=True)]
    ends = [
        end for each in family for socket_ in each.net_connections() for end in (socket_.laddr, socket_.raddr) if end
    ]
    assert len(ends) > 10 and {end.ip for end in ends} <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


def test_no_request_fails_through_a_broken_run_a_switch_and_a_killed_replica(served, reference, tmp_path):
    label = distcl.predict(reference("lda"), IMAGES[0])[0].label
    newer = distcl.edit(reference("lda"), out=tmp_path / "newer", rename={label: "renamed"})
    broken = distcl.edit(reference("lda"), out=tmp_path / "broken", rename={label: "broken"})
    next(Path(broken).glob("checkpoints/*.safetensors")).write_bytes(b"")
    answers, done = [], threading.Event()

    def keep_asking():
        while not done.wait(0.01):
            answers.append(served.ask(body=encoded(IMAGES[0])))

    with ThreadPoolExecutor(4) as threads:
        clients = [threads.submit(keep_asking) for _ in range(4)]
        try:
            served.point_to(broken)
            wait_for(lambda: "still serving" in served.log.read_text())
            served.point_to(newer)
            wait_for(lambda: answers[-1][1].get("label") == "renamed")
            (replica,) = [each for each in served.process.children(True) if "ServeReplica" in str(each.cmdline())]
            replica.kill()
            count = len(answers)
            wait_for(lambda: len(answers) > count + 20)
        finally:
            done.set()
    assert [client.result() for client in clients] == [None] * 4
    assert {(status, answer.get("label")) for status, answer in answers} == {(200, label), (200, "renamed")}


def test_a_port_in_use_is_refused_at_once(reference):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(distcl.InputError, match="cannot listen"):
        distcl.serve(reference("lda"), port=taken.getsockname()[1])
