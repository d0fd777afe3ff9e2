"""Result files, timing, and the description of the machine."""

import contextlib
import json
import multiprocessing
import os
import platform
import re
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

import torch

from distcl.common.torch_settings import has_bfloat16

RESULTS = Path(__file__).parent / "results" / ("gpu" if torch.cuda.is_available() else "")
RUNS = Path(os.environ.get("DISTCL_RUNS", Path(__file__).parent.parent / "runs" / "benchmarks"))


def machine():
    if torch.cuda.is_available():
        return torch.cuda.get_device_name()
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{os.cpu_count()} cores of {name[1] if name else platform.machine()}"


def by_precision(name):
    """For a result that a CPU with bfloat16 changes so much that it is kept apart."""
    return f"{name}-bfloat16" if has_bfloat16(torch.device("cpu")) else name


def load(name):
    path = RESULTS / f"{name}.json"
    return json.loads(path.read_text()) if path.exists() else {}


def save(name, result):
    """One line for each key."""
    lines = ",\n".join(f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in result.items())
    (RESULTS / f"{name}.json").parent.mkdir(parents=True, exist_ok=True)
    (RESULTS / f"{name}.json").write_text(f"{{\n{lines}\n}}\n")


def publish(name, figures):
    rounded = json.loads(json.dumps(figures), parse_float=lambda text: float(f"{float(text):.4g}"))
    save(name, rounded | {"machine": machine(), "torch": torch.__version__})
    print(json.dumps(rounded, indent=2))


def seconds(work, repeats=1):
    """The mean time of a call."""
    start = time.perf_counter()
    for _ in range(repeats):
        work()
    return (time.perf_counter() - start) / repeats


def in_turns(contenders, rounds):
    """The median of each `measure()`. They take turns, so that a noisy moment hits them alike."""
    times = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, measure in contenders.items():
            times[name].append(measure())
    return {name: statistics.median(values) for name, values in times.items()}


class Independent:
    """Two processes of one thread that never talk: the most that two workers could do.

    `prepare(number)` gives each its work, as a function.
    """

    def __init__(self, prepare):
        context = multiprocessing.get_context("spawn")
        self.pipes = []
        for number in range(2):
            ours, theirs = context.Pipe()
            context.Process(target=_serve, args=(prepare, number, theirs), daemon=True).start()
            self.pipes.append(ours)
        for pipe in self.pipes:
            pipe.recv()

    def seconds(self, repeats=1):
        """Until both have done their work, for each repeat."""
        for pipe in self.pipes:
            pipe.send(repeats)
        return max([pipe.recv() for pipe in self.pipes])


def _serve(prepare, number, pipe):
    torch.set_num_threads(1)
    work = prepare(number)
    pipe.send(None)
    with contextlib.suppress(EOFError):
        while True:
            pipe.send(seconds(work, pipe.recv()))


def command_seconds(*arguments):
    """Of `python ARGUMENTS`, from its start to its end."""
    command = [sys.executable, *map(str, arguments)]
    return seconds(lambda: subprocess.run(command, capture_output=True, check=True))


def distcl_seconds(*arguments, out=None):
    """`out` is emptied first."""
    if out:
        shutil.rmtree(out, ignore_errors=True)
    return command_seconds("-m", "distcl", *arguments, *(["--out", out] if out else []))
