import collections
import logging
import random
import sys

import distcl
from benchmarks.common import load, publish
from benchmarks.faults import lab
from benchmarks.faults.trial import Trial
from tests.helpers import weights

ON_A_DISK = (
    *("kill_worker", "freeze_worker", "fail_gpu", "kill_node", "cut_off_node"),
    *("start_without_a_node", "kill_driver", "terminate_driver", "fill_disk"),
)
OUTAGE = "store_outage"
RUNS = {
    "evocl": ["method.generations=60"],
    "seed": ["method.train.epochs=60", "method.finetune.epochs=100"],
    "esgr": ["method.generator.iterations=100"],
    "cleas": [],
}


def soak(method, faults, outage_seconds):
    """Runs the method as often as it takes to use up the faults. An outage has a run of its own, in a bucket."""
    rng, injected, runs, changed, lost = random.Random(method), collections.Counter(), 0, 0, 0
    preset, changes = f"{method}-digits", RUNS[method]
    expected = weights(
        distcl.run(preset, [*changes, "cluster.workers=0"], out=lab.DISK.parent / method, progress=False)
    )
    faults = sorted(rng.sample(faults, len(faults)), key=OUTAGE.__eq__)
    while faults:
        in_bucket = faults[-1] == OUTAGE
        path = f"s3://bucket/{method}-{runs}" if in_bucket else str(lab.DISK / "run")
        trial = Trial([preset, *changes], path, rng, outage_seconds)
        while faults and trial.progresses():
            getattr(trial, fault := faults.pop())()
            injected[fault] += 1
            if in_bucket:
                break
        complaint = trial.driver.communicate(timeout=300)[1]
        assert trial.driver.returncode == 0 and not (in_bucket and "damaged" in complaint), complaint
        runs, lost = runs + 1, lost + trial.log().count("lost worker")
        changed += weights(path) != expected
        trial.folder.delete("")
    return {
        "faults": injected.total(),
        "by_kind": injected,
        "runs": runs,
        "workers_lost": lost,
        "runs_changed": changed,
    }


def main(only_checks):
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    lab.start()
    if only_checks:
        found = [soak(method, [*ON_A_DISK, OUTAGE][position::4], 10) for position, method in enumerate(RUNS)]
        print(*(f"{key}: {sum(each[key] for each in found)}" for key in ("faults", "runs_changed")), sep=", ")
        return
    for method in [method for method in RUNS if method not in load("faults")]:
        publish("faults", load("faults") | {method: soak(method, [*(ON_A_DISK * 6)[:48], OUTAGE, OUTAGE], 60)})


main(only_checks=sys.argv[1:] == ["check"])
