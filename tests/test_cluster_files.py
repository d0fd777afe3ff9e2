"""What can be tested of the cloud files without a cloud."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import kubernetes_validate
import pytest
import ray
import yaml
from ray.autoscaler._private.util import prepare_config, validate_config

from distcl.runtime.capacity import Demand, promised
from distcl.settings import ClusterConfig
from distcl.settings.config import load_config
from tests.helpers import ROOT

NOBODY = 65534
AS_NOBODY = ["setpriv", f"--reuid={NOBODY}", "--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
"""It may still read, since Python may be installed in root's home."""


def read(name):
    return yaml.safe_load((ROOT / f"cluster/{name}.yaml").read_text())


@pytest.mark.parametrize("name", ["onprem", "aws", "gcp"])
def test_the_cluster_files_are_valid(name):
    validate_config(file := prepare_config(read(name)))
    assert "nightly" not in str(file) and "latest" not in str(file["worker_setup_commands"])
    if name != "onprem":
        assert ray.__version__ in file["docker"]["image"]
        assert promised(file).allot(ClusterConfig(), Demand(100)) == (8, 1, 1, 1)


def test_every_cloud_node_names_an_image_with_a_recent_driver():
    assert all("ImageId" in kind["node_config"] for kind in read("aws")["available_node_types"].values())
    for kind in read("gcp")["available_node_types"].values():
        assert int(kind["node_config"]["disks"][0]["initializeParams"]["sourceImage"].split("nvidia-")[1]) >= 580


def layout_and_command(name, home):
    """Where each of the checkout's files goes, and what then installs them."""
    if name != "Dockerfile":
        file = read(name)
        mounts = {Path(target.replace("~", str(home))): source for target, source in file["file_mounts"].items()}
        return mounts, " && ".join(file["setup_commands"])
    text, mounts = (ROOT / "cluster/Dockerfile").read_text().replace("/opt/", f"{home}/"), {}
    for *sources, target in (line.split()[1:] for line in text.splitlines() if line.startswith("COPY")):
        mounts |= {Path(target, source if target.endswith("/") else ""): source for source in sources}
    return mounts, re.search("^RUN (.*)", text, re.MULTILINE)[1]


@pytest.mark.skipif(os.getuid() != 0, reason="needs root, to become another user")
@pytest.mark.parametrize("name", ["aws", "gcp", "Dockerfile"])
def test_an_ordinary_user_can_install_from_folders_that_root_has_made(name):
    with tempfile.TemporaryDirectory() as folder:
        home = Path(folder)
        os.chown(home, NOBODY, NOBODY)
        mounts, command = layout_and_command(name, home)
        for target, source in mounts.items():
            target.parent.mkdir(exist_ok=True)
            (shutil.copytree if (ROOT / source).is_dir() else shutil.copy)(ROOT / source, target)
        offline = {"PIP_NO_INDEX": "1", "PIP_NO_DEPS": "1", "PIP_NO_BUILD_ISOLATION": "0", "PIP_TARGET": f"{home}/site"}
        environment = {
            "HOME": folder,
            "TMPDIR": folder,
            "PATH": f"{Path(sys.executable).parent}:{os.defpath}",
        } | offline
        done = subprocess.run(
            [*AS_NOBODY, "bash", "-c", command], cwd=home, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        assert (home / "site/distcl/presets/paper/seed-cifar100.yaml").exists() and (home / "site/bin/distcl").exists()


def test_the_kuberay_job_has_valid_pods_a_token_keys_and_room_for_what_it_asks():
    spec = read("kuberay")["spec"]
    cluster = spec["rayClusterSpec"]
    head, (workers,) = cluster["headGroupSpec"], cluster["workerGroupSpecs"]
    for group in (head, workers):
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "pod"}} | group["template"]
        kubernetes_validate.validate(pod, "1.33", strict=True)
    assert cluster["authOptions"] == {"mode": "token"} and cluster["rayVersion"] == ray.__version__
    assert head["template"]["spec"]["containers"][0]["envFrom"]

    _, _, preset, *changes = spec["entrypoint"].split(" --")[0].split()
    config = load_config(preset, changes).for_device(gpu=True)
    assert config.method.units(10) >= config.cluster.workers == workers["maxReplicas"]
