"""`ray up`, `ray submit` and faults, on ssh hosts in network namespaces."""

import os
import re
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import yaml

from tests.helpers import HEADLINE, ROOT, in_lab, needs_lab, shell, tiny, weights

pytestmark = [pytest.mark.cluster, needs_lab, pytest.mark.timeout(900)]


def launch_and_submit(data, out):
    """Runs inside the lab."""
    lab, (head, *workers) = Path(os.environ["LAB_DIR"]), os.environ["LAB_IPS"].split()
    home, ssh = lab / head / "home", f"ssh -i {os.environ['LAB_KEY']} -o StrictHostKeyChecking=no root@"
    shutil.copy(data, home / "digits.npz")
    for host in (head, *workers):
        hidden = [ROOT / "distcl", ROOT / "configs", Path(data).parent, *[home] * (host != head)]
        for path in hidden:
            shell(f"nsenter --mount -t {(lab / host / 'pid').read_text().strip()} mount -t tmpfs none {path}")
        shell(f"{ssh}{host} '! python -c \"import distcl.cli\"'")

    file = yaml.safe_load((ROOT / "cluster/onprem.yaml").read_text())
    file["provider"] |= {"head_ip": head, "worker_ips": workers}
    file["auth"] = {"ssh_user": "root", "ssh_private_key": os.environ["LAB_KEY"]}
    (lab / "cluster.yaml").write_text(yaml.safe_dump(file))
    shell(f"ray up -y {lab}/cluster.yaml")

    job = lab / "job"
    for name in ("distcl", "configs", "cluster"):
        shutil.copytree(ROOT / name, job / name, ignore=shutil.ignore_patterns("__pycache__"))
    for method in HEADLINE:
        config = tiny(method, home / "digits.npz") | {"cluster": {"workers": 2}}
        (job / f"{method}.yaml").write_text(yaml.safe_dump(config))
        if method == "cleas":
            submit = "RAY_AUTH_MODE=token ray job submit --working-dir ."
            submit += " -- python cluster/submit.py cleas.yaml --out runs/cleas"
            shell(f"{ssh}{head} 'cd {job} && {submit}'")
        else:
            shell(f"ray rsync-up {lab}/cluster.yaml {job}/{method}.yaml {method}.yaml")
            shell(f"ray submit {lab}/cluster.yaml cluster/submit.py -- {method}.yaml --out runs/{method}")
    shell(f"ray submit {lab}/cluster.yaml cluster/submit.py -- sweep seed.yaml seed=0,1 --out runs/sweep")
    shell(f"ray rsync-down {lab}/cluster.yaml runs/ {out}/")


def test_all_four_methods_run_on_a_cluster_that_had_neither_code_nor_data(data, reference, tmp_path):
    in_lab(3, "-c", "import sys, tests.test_real_cluster as t; t.launch_and_submit(*sys.argv[1:])", data, tmp_path)
    assert weights(tmp_path / "sweep/seed_seed=0") == weights(reference("seed"))
    for method in HEADLINE:
        assert weights(tmp_path / method) == weights(reference(method))
        nodes = dict(re.findall(r"worker (\d+): node ([\d.]+)", (tmp_path / method / "log.txt").read_text()))
        busy = pq.read_table(tmp_path / method / "timeline.parquet")["worker"].unique()
        assert {nodes[str(worker)] for worker in busy} == {"10.77.0.12", "10.77.0.13"}


def test_one_fault_of_each_kind_changes_no_result():
    assert "faults: 10, runs_changed: 0" in in_lab(2, "-m", "benchmarks.faults", "check")
