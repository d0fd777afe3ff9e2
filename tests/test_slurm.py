"""`cluster/slurm.sbatch` on Debian's real Slurm, whose nodes are hosts in network namespaces."""

import os
import re
import shutil
import socket
from pathlib import Path

import pytest
import yaml

from tests.helpers import ROOT, in_lab, log_of, needs_lab, run, shell, tiny, wait_for, weights

pytestmark = [
    pytest.mark.cluster,
    needs_lab,
    pytest.mark.skipif(not shutil.which("slurmctld"), reason="needs slurmctld, slurmd and slurm-client"),
    pytest.mark.timeout(900),
]

SETTINGS = """
ClusterName=lab
SlurmctldHost={controller}(10.77.0.1)
SlurmUser=root
AuthType=auth/none
CredType=cred/none
AuthInfo=cred_expire=5
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
GresTypes=gpu
StateSaveLocation={lab}/state
SlurmdSpoolDir={lab}/spool-%n
SlurmctldPidFile={lab}/controller.pid
SlurmdPidFile={lab}/%n.pid
SlurmctldLogFile={lab}/controller.log
SlurmdLogFile={lab}/%n.log
NodeName=node[1-2] NodeAddr=10.77.0.[11-12] CPUs=8 Gres=gpu:2
PartitionName=all Nodes=ALL Default=YES
"""


def start_slurm():
    """Each node claims more cores than a job takes, and two GPUs that are none."""
    lab = Path(os.environ["LAB_DIR"])
    os.environ["SLURM_CONF"] = str(lab / "slurm.conf")
    (lab / "slurm.conf").write_text(SETTINGS.format(lab=lab, controller=socket.gethostname().split(".")[0]))
    (lab / "gres.conf").write_text("Name=gpu File=/dev/zero\nName=gpu File=/dev/full\n")
    shell("slurmctld")
    for number, host in enumerate(os.environ["LAB_IPS"].split(), 1):
        ssh = f"ssh -i {os.environ['LAB_KEY']} -o StrictHostKeyChecking=no root@{host}"
        shell(f"{ssh} 'SLURM_CONF={lab}/slurm.conf /usr/sbin/slurmd -N node{number}'")
    wait_for(lambda: shell("sinfo --noheader --format=%t,%D").strip() == "idle,2")


def submit(options, command):
    return shell(
        f"sbatch --parsable --nodes=2 --cpus-per-task=1 {options} {ROOT}/cluster/slurm.sbatch {command}"
    ).strip()


def state(job):
    return re.search(r"JobState=(\w+)", shell(f"scontrol show job {job}"))[1]


def finish(job):
    wait_for(lambda: state(job) in ("COMPLETED", "FAILED"), 300)
    output = Path(f"slurm-{job}.out").read_text()
    assert "Traceback" not in output, output
    return state(job), output


def stop_and_restart(job, command, task):
    wait_for(lambda: f"task {task}:" in log_of(Path("run")))
    shell(command)
    wait_for(lambda: state(job) == "PENDING")


def use_slurm(folder):
    """Runs inside the lab."""
    os.chdir(folder)
    start_slurm()
    job = submit("", "evocl.yaml --out run")
    stop_and_restart(job, f"scancel --batch --signal=USR1 {job}", task=1)  # what the time limit sends
    stop_and_restart(job, f"scontrol requeue {job}", task=2)
    assert finish(job)[0] == "COMPLETED"
    assert finish(submit("", "sweep finetune.yaml seed=0,1,2 --out=sweep"))[0] == "COMPLETED"

    ending, output = finish(submit("--gpus-per-node=1 --cpus-per-task=2", "run evocl.yaml cluster.gpus_per_worker=1"))
    assert ending == "FAILED" and set(re.findall(r"node \S+, GPU \d", output)) == {
        f"node 10.77.0.{host}, GPU 0" for host in (11, 12)
    }, output
    assert "ray::" not in shell("ps -e -o args") and "raylet" not in shell("ps -e -o comm,stat | grep -v Z")


def test_a_job_takes_its_allocation_and_resumes_after_a_time_limit_and_a_requeue(data, reference, tmp_path):
    evocl = tiny("evocl", data, generations=300, round=100)
    for name, config in (("evocl", evocl), ("finetune", tiny("finetune", data))):
        (tmp_path / f"{name}.yaml").write_text(yaml.safe_dump(config | {"cluster": {}}))
    in_lab(2, "-c", "import sys, tests.test_slurm as t; t.use_slurm(sys.argv[1])", tmp_path)

    log = log_of(tmp_path / "run")
    assert log.count("saved a checkpoint") == log.count("resuming with") == 2
    first_attempt = re.findall(r"worker \d+: node ([\d.]+), CPU", log.split("saved a checkpoint")[0])
    assert sorted(first_attempt) == ["10.77.0.11", "10.77.0.12"]  # the method could keep four busy
    assert weights(tmp_path / "run") == weights(run(evocl, tmp_path / "undisturbed"))
    assert weights(tmp_path / "sweep/finetune_seed=0") == weights(reference("finetune"))
