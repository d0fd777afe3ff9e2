"""The tables of docs/speed.md about whole commands."""

from benchmarks.tables.stored import stored
from distcl.reporting.wording import markdown_table


def parts(name):
    return {key: value for key, value in stored(name).items() if isinstance(value, dict)}


def peer():
    rows = []
    for case, times in parts("speed/peer").items():
        method, network = case.split("-")
        ours, theirs = times["distcl"], times["avalanche"]
        rows.append([f"`{method}`", f"`{network}`", f"{ours:.1f}", f"{theirs:.1f}", f"{theirs / ours:.1f}"])
    return markdown_table(["Method", "Network", "distcl, s", "Avalanche, s", "Ratio"], rows)


def overheads():
    found = parts("speed/defaults")
    rows = [
        [f"One more run of `{preset}` in a sweep, beyond its own work", f"{seconds:.1f} s"]
        for preset, seconds in found["sweep"].items()
    ]
    predict, importing = found["one image"]["predict"], found["one image"]["import torch"]
    rows.append(
        ["`predict` on one image with an MLP", f"{predict:.1f} s, or {predict / importing:.2f} times torch's import"]
    )
    for preset, times in found["busy"].items():
        ratio = times["crowded"] / times["alone"]
        rows.append(
            [
                f"`{preset}` beside two busy processes",
                f"{times['crowded']:.0f} s, or {ratio:.1f} times as long as alone",
            ]
        )
    return markdown_table(["What", "Cost"], rows)


def by_hand():
    found = {preset: times for preset, times in parts("speed/defaults").items() if "defaults" in times}
    settings = [name for name in next(iter(found.values())) if name != "defaults"]
    rows = []
    for preset, times in found.items():
        excess = times["defaults"] / min(times[name] for name in settings) - 1
        rows.append([f"`{preset}`", *(f"{seconds:.1f}" for seconds in times.values()), f"{excess:+.0%}"])
    return markdown_table(["Preset", "Defaults", *settings, "Defaults over the best"], rows)
