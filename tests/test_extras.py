"""The trackers' real clients, Tune and Jupyter, where loopback is the only network."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest
import yaml

import distcl
from tests.helpers import ROOT, needs_namespaces, tiny

pytestmark = [pytest.mark.extras, needs_namespaces]


def sealed(function, folder, *arguments, **environment):
    """Calls one of this module's functions, and gives what it returns."""
    call = f"import json, sys, tests.test_extras as t; print(json.dumps(t.{function.__name__}(*sys.argv[1:])))"
    command = [ROOT / "tests/bin/sealed", sys.executable, "-c", call, *arguments]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "HOME": str(folder)} | environment
    done = subprocess.run(command, capture_output=True, text=True, cwd=folder, env=environment)
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads(done.stdout.splitlines()[-1])


def interrupted_and_resumed(data, tracker):
    def stop(report):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        distcl.run(tiny("finetune", data), {tracker: True}, out="mine", on_task_end=stop)
    return distcl.resume("mine").summary["incremental_accuracy"]


def with_mlflow(data):
    expected = interrupted_and_resumed(data, "mlflow")
    from mlflow import MlflowClient

    client = MlflowClient()
    (run,) = client.search_runs([client.get_experiment_by_name("distcl").experiment_id])
    history = sorted((each.step, each.value) for each in client.get_metric_history(run.info.run_id, "test/accuracy"))
    facts = [run.info.run_name, run.info.status, run.data.params["method.train.lr"]]
    return expected, history, facts, os.environ["MLFLOW_DISABLE_TELEMETRY"]


def test_mlflow_gets_one_run_across_a_resume(data, tmp_path):
    expected, history, facts, quiet = sealed(with_mlflow, tmp_path, data)
    assert history == [list(each) for each in enumerate(expected)]
    assert facts == ["mine", "FINISHED", "0.01"] and quiet == "true"


def test_wandb_gets_the_accuracy_under_one_id(data, tmp_path):
    expected = sealed(interrupted_and_resumed, tmp_path, data, "wandb", WANDB_MODE="offline")
    files = sorted(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert {file.stem for file in files} == {f"run-{(tmp_path / 'mine/tracker-id').read_text()}"}
    logged = re.findall(
        rb"test/accuracy.{1,4}?([01](?:\.\d+)?)", b"".join(map(type(tmp_path).read_bytes, files)), re.DOTALL
    )
    assert set(expected) <= set(map(float, logged))


def the_notebook():
    import nbformat
    from nbclient import NotebookClient

    notebook = NotebookClient(nbformat.read(ROOT / "examples/tour.ipynb", 4)).execute()
    return [output.get("data", output.get("text")) for cell in notebook.cells for output in cell.get("outputs", ())]


def test_the_notebook_runs_its_own_class_on_workers(tmp_path):
    outputs = sealed(the_notebook, tmp_path)
    assert sum("text/html" in each for each in outputs) == 3
    assert "worker 0: node 127.0.0.1" in (tmp_path / "runs/tour/own/log.txt").read_text()


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_tuning_on_ray_contacts_nothing_outside(data, tmp_path):
    """With an interface and a route that lead nowhere, so that Ray could choose them."""
    network = "ip link add out type bridge; ip addr add 10.9.9.9/24 dev out; ip link set out up"
    trace = f"strace -f --seccomp-bpf -qq -e trace=connect,bind,sendto,sendmsg -o {tmp_path}/trace"
    (tmp_path / "c.yaml").write_text(yaml.safe_dump(tiny("evocl", data) | {"cluster": {}}))
    sweep = f"{sys.executable} -m distcl sweep {tmp_path}/c.yaml method.alpha=1..100 --trials 5 --out {tmp_path}/sweep"
    command = f"{network}; ip route add default via 10.9.9.1; {trace} {sweep}"
    done = subprocess.run([ROOT / "tests/bin/sealed", "sh", "-c", command], capture_output=True, text=True)
    assert done.returncode == 0 and "Best on validation data" in done.stdout, done.stderr
    addresses = set(re.findall(r'port=htons\(\d+\).*?"([\da-f.:]+)"', (tmp_path / "trace").read_text()))
    assert addresses and addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
