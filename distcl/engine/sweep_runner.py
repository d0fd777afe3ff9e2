"""A sweep's side of a runner, `distcl.runner`, and the lines that the two exchange."""

import base64
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from typing import Literal, NamedTuple

import cloudpickle

from distcl.common.plugins import GIVEN
from distcl.engine.sweeps import Member
from distcl.store.run_folder import RunFolder


class Seat(NamedTuple):
    """What a run takes. A runner serves runs with the same."""

    places: int
    """Of the sweep's room. Each holds a worker, or one of its threads where those are `auto`."""
    on_ray: bool
    modules: tuple[str, ...]


class Order(NamedTuple):
    path: str
    changes: dict[str, object]
    is_judged: bool
    """Whether to ask, between tasks, if the run may go on."""
    code: str
    """The classes that the sweep's program has given, pickled and in Base64."""


class News(NamedTuple):
    """All but `task` end the run."""

    kind: Literal["task", "finished", "stopped early", "diverged", "failed"]
    text: str = ""
    tasks: int = 0
    accuracy: float | None = None
    """On validation data, after so many `tasks`."""


class Runner:
    def __init__(self, seat: Seat, arguments: list[str], environment: dict[str, str]) -> None:
        self.seat = seat
        self.member: Member | None = None
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        command, pipe = [sys.executable, "-P", "-m", "distcl.runner", *arguments], subprocess.PIPE
        self.process = subprocess.Popen(command, 0, stdin=pipe, stdout=pipe, stderr=self._errors, env=environment)
        assert self.process.stdin and self.process.stdout
        self._orders, self._answers = self.process.stdin, self.process.stdout

    def fileno(self) -> int:
        """It can be read when there is news."""
        return self._answers.fileno()

    def start(self, member: Member, run: RunFolder, changes: dict[str, object], is_judged: bool) -> None:
        self.member = member
        code = cloudpickle.dumps({name: GIVEN[name] for name in self.seat.modules if name in GIVEN})
        self.answer(Order(run.address, changes, is_judged, base64.b64encode(code).decode()))

    def answer(self, line: Order | bool) -> None:
        with suppress(BrokenPipeError):  # `news` says why
            self._orders.write(json.dumps(line).encode() + b"\n")

    def news(self) -> News:
        line = self._answers.readline()
        news = News(*json.loads(line)) if line else News("failed", self._cause_of_death())
        if news.kind != "task":
            self.member = None
        return news

    def dismiss(self) -> None:
        """A run in hand saves a checkpoint first."""
        if self.member:
            self.process.terminate()
        else:
            self._orders.close()

    def close(self, deadline: float) -> None:
        with self._errors, self.process:
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(max(0, deadline - time.monotonic()))
            self.process.kill()  # a run resumes from any moment, and its workers end with it

    def _cause_of_death(self) -> str:
        if (status := self.process.wait()) < 0:
            return f"ended by signal {-status}"
        self._errors.seek(0)
        return self._errors.read().decode(errors="replace").strip()[-1000:] or f"ended with status {status}"


class Launcher(NamedTuple):
    ray_address: str | None
    environment: dict[str, str]
    trust_code: bool

    def runner(self, seat: Seat) -> Runner:
        settings = [self.ray_address if seat.on_ray else None, seat.modules, self.trust_code]
        search_path = {"PYTHONPATH": os.pathsep.join(sys.path)}  # the runs import what this process would
        return Runner(seat, [json.dumps(settings)], dict(os.environ) | self.environment | search_path)
