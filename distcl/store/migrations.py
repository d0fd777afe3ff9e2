"""Brings what an earlier release stored to today's format, in memory. No other module knows an earlier format.

`tests/released/` holds runs in each format.
"""

import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from distcl.common.transfer import backward_transfer
from distcl.settings import DATA_SETS
from distcl.settings.parsing import parse_config
from distcl.store.folder import Folder
from distcl.store.serialisation import Tree

if TYPE_CHECKING:
    from distcl.data.fingerprint import Fingerprint

FORMAT = 2
UNKNOWN = "unknown"
"""Stands for a fingerprint that can no longer be computed."""
OF_PIXELS = "pixels:"
"""Marks a fingerprint that was taken of the decoded pixels, and not of the images' digests."""
AS_IN_FORMAT_1: dict[str, dict[str, object]] = {
    "evocl": {"selection": "truncation"},
    "fecam": {"unit_length": True, "correlate_common": True},
    "dsal": {"unit_length": True},
}
"""By method: the keys that have been added, with the values at which it computes as it did."""

Parts = dict[str, Tree]
Summary = dict[str, Any]


def upgrade_checkpoint(parts: Parts, stored_format: int, folder: Folder) -> Parts:
    """`parts` are all of a checkpoint's, or only its `config`."""
    for version in range(stored_format, FORMAT):
        parts = _CHECKPOINT_STEPS[version](parts, folder)
    return parts


def is_same_data(stored: str | None, at_hand: "Fingerprint") -> bool:
    """Whether a run's `stored` fingerprint is that of the data at hand."""
    if stored and stored.startswith(OF_PIXELS):
        return stored == OF_PIXELS + at_hand.of_pixels()
    return stored in (at_hand.of_digests, UNKNOWN)


def upgrade_config(config: dict[str, Any]) -> dict[str, Any]:
    """A stored config has every key that its release knew, so a missing key shows that it is older."""
    method = config.get("method")
    if not isinstance(method, dict) or ":" in str(method.get("name")):
        return config
    missing = {"bfloat16": False} if method.get("pretrained") else {}
    return config | {"method": missing | AS_IN_FORMAT_1.get(str(method.get("name")), {}) | method}


def upgrade_summary(summary: Summary) -> Summary:
    """Its `format` stays the one that it was written in."""
    summary = {"format": 1} | summary
    for version in range(summary["format"], FORMAT):
        summary = _SUMMARY_STEPS[version](summary)
    return summary


def _checkpoint_from_1(parts: Parts, folder: Folder) -> Parts:
    """Format 1 left the config to config.yaml, and had one rule for pixels and one for hold-outs."""
    config = upgrade_config(parse_config(folder.read("config.yaml"), folder.child("config.yaml")))
    # EvoCL's gradient descent kept its progress as a genome, so that task's descent begins again.
    parts = {name: part for name, part in parts.items() if not name.endswith("/descent/progress")} | {"config": config}
    for name, part in parts.items():
        if re.fullmatch(r"work/\d+/evolution", name):
            parts[name] = {"snapshot": part["snapshot"], "first": part["first"], "selections": part["survivors"]}
    if "run" not in parts:
        return parts
    run = dict(parts["run"])
    shape, resampling, crop = run["inputs"]["shape"], "bilinear", 1.0
    fingerprint = run.pop("data")
    run["fingerprint"] = fingerprint and OF_PIXELS + fingerprint
    if trunk := parts.get("model/network/trunk"):
        shape, resampling, crop = trunk["frame"]
        kept = {key: value for key, value in trunk.items() if key != "frame"}
        parts["model/network/trunk"] = kept | {"features": run["inputs"]["shape"][0]}
        # It was a hash of the files' bytes, in batches. The classes are still compared.
        run["fingerprint"] = run["fingerprint"] and UNKNOWN
    run["frame"] = {"shape": shape, "fit": "crop", "filter": resampling, "crop": crop, "viewed": False}
    run["by_content"] = run["fingerprint"] is None  # an update that has not read its data yet
    # Any image of a user's own may have been learned, so an update can hold none of these classes' out.
    named = config["data"]["source"] in DATA_SETS and not run["past"]
    run["limits"] = [float(named)] * len(run["classes"])
    run["counts"] = [None] * len(run["classes"])
    if past := run["past"]:
        run["past"] = past | {"classes": run["classes"][: past["classes"]], "limits": [0.0] * past["classes"]}
    return parts | {"run": run}


def _summary_from_1(summary: Summary) -> Summary:
    """Format 1 had the dense confusion matrix alone, and gave a forgetting of 0 without any data."""
    rows = enumerate(summary["confusion_matrix"])
    confusion = [[true, predicted, count] for true, row in rows for predicted, count in enumerate(row) if count]
    validation = dict(summary["validation"])
    if validation["final_accuracy"] is None:
        validation["forgetting"] = None
    validation["backward_transfer"] = backward_transfer(validation["accuracy_matrix"])
    tested = sum(count for *_, count in confusion)
    return summary | {
        "confusion": confusion,
        "test_images": tested,
        "backward_transfer": backward_transfer(summary["accuracy_matrix"]),
        "model_hash": None,
        "validation": validation,
        "changes": None,
        "calibrated": False,
    }


_CHECKPOINT_STEPS: dict[int, Callable[[Parts, Folder], Parts]] = {1: _checkpoint_from_1}
_SUMMARY_STEPS: dict[int, Callable[[Summary], Summary]] = {1: _summary_from_1}
